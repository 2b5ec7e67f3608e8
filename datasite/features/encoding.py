"""Numeric encoding of raw rows. Sites and saved models share it, so they cannot disagree.

`scaling` has shape (2, slots): the centre and the scale factor of each slot. A missing value is
imputed with the centre.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.data.columns import normalize_name
from datasite.features.variables import Variable, count_slots, get_input_shape, iter_slot_slices
from datasite_crypto import Array

MICROSECONDS_PER_DAY = 86_400e6
_VALUES_PER_BLOCK = 1 << 20


class FeatureEncoder:
    """Parsed columns: floats (NaN if missing), or level indices (-1 if missing)."""

    def __init__(self, data: pd.DataFrame | Mapping[str, Any], variables: Sequence[Variable]):
        names: dict[str, Any] = {normalize_name(str(name)): name for name in data}
        if missing_names := [v.name for v in variables if normalize_name(v.name) not in names]:
            raise DatasiteError(
                f"The rows lack {format_list(missing_names)}. Add each column, even if it is empty."
            )
        self.names = {
            v: v.name if v.name in data else names[normalize_name(v.name)] for v in variables
        }
        self._values = {v: _parse_column(v, data[name]) for v, name in self.names.items()}
        self.row_count, *other_lengths = {len(values) for values in self._values.values()}
        if other_lengths:
            raise DatasiteError("The arrays differ in length. Each must have one row per record.")

    def __getitem__(self, variable: Variable) -> Array:
        return self._values[variable]

    def get_missing_mask(self, variable: Variable) -> Array:
        values = self[variable]
        is_missing = values < 0 if variable.kind == "category" else values != values
        return np.asarray(is_missing.any(axis=tuple(range(1, values.ndim))))

    def iter_slots(
        self, variables: Sequence[Variable], row_indices: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Yield each variable's slice of the slots, and its values as [row, slot, pixel]."""
        for variable, slot_slice in iter_slot_slices(variables):
            yield slot_slice, _expand_to_slots(variable, self[variable][row_indices])

    def group_rows(self, by: Variable | None) -> list[Array]:
        """Return the row indices of each level of `by`, then of other and of missing values."""
        if not by:
            return [np.arange(self.row_count)]
        group_count = len(by.levels) + 2
        group_indices = self[by] % group_count
        ends = np.bincount(group_indices, minlength=group_count).cumsum()
        return np.split(np.argsort(group_indices, kind="stable"), ends[:-1])

    def encode_rows(
        self,
        variables: Sequence[Variable],
        scaling: Array,
        row_indices: Array,
        dtype: Any = np.float32,
    ) -> Array:
        """Return a model's input: [row, slot], or [row, channel, ...] for an image."""
        shape = get_input_shape(variables)
        result = np.empty((len(row_indices), count_slots(variables), math.prod(shape[1:])), dtype)
        offset = 0
        for block in iter_blocks(variables, row_indices):
            for slot_slice, values in self.iter_slots(variables, block):
                values -= scaling[0, slot_slice, None]
                values *= scaling[1, slot_slice, None]
                values[np.isnan(values)] = 0
                result[offset : offset + len(block), slot_slice] = values
            offset += len(block)
        return result.reshape(len(row_indices), *shape)


def iter_blocks(variables: Sequence[Variable], row_indices: Array) -> Iterator[Array]:
    """Split `row_indices` into blocks that are small enough to hold as float64."""
    width = sum(max(v.slot_count, math.prod(v.shape)) for v in variables)
    # Many narrow variables need larger blocks, or interpreter overhead would dominate.
    block_size = max(1, min(len(variables), 8) * _VALUES_PER_BLOCK // max(width, 1))
    starts = range(0, len(row_indices), block_size)
    return (row_indices[start : start + block_size] for start in starts)


def _parse_column(variable: Variable, column: Any) -> Array:
    try:
        if variable.shape:
            values = np.asarray(column)
            if values.shape[1:] != variable.shape or values.dtype.kind not in "biuf":
                raise ValueError(f"it has shape {values.shape} and dtype {values.dtype}")
            return values
        series = pd.Series(column, copy=False)
        if variable.kind == "category":
            return _find_level_indices(series, variable.levels)
        if variable.kind == "date":
            dates = pd.to_datetime(series, utc=True, format="ISO8601").dt.tz_localize(None)
            since_epoch = dates.to_numpy("datetime64[us]") - np.datetime64(0, "us")
            return np.asarray(since_epoch / np.timedelta64(1, "D"))
        return series.to_numpy(np.float64, na_value=np.nan)
    except (ValueError, TypeError) as error:
        expected = f"arrays of shape {variable.shape}" if variable.shape else f"a {variable.kind}"
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DatasiteError(
            f"Each row of {variable.name!r} must hold {expected}, but {reason}. Correct it."
        ) from None


def _find_level_indices(series: pd.Series[Any], levels: Sequence[str | float]) -> Array:
    codes, uniques = pd.factorize(series)
    if all(isinstance(level, str) for level in levels):
        lookup = {normalize_name(str(level)): i for i, level in enumerate(levels)} | {"": -1}
        indices = [lookup.get(normalize_name(str(value).strip()), len(levels)) for value in uniques]
    else:
        indices = _find_numeric_level_indices(np.array(uniques, float), np.array(levels, float))
    return np.asarray(np.array([*indices, -1], np.int32)[codes])


def _find_numeric_level_indices(values: Array, levels: Array) -> list[int]:
    """Match numeric levels. Fractions such as 0.1 match at float32 precision; integers exactly."""
    with np.errstate(over="ignore"):
        float32_values = values.astype(np.float32).tolist()
        float32_levels = levels.astype(np.float32).tolist()
    exact = {level: index for index, level in enumerate(levels.tolist())}
    approximate = {float32_levels[index]: index for level, index in exact.items() if level % 1}
    pairs = zip(values.tolist(), float32_values, strict=True)
    return [exact.get(value, approximate.get(rounded, len(levels))) for value, rounded in pairs]


def _expand_to_slots(variable: Variable, values: Array) -> Array:
    if variable.is_image:
        channels_first = np.moveaxis(values, -1, 1) if variable.channels_last else values
        pixels = channels_first.astype(np.float64, order="C")
        return pixels.reshape(len(values), variable.slot_count, -1)
    if variable.kind == "category":
        slots = (values[:, None] == np.arange(len(variable.levels) + 1)).astype(np.float64)
        slots[values < 0] = np.nan
    else:
        slots = values.astype(np.float64).reshape(len(values), -1)
    if variable.has_missing_indicator:
        slots = np.column_stack([slots, np.isnan(slots).any(axis=1)])
    return np.expand_dims(slots, 2)
