"""Validates a mock that the owner supplies: it must match the schema and contain no real data."""

import hashlib

import numpy as np
import pandas as pd

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.data import columns, describe
from datasite.data.columns import DATE, EMPTY, STORAGE, TEXT, Column, Table, normalize_name
from datasite.data.frames import columns_to_data
from datasite.data.mock import MAX_MOCK_BYTES, get_missing_value
from datasite_crypto import Array
from datasite_proto.v1.data_pb2 import ColumnDescription, Description, Field

_REMEDY = "Use synthetic values, or omit --mock to generate a mock from the description."


def check_own_mock(mock: Table, real: Table, description: Description, min_people: int) -> None:
    """Raise DatasiteError if `mock` differs from `real` in schema, or repeats its rows or names."""
    if sum(column.values.nbytes for column in mock.columns) > MAX_MOCK_BYTES:
        raise DatasiteError("The mock is over 256 MiB. A few hundred rows are enough.")
    mock_columns = {normalize_name(column.name): column for column in mock.columns}
    if unmatched_names := mock_columns.keys() ^ {normalize_name(c.name) for c in real.columns}:
        raise DatasiteError(
            "The mock and the data differ in these columns: "
            f"{format_list(sorted(unmatched_names))}. Give both the same columns."
        )
    pairs = [(column, mock_columns[normalize_name(column.name)]) for column in real.columns]
    person_indices = describe.get_person_indices(real, description.person)
    # Compare rows with and without identifier columns, to detect a real row under a new name.
    full_hashes, anonymous_hashes = np.zeros((2, real.rows + mock.rows), np.uint64)
    for published, pair in zip(description.columns, pairs, strict=True):
        field = _get_common_field(*pair)
        hashes = np.concatenate([_hash_rows(column, field) for column in pair])
        full_hashes = full_hashes * np.uint64(1_000_003) + hashes
        if not (field.name == description.person or _is_identifier_column(pair[0], published)):
            anonymous_hashes = anonymous_hashes * np.uint64(1_000_003) + hashes
    is_repeated = np.zeros(mock.rows, bool)
    for hashes in (full_hashes, anonymous_hashes) if anonymous_hashes.any() else (full_hashes,):
        codes, distinct_hashes = pd.factorize(hashes[: real.rows])
        is_rare = describe.count_people_by_code(codes, person_indices) < min_people
        is_repeated |= np.isin(hashes[real.rows :], distinct_hashes[is_rare])
    # A row that many people share identifies nobody, but a full copy discloses every count.
    is_repeated |= np.array_equal(
        np.sort(full_hashes[: real.rows]), np.sort(full_hashes[real.rows :])
    )
    if is_repeated.any():
        row_numbers = format_list(map(str, np.flatnonzero(is_repeated) + 1), 6)
        raise DatasiteError(f"The mock repeats real rows: its data rows {row_numbers}. {_REMEDY}")
    for published, (column, mock_column) in zip(description.columns, pairs, strict=True):
        if not published.levels and (names := _find_real_names(column, mock_column)):
            raise DatasiteError(
                f"The mock repeats real values of {column.name!r}: {format_list(names, 4)}. "
                f"{_REMEDY}"
            )


def add_missing_values(mock: Table, description: Description) -> list[str]:
    """Set the last value of `mock` to missing in each column where only the real data has any.

    Return the names of the changed columns.
    """
    dtypes = {normalize_name(c.field.name): c.field.dtype for c in description.columns if c.missing}
    changed_columns = []
    for index, column in enumerate(mock.columns):
        dtype = dtypes.get(normalize_name(column.name))
        if dtype and not column.missing.any():
            values = column.values.astype(STORAGE[dtype], order="C")
            values.reshape(-1)[-1] = get_missing_value(dtype)
            labels = column.labels if dtype == TEXT else None
            mock.columns[index] = Column(column.name, values, labels)
            changed_columns.append(column.name)
    return changed_columns


def _get_common_field(real: Column, mock: Column) -> Field:
    field, mock_field = real.field, mock.field
    dtype = columns.get_common_dtype([field.dtype, mock_field.dtype])
    is_incompatible = (dtype or "").startswith("float") and STORAGE[field.dtype].kind != "f"
    is_incompatible |= field.dtype == EMPTY and dtype in (TEXT, DATE)
    if dtype is None or is_incompatible or mock_field.shape != field.shape:
        raise DatasiteError(
            f"Column {field.name!r} is {field.dtype}{list(field.shape) or ''} in the data "
            f"and {mock_field.dtype}{list(mock_field.shape) or ''} in the mock. Use the same type."
        )
    return Field(name=field.name, dtype=dtype)


def _is_identifier_column(column: Column, published: ColumnDescription) -> bool:
    """Return whether `column` appears to contain names or serial numbers."""
    if column.labels is not None:
        return not published.levels
    values = column.values
    return values.ndim == 1 and values.dtype.kind in "iu" and pd.Index(values).is_unique


def _find_real_names(real: Column, mock: Column) -> list[str]:
    """Return the real names in `mock`. Labels with digits, such as P001, can match by chance."""
    if len(real.labels or ()) <= describe.MAX_CODES and not describe.is_identifying(real.name):
        return []
    real_labels = {normalize_name(label) for label in real.labels or ()}
    return [
        label
        for label in mock.labels or ()
        if normalize_name(label) in real_labels and not any(map(str.isdigit, label))
    ]


def _hash_rows(column: Column, field: Field) -> Array:
    if field.dtype == TEXT and column.labels is not None:
        labels = np.array([*map(normalize_name, column.labels), ""], object)
        return pd.util.hash_array(labels)[column.values]
    values = columns_to_data([column], [field], arrays=True)[field.name]
    assert isinstance(values, np.ndarray)
    if values.dtype.kind == "f":  # compare as float32: spreadsheets round the last digits
        with np.errstate(over="ignore"):
            values = np.nan_to_num(values.astype(np.float32), nan=np.inf) + 0
    if values.ndim > 1:
        digests = (hashlib.sha256(row.tobytes()).digest()[:8] for row in values)
        return np.frombuffer(b"".join(digests), np.uint64)
    return pd.util.hash_array(values.astype(object) if field.dtype == TEXT else values)
