"""Builds a dataset's public description. No value derives from fewer than `min_people` people."""

import math
import re

import numpy as np
import pandas as pd

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.data.columns import DATE, Column, Table, normalize_name
from datasite_crypto import Array
from datasite_proto.v1.data_pb2 import ColumnDescription, Description

MAX_LEVELS = 200
MAX_LEVEL_CHARACTERS = 200
_BLOCK_SIZE = 2**16
MAX_CODES = 20  # a numeric column with more distinct values is treated as continuous
# Without a person column, the name of a person with many rows would count as a common level.
_IDENTIFYING_NAME = re.compile(
    r"(patient|person|subject|participant)?"
    r"((first|middle|last|full|given|family|maiden|fore|sur)?name|id|email|phone|address|mrn|ssn)?"
)


def get_person_indices(table: Table, person: str) -> Array:
    """Return each row's zero-based person index. If `person` is empty, each row is one person."""
    if not person:
        return np.arange(table.rows)
    column = table.find_column(person)
    if column is None or column.values.ndim > 1:
        names = format_list(c.name for c in table.columns if c.values.ndim == 1)
        raise DatasiteError(
            f"There is no column {person!r} to use as the person ID. Choose from {names}."
        )
    if column.missing.any():
        raise DatasiteError(
            f"Column {column.name!r} has no person ID in data row {column.missing.argmax() + 1:,}. "
            "Fill it in, or remove that row."
        )
    return pd.factorize(column.values)[0]


def count_people_with_values(column: Column, person_indices: Array) -> int:
    """Count the distinct people who have a non-missing value in `column`."""
    present = ~column.missing.reshape(len(person_indices), -1).all(axis=1)
    return int(np.count_nonzero(np.bincount(person_indices[present])))


def count_people_by_code(codes: Array, person_indices: Array) -> Array:
    """Count the distinct people who have each code."""
    person_count = int(person_indices.max(initial=0)) + 1
    pairs = pd.unique(codes.astype(np.int64) * person_count + person_indices)
    return np.bincount(pairs // person_count)


def is_identifying(name: str) -> bool:
    """Return whether a column `name` indicates personal names, IDs or contact details."""
    letters = re.sub(r"[\W_]", "", normalize_name(name))
    return bool(letters and _IDENTIFYING_NAME.fullmatch(letters))


def describe_table(table: Table, person: str, min_people: int) -> Description:
    """Return the description of `table`, with its row count rounded to one significant digit."""
    person_indices = get_person_indices(table, person)
    person_column = table.find_column(person) if person else None
    has_enough_people = person_indices.max(initial=0) + 1 >= min_people
    return Description(
        arrays=table.arrays,
        rows=int(float(f"{table.rows:.1g}")) if has_enough_people else 0,
        person=person_column.name if person_column else "",
        columns=[
            ColumnDescription(field=column.field, whole=True)
            if column is person_column
            else _describe_column(column, person_indices, min_people)
            for column in table.columns
        ],
    )


def _describe_column(column: Column, person_indices: Array, min_people: int) -> ColumnDescription:
    missing = column.missing
    description = ColumnDescription(field=column.field)
    if missing.any():
        description.missing = 1 if missing.all() else min(max(round(missing.mean(), 1), 0.1), 0.9)
    if missing.all():
        return description
    values = column.values
    if values.ndim == 1 and description.missing:
        values, person_indices = values[~missing], person_indices[~missing]
    if column.labels is not None and is_identifying(column.name):
        description.rare_values = True
        return description
    if column.labels is not None:
        counts = count_people_by_code(values, person_indices)
        top_codes = np.argsort(-counts, kind="stable")[:MAX_LEVELS]
        levels = [column.labels[code] for code in top_codes if counts[code] >= min_people]
        description.levels.extend(sorted(c for c in levels if len(c) <= MAX_LEVEL_CHARACTERS))
        description.rare_values = len(description.levels) < int(np.count_nonzero(counts))
        return description
    if description.field.dtype == DATE:
        values = values.astype("datetime64[Y]").astype(np.int64) + 1970
    elif values.ndim == 1 and len(pd.unique(values[:10_000])) <= MAX_CODES:
        codes, numbers = pd.factorize(values)
        counts = count_people_by_code(codes, person_indices)
        is_common = (counts >= min_people) & np.isfinite(numbers)
        if len(numbers) <= MAX_CODES and is_common[codes].mean() >= 0.5:
            description.numbers.extend(sorted(numbers[is_common].tolist()))
            description.rare_values = not is_common.all()
            return description
    description.whole = values.dtype.kind != "f" or all(
        np.array_equal(block, np.rint(block), equal_nan=True)
        for block in np.array_split(values, 1 + values.size // _BLOCK_SIZE)
    )
    rows = values.reshape(len(values), -1)
    if bounds := _compute_coarse_range(rows, person_indices, min_people, description.whole):
        description.low, description.high = bounds
    return description


def _compute_coarse_range(
    rows: Array, person_indices: Array, min_people: int, is_integer: bool
) -> tuple[float, float] | None:
    """Exclude the `min_people - 1` most extreme people at each end, and round the range inwards."""
    lows, highs = np.full((2, person_indices.max() + 1), np.nan)
    np.fmin.at(lows, person_indices, np.fmin.reduce(rows, axis=1).astype(np.float64))
    np.fmax.at(highs, person_indices, np.fmax.reduce(rows, axis=1).astype(np.float64))
    lows, highs = np.sort(lows[np.abs(lows) < 1e300]), np.sort(highs[np.abs(highs) < 1e300])
    if min(len(lows), len(highs)) < 2 * min_people:
        return None
    low, high = float(lows[min_people - 1]), float(highs[-min_people])
    spread = max(high - low, float(highs[-len(highs) // 4] - lows[len(lows) // 4]))
    if spread < 1e-300:  # at least half of the people have exactly this value
        return low, low
    unit = 10.0 ** math.floor(math.log10(spread / 4))
    step = max(*(unit * m for m in (1, 2, 5) if m == 1 or unit * m <= spread / 4), int(is_integer))
    low_multiple, high_multiple = sorted((math.ceil(low / step), math.floor(high / step)))
    return float(f"{low_multiple * step:.14g}"), float(f"{high_multiple * step:.14g}")
