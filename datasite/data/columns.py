"""In-memory columns and tables, and the binary format in which columns are stored and sent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from datasite.core.errors import InvalidMessageError
from datasite.core.tensor_trees import MAX_DIMENSIONS, check_shape
from datasite.transport.codec import parse_message
from datasite_crypto import DTYPES, Array
from datasite_proto.v1.data_pb2 import ColumnHeader, Field

MAX_COLUMNS = 25_000
MAX_NAME_CHARACTERS = 500
TEXT, DATE, EMPTY = "text", "date", "empty"
STORAGE = {
    **{name: DTYPES[name] for name in DTYPES if name != "bfloat16"},
    TEXT: np.dtype("int32"),
    DATE: np.dtype("datetime64[us]"),
    EMPTY: np.dtype("float64"),
}


@dataclass(frozen=True)
class Column:
    """A named array with one row per record. Text is stored as indices into `labels`, or -1."""

    name: str
    values: Array
    labels: Sequence[str] | None = None

    @property
    def missing(self) -> Array:
        if self.labels is not None:
            return self.values < 0
        if self.values.dtype.kind in "biu":
            return np.zeros(self.values.shape, bool)  # lazily allocated: no memory until written
        is_missing: Array = self.values != self.values  # true only for NaN and NaT
        return is_missing

    @property
    def field(self) -> Field:
        dtype = self.values.dtype.name
        if self.labels is not None:
            dtype = TEXT
        elif self.values.dtype.kind == "M":
            dtype = DATE
        elif dtype == "float64" and self.values.ndim == 1 and self.missing.all():
            dtype = EMPTY
        return Field(name=self.name, dtype=dtype, shape=self.values.shape[1:])


@dataclass(frozen=True)
class Table:
    """Columns of equal length. If `arrays` is true, a job receives a dict, not a DataFrame."""

    columns: list[Column]
    arrays: bool = False
    notes: list[str] = field(default_factory=list)  # parsing decisions, shown to the owner

    @property
    def rows(self) -> int:
        return len(self.columns[0].values)

    def find_column(self, name: str) -> Column | None:
        key = normalize_name(name)
        return next((c for c in self.columns if normalize_name(c.name) == key), None)


def normalize_name(name: str) -> str:
    """Return the key under which names are compared case-insensitively."""
    return name.casefold()


def get_common_dtype(dtypes: Sequence[str]) -> str | None:
    """Return a dtype that can represent all of `dtypes`, or None if there is none."""
    distinct = set(dtypes) - {EMPTY}
    if distinct & {TEXT, DATE}:
        return distinct.pop() if len(distinct) == 1 else None
    if distinct and EMPTY in dtypes and all(STORAGE[name].kind == "f" for name in distinct):
        dtypes = list(distinct)
    return np.result_type(*{STORAGE[name] for name in dtypes}).name


def check_fields(fields: Sequence[Field]) -> None:
    """Raise InvalidMessageError if the count, names, dtypes or shapes of `fields` are invalid."""
    if not 1 <= len(fields) <= MAX_COLUMNS:
        raise InvalidMessageError(f"A dataset has between 1 and {MAX_COLUMNS:,} columns.")
    seen_names = set()
    for spec in fields:
        check_shape([1, *spec.shape[: MAX_DIMENSIONS + 1]])  # the row axis counts as a dimension
        if not 1 <= len(spec.name) <= MAX_NAME_CHARACTERS:
            raise InvalidMessageError(f"A column's name has 1 to {MAX_NAME_CHARACTERS} characters.")
        if spec.dtype not in STORAGE or (spec.shape and spec.dtype not in DTYPES):
            raise InvalidMessageError(f"Column {spec.name!r} has an unsupported dtype.")
        if normalize_name(spec.name) in seen_names:
            raise InvalidMessageError(f"Two columns are named {spec.name!r}. Rename one of them.")
        seen_names.add(normalize_name(spec.name))


def get_raw_bytes(array: Array) -> memoryview:
    """Return a byte view of a contiguous `array` of any dtype."""
    return array.reshape(-1).view(np.uint8).data


def pack_column(column: Column) -> Iterator[bytes | memoryview]:
    """Yield the length-prefixed ColumnHeader of `column`, then its raw values."""
    header = ColumnHeader(field=column.field, rows=len(column.values), labels=column.labels)
    data = header.SerializeToString()
    yield len(data).to_bytes(8, "little") + data
    yield get_raw_bytes(np.ascontiguousarray(column.values, STORAGE[header.field.dtype]))


def unpack_columns(data: bytes | memoryview) -> list[Column]:
    """Parse and validate concatenated `pack_column` output. The arrays are views of `data`."""
    remaining = memoryview(data)
    headers: list[ColumnHeader] = []
    columns: list[Column] = []
    while remaining and len(columns) <= MAX_COLUMNS:
        end = 8 + int.from_bytes(remaining[:8], "little")
        header = parse_message(ColumnHeader, bytes(remaining[8:end]))
        check_fields([header.field])
        dtype, shape = STORAGE[header.field.dtype], (header.rows, *header.field.shape)
        check_shape(shape)
        size = math.prod(shape) * dtype.itemsize
        if end + size > len(remaining) or not header.rows:
            raise InvalidMessageError("A dataset is truncated.")
        values = np.frombuffer(remaining[end : end + size], dtype).reshape(shape)
        labels = list(header.labels) if header.field.dtype == TEXT else None
        if labels is not None and not ((values >= -1) & (values < len(labels))).all():
            raise InvalidMessageError("A text column has a label index out of range.")
        headers.append(header)
        columns.append(Column(header.field.name, values, labels))
        remaining = remaining[end + size :]
    check_fields([header.field for header in headers])
    if len({header.rows for header in headers}) != 1:
        raise InvalidMessageError("A dataset's columns differ in length.")
    return columns
