"""The local record of each study, so that it can be listed and reopened without any site."""

import contextlib
import time
from pathlib import Path

import msgspec

from datasite.core.errors import DatasiteError
from datasite.core.files import make_private_directory, write_private_file
from datasite.request.document import Request
from researcher.errors import StudyError

FORMAT = 1
_DIRECTORY = "studies"


class StudyRecord(msgspec.Struct):
    """The content of `studies/ID.json`. The request's document is in `studies/ID.request`."""

    id: str
    purpose: str
    dataset: str
    sites: list[str]
    submitted: float
    approvals: dict[str, bytes] = {}  # each site's signature, for a request with min_sites
    finished: bool = False  # the last round's result has arrived
    closed: bool = False  # every site has answered the Finish call
    format: int = FORMAT


def load_or_create(home: Path, request: Request) -> StudyRecord:
    if record := _read_record(home / _DIRECTORY / f"{request.id}.json"):
        return record
    message = request.message
    return StudyRecord(request.id, message.purpose, message.dataset, request.sites, time.time())


def save(home: Path, request: Request, record: StudyRecord) -> None:
    """Merge `record` with the stored one, which another process may have advanced, and store it.

    A read-only home is not an error: the sites still have the request.
    """
    path = home / _DIRECTORY / f"{request.id}.json"
    if stored := _read_record(path):
        record.approvals |= stored.approvals
        record.finished |= stored.finished
        record.closed |= stored.closed
    with contextlib.suppress(OSError):
        make_private_directory(path.parent)
        if not (request_path := path.with_suffix(".request")).exists():
            write_private_file(request_path, request.document)
        if record != stored:
            write_private_file(path, msgspec.json.encode(record))


def load_all(home: Path) -> list[StudyRecord]:
    return [record for path in home.glob(f"{_DIRECTORY}/*.json") if (record := _read_record(path))]


def find_request(home: Path, id_prefix: str) -> Request | None:
    """Return the stored request whose id starts with `id_prefix`, if there is exactly one."""
    paths = [p for p in home.glob(f"{_DIRECTORY}/*.request") if p.stem.startswith(id_prefix)]
    with contextlib.suppress(OSError, DatasiteError):  # a site can send it again
        if len(paths) == 1 and (request := Request(paths[0].read_bytes())).id == paths[0].stem:
            return request
    return None


def _read_record(path: Path) -> StudyRecord | None:
    """Return None for a missing or damaged file, whose content the sites can supply again."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        fields = msgspec.json.decode(path.read_bytes())
        if fields["format"] > FORMAT:
            raise StudyError(f"{path} is from a newer Datasite than this one. Upgrade Datasite.")
        return msgspec.convert(fields, StudyRecord)
    return None
