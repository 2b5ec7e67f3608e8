"""Imports and removes datasets. Either ends the requests on the previous version."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from sqlalchemy import Connection, select

from datasite.core.errors import DatasiteError
from datasite.core.text import check_name
from datasite.data.dataset import Dataset, prepare_dataset
from datasite.data.sources.options import Progress, ReadOptions
from datasite.request.status import Status
from datasite.store import audit_log, dataset_files, disk, requests, schema
from datasite.store.datasets import get_dataset, list_names
from datasite.store.home import Home
from datasite.store.schema import datasets
lazy from datasite.data.columns import Table, normalize_name, pack_column
lazy from datasite.data.sources.files import read_file


@dataclass(frozen=True)
class PreparedImport:
    """A file that is parsed and described, but not yet stored."""

    dataset: Dataset
    table: Table
    mock: Table | None
    is_replacement: bool
    has_enough_people: bool  # for the site's `min_people` setting


def prepare_import(
    home: Home,
    name: str,
    path: Path,
    mock_path: Path | None,
    person: str | None,
    options: ReadOptions,
    progress: Progress,
) -> PreparedImport:
    """Read and describe a file. If `person` is None, use the previous version's person column."""
    check_name(name, "dataset")
    with home.read() as db:
        previous = get_dataset(db, name) if name in list_names(db) else None
    table = read_file(path, options, progress)
    mock_options = replace(options, sheet=None, header_row=None)
    mock = read_file(mock_path, mock_options) if mock_path else None
    if person is None:
        person = previous.description.person if previous else ""
        if person and not table.find_column(person):
            raise DatasiteError(
                f"The last version named people by {person!r}, which this file lacks. "
                "Pass --person COLUMN, or --person '' if each row is another person."
            )
    progress("Describing the columns")
    dataset = prepare_dataset(table, mock, person, home.settings.small_count)
    dataset.description.name = name
    has_enough_people = dataset.people >= home.settings.min_people
    return PreparedImport(dataset, table, mock, previous is not None, has_enough_people)


def add_dataset(home: Home, name: str, dataset: Dataset, table: Table, mock: Table | None) -> int:
    """Store and publish a dataset, replacing any earlier version. Return the new version."""
    check_name(name, "dataset")
    segments = [
        (is_mock, normalize_name(column.name), data)
        for is_mock, columns in ((False, table.columns), (True, mock.columns if mock else []))
        for column in columns
        for data in pack_column(column)
    ]
    disk.check_import_fits(home.path, sum(len(data) for *_, data in segments))
    try:
        with (
            dataset_files.create_file(home.path / dataset_files.DIRECTORY, segments) as file_name,
            home.write() as db,
        ):
            last_version = db.scalar(select(datasets.c.version).where(datasets.c.name == name))
            version = (last_version or 0) + 1
            old_path = dataset_files.get_referenced_paths(db).get(name)
            _end_requests(db, name, "The owner replaced the data. Submit the request again.")
            description = dataset.description
            description.name, description.version = name, version
            row = vars(dataset) | {"description": description.SerializeToString()}
            row |= {"name": name, "version": version, "added": time.time(), "file": file_name}
            db.execute(datasets.insert().prefix_with("OR REPLACE"), row)
            audit_log.append_entry(
                db, "dataset added", name=name, version=version, rows=dataset.rows
            )
    except BaseException:
        home.erase_orphans()
        raise
    if old_path:
        _erase_rows(old_path, f"Version {version} of {name} is published")
    return version


def remove_dataset(home: Home, name: str) -> None:
    """Unpublish a dataset, end its requests, and return only once its rows are erased."""
    with home.write() as db:
        get_dataset(db, name)
        path = dataset_files.get_referenced_paths(db)[name]
        _end_requests(db, name, "The owner removed the data.")
        unpublish = datasets.update().where(datasets.c.name == name)
        db.execute(unpublish.values(description=None, file=None))
        audit_log.append_entry(db, "dataset removed", name=name)
    _erase_rows(path, f"{name} is no longer published")


def _erase_rows(path: Path, committed_change: str) -> None:
    try:
        dataset_files.erase_file(path)
    except TimeoutError:
        raise DatasiteError(
            f"{committed_change}, but the old rows are still in {path}, which a backup or a job "
            "is reading. Once that ends, the daemon or your next command erases them."
        ) from None


def _end_requests(db: Connection, name: str, reason: str) -> None:
    for record in requests.select_live(db, schema.requests.c.dataset == name):
        requests.set_status(db, record, Status.OUTDATED, reason)
