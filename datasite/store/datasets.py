"""Reads stored datasets: their names, descriptions and packed columns."""

from collections.abc import Iterable, Iterator

from sqlalchemy import Connection, select

from datasite.core.errors import NotFoundError
from datasite.core.text import format_list
from datasite.store import dataset_files
from datasite.store.schema import datasets
from datasite.transport.codec import parse_message
from datasite_proto.v1.data_pb2 import Description
lazy from datasite.data.columns import normalize_name
lazy from datasite.data.dataset import Dataset


def list_names(db: Connection) -> list[str]:
    query = select(datasets.c.name).where(datasets.c.description.is_not(None))
    return list(db.scalars(query.order_by(datasets.c.name)))


def get_dataset(db: Connection, name: str) -> Dataset:
    row = db.execute(select(datasets).where(datasets.c.name == name)).first()
    if row is None or row.description is None:
        raise NotFoundError(
            f"There is no dataset {name[:80]!r}. The site has {format_list(list_names(db))}."
        )
    description = parse_message(Description, row.description)
    return Dataset(description, row.rows, row.people, row.people_by_column, row.most_rows)


def read_packed_columns(
    db: Connection, name: str, columns: Iterable[str], mock: bool
) -> Iterator[bytes]:
    """Yield only `columns` of the real or mock rows, as input for `unpack_columns`."""
    path = dataset_files.get_referenced_paths(db)[name]
    return dataset_files.read_chunks(path, map(normalize_name, columns), mock)
