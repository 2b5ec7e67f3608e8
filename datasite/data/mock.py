"""Generates a mock from a description alone, with every published level and missing values."""

import math
import zlib

import numpy as np

from datasite.core.errors import DatasiteError
from datasite.data.columns import DATE, STORAGE, TEXT, Column
from datasite_crypto import Array
from datasite_proto.v1.data_pb2 import ColumnDescription, Description

MOCK_ROW_COUNT, MIN_MOCK_ROW_COUNT = 200, 20
MAX_MOCK_BYTES = 256 * 2**20
RARE_PLACEHOLDER = "(rare value)"
_TARGET_VALUE_COUNT = 2_000_000


def generate_mock(description: Description) -> list[Column]:
    """Return synthetic columns. The same `description` gives the same values on every machine."""
    rng = np.random.default_rng(zlib.crc32(description.SerializeToString(deterministic=True)))
    width = sum(math.prod(column.field.shape) for column in description.columns)
    row_count = max([MOCK_ROW_COUNT, *(2 * len(c.levels) + 2 for c in description.columns)])
    row_count = min(row_count, max(MIN_MOCK_ROW_COUNT, _TARGET_VALUE_COUNT // max(width, 1)))
    if 8 * row_count * width > 4 * MAX_MOCK_BYTES:
        raise DatasiteError(
            "The dataset's rows are too large to generate a mock. Ask for a --mock."
        )
    row_order = rng.permutation(row_count)
    return [
        _generate_column(column, row_order, rng, column.field.name == description.person)
        for column in description.columns
    ]


def get_missing_value(dtype: str) -> int | str | float:
    """Return the sentinel that represents a missing value in `dtype`."""
    return {TEXT: -1, DATE: "NaT"}.get(dtype, np.nan)  # type: ignore[return-value]


def _generate_column(
    description: ColumnDescription, row_order: Array, rng: np.random.Generator, is_person: bool
) -> Column:
    field, row_count = description.field, len(row_order)
    shape, dtype = (row_count, *field.shape), STORAGE[field.dtype]
    missing_rows = _choose_missing_rows(description, row_order, rng)
    # Non-missing rows are ranked first, so that every level appears in one of them.
    shuffled = rng.permutation(row_count)
    ranks = np.argsort(shuffled[np.argsort(np.isin(shuffled, missing_rows), kind="stable")])
    labels = None
    values: Array = np.arange(row_count) // 2 if is_person else ranks
    if field.dtype == TEXT:
        labels = [*[RARE_PLACEHOLDER] * description.rare_values, *description.levels]
        if not description.levels:
            labels = [f"made-up-{number + 1}" for number in range(row_count)]
        values = values % len(labels)
    elif description.numbers:
        numbers = list(description.numbers)
        if description.rare_values and numbers in ([0], [1]):  # a binary column with one rare value
            numbers = [0, 1]
        values = np.array(numbers)[values % len(numbers)]
    elif field.dtype == DATE:
        low, high = (description.low, description.high) if description.high else (2000, 2020)
        years = (np.array([low, high + 1]) - 1970).astype(np.int64).astype("datetime64[Y]")
        start, end = years.astype("datetime64[D]")
        values = start + ((end - start) * rng.random(row_count))
    elif not is_person:
        low, high = (description.low, description.high) if description.HasField("low") else (0, 1)
        values = low + rng.random(shape) * (high + description.whole - low)
        if description.whole:
            np.floor(values, out=values)
    values = values.astype(dtype)
    if missing_rows.size and values.size and (field.dtype in (TEXT, DATE) or dtype.kind == "f"):
        cells = values.reshape(row_count, -1)
        is_empty = description.missing == 1
        indices = slice(None) if is_empty else rng.integers(cells.shape[1], size=missing_rows.size)
        cells[missing_rows, indices] = get_missing_value(field.dtype)
    return Column(field.name, values, labels)


def _choose_missing_rows(
    description: ColumnDescription, row_order: Array, rng: np.random.Generator
) -> Array:
    """Choose a column's missing rows from the start of the shared `row_order`.

    All columns use the same order, so some rows stay complete.
    """
    row_count = len(row_order)
    if not 0 < description.missing < 1:
        return row_order[: row_count * (description.missing == 1)]
    distinct_count = len(description.levels) + len(description.numbers) + 1
    missing_count = max(1, min(round(description.missing * row_count), row_count - distinct_count))
    return rng.permutation(row_order[: max(missing_count, row_count // 2)])[:missing_count]
