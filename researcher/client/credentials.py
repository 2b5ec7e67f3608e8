"""Credentials for joined sites: one private file per site in the researcher's home."""

import contextlib
import functools
import json
import os
import secrets
from pathlib import Path

from cryptography import x509

from datasite.core.errors import DatasiteError, InvalidMessageError
from datasite.core.files import make_private_directory, write_private_file
from datasite.core.settings import split_address
from datasite.core.text import check_name
from datasite.transport import TOKEN_BYTES
from datasite.transport.certificates import check_card
from datasite.transport.codec import decode_code, encode_code
from datasite_proto.v1.site_pb2 import Invite, JoinRequest
from researcher.coordinator import event_loop
from researcher.coordinator.connection import Connection
from researcher.errors import StudyError, public_api

FORMAT = 1
HomePath = str | os.PathLike[str] | None


def resolve_home(home: HomePath) -> Path:
    return Path(home or os.environ.get("RESEARCHER_HOME") or "~/.datasite-researcher").expanduser()


def read_invite(code: str) -> Invite:
    invite = decode_code(Invite, code)
    check_card(invite.site)
    check_name(invite.researcher, "researcher")
    split_address(invite.address)
    try:
        x509.load_der_x509_certificate(invite.certificate)
    except ValueError, x509.InvalidVersion:
        raise InvalidMessageError("That invite holds no certificate. Ask for a new one.") from None
    return invite


@public_api
def join(invite: str, home: HomePath = None) -> str:
    """Redeem an invite and store the site's credentials.

    Args:
        invite: The single-use invite code from the site's owner.
        home: The researcher's home. Defaults to `$RESEARCHER_HOME`, then `~/.datasite-researcher`.

    Returns:
        The site's name.

    Raises:
        StudyError: The invite is invalid or used, the site is unreachable, another site with
            that name is already joined, or `home` is not writable.
    """
    message = read_invite(invite)
    name = message.site.name
    path = resolve_home(home) / "sites" / f"{name}.json"
    try:
        make_private_directory(path.parent)  # fail before the invite is redeemed
        if path.exists() and _read_credentials(path)[0].site != message.site:
            raise StudyError(
                f"You have joined another site named {name}. If this one replaces it, delete "
                f"{path} and join again."
            )
        request = JoinRequest(secret=message.secret, token=secrets.token_bytes(TOKEN_BYTES))
        connection = Connection(message, request.token)
        try:
            event_loop.run_blocking(connection.call_unary("Join", request))
        finally:
            event_loop.run_blocking(connection.close())
        message.ClearField("secret")
        _write_credentials(path, message, request.token)
    except OSError as error:
        raise StudyError(f"Cannot write {path}: {error.strerror}. Choose another home.") from None
    return name


def load_connections(home: HomePath) -> list[Connection]:
    directory = resolve_home(home)
    if paths := sorted(directory.glob("sites/*.json")):
        return [
            Connection(*_read_credentials(path), functools.partial(_save_renewed_certificate, path))
            for path in paths
        ]
    raise StudyError(
        f"No site has been joined in {directory}. Ask each owner for an invite, and run "
        "`researcher join INVITE`."
    )


def _save_renewed_certificate(path: Path, renewed: Invite) -> None:
    # If the home is read-only, the renewal is verified again on the next connection.
    with contextlib.suppress(OSError, StudyError):
        invite, token = _read_credentials(path)  # another process may have joined again since
        if invite.site == renewed.site:
            invite.certificate = renewed.certificate
            _write_credentials(path, invite, token)


def _write_credentials(path: Path, invite: Invite, token: bytes) -> None:
    record = {"format": FORMAT, "site": encode_code(invite), "token": token.hex()}
    write_private_file(path, json.dumps(record, indent=2).encode())


def _read_credentials(path: Path) -> tuple[Invite, bytes]:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] == FORMAT:
            return read_invite(record["site"]), bytes.fromhex(record["token"])
    except OSError, ValueError, LookupError, TypeError, DatasiteError:
        raise StudyError(f"Cannot read {path}. Delete it, and join with a new invite.") from None
    raise StudyError(f"{path} is from a newer Datasite than this one. Upgrade Datasite.")
