"""Conversion between columns and a DataFrame or a dict of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datasite.core.errors import DatasiteError
from datasite.data.columns import DATE, EMPTY, STORAGE, TEXT, Column, Table, normalize_name
from datasite_crypto import Array
from datasite_proto.v1.data_pb2 import Field

Data = pd.DataFrame | dict[str, Array]
_MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this


def columns_to_data(columns: Sequence[Column], fields: Sequence[Field], arrays: bool) -> Data:
    """Return copies of `columns` with the order, names, level spellings and dtypes of `fields`."""
    columns_by_name = {normalize_name(column.name): column for column in columns}
    data = {
        field.name: _cast_column(columns_by_name[normalize_name(field.name)], field, arrays)
        for field in fields
    }
    return data if arrays else pd.DataFrame(data)


def _cast_column(column: Column, field: Field, arrays: bool) -> Any:
    values = column.values
    if field.dtype in (TEXT, DATE) and column.field.dtype == EMPTY:
        values = np.full(len(values), -1 if field.dtype == TEXT else "NaT", STORAGE[field.dtype])
    if field.dtype == TEXT:
        spellings = {normalize_name(spelling): spelling for spelling in field.spellings}
        labels = [spellings.get(normalize_name(label), label) for label in column.labels or ()]
        if arrays:
            return np.array([*labels, ""])[values]
        return pd.array(labels, "str").take(values, allow_fill=True)
    if STORAGE[field.dtype].kind == "f":
        check_exact(column.name, values)
    return values.astype(STORAGE[field.dtype])


def check_exact(name: str, values: Array) -> None:
    """Raise DatasiteError if float64 cannot represent the integers in `values` exactly."""
    is_integer = values.dtype.kind in "iu"
    if is_integer and ((values > _MAX_EXACT_INTEGER) | (values < -_MAX_EXACT_INTEGER)).any():
        raise DatasiteError(
            f"Column {name!r} mixes missing values or decimals with integers above 2^53, which "
            "would lose digits. Import it as text."
        )


def frame_to_table(frame: pd.DataFrame) -> Table:
    """Convert `frame` to a table. Named index levels become its first columns."""
    if frame.columns.nlevels > 1:
        raise DatasiteError("The frame's columns have several levels. Give each a single name.")
    index_columns = [
        series_to_column(str(name), pd.Series(frame.index.get_level_values(level)))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    columns = [series_to_column(str(name), series) for name, series in frame.items()]
    return Table(index_columns + columns)


def arrays_to_table(arrays: Mapping[str, Any]) -> Table:
    """Convert `arrays`, which must have the same first dimension, to a table."""
    columns = [_array_to_column(str(name), values) for name, values in arrays.items()]
    if len({len(column.values) for column in columns}) > 1:
        lengths = ", ".join(f"{c.name!r} has {len(c.values):,}" for c in columns[:12])
        raise DatasiteError(f"Each array needs a row for every record, but {lengths}.")
    return Table(columns, arrays=True)


def _array_to_column(name: str, values: Any) -> Column:
    try:
        array = np.asarray(values)
        array = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        if array.dtype.kind == "U":
            array = array.astype(object)  # NumPy detects invalid code points only here
    except (ValueError, TypeError, RuntimeError, SystemError) as error:
        raise DatasiteError(f"{name!r} is not an array of numbers or text: {error}") from None
    if array.ndim and array.dtype.name in STORAGE and 0 not in array.shape[1:]:
        if np.ma.is_masked(values):
            check_exact(name, values.compressed())
            array = np.where(values.mask, np.nan, array)
        return Column(name, array.astype(array.dtype.name, copy=False))
    if array.ndim == 1 and array.dtype.kind in "MOT":
        return series_to_column(name, pd.Series(array))
    raise DatasiteError(
        f"Array {name!r} has shape {array.shape} and dtype {np.asarray(values).dtype}. Each array "
        "needs a row for every record, of real numbers or of one text. Change it, or leave it out."
    )


def series_to_column(name: str, series: pd.Series[Any]) -> Column:
    """Convert `series` to a column. Integers and booleans with missing values become float64."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        categorical = series.cat.remove_unused_categories().cat
        if categorical.categories.inferred_type == "string":
            codes = categorical.codes.to_numpy(np.int32)
            return Column(name, codes, categorical.categories.tolist())
        series = series.astype(object)
    if isinstance(series.dtype, np.dtype) and series.dtype.name in STORAGE and series.notna().any():
        return Column(name, series.to_numpy(series.dtype.name))
    values = series.dropna()
    kind = pd.api.types.infer_dtype(values) if len(values) else EMPTY
    if kind == "decimal" and all(v.is_finite() and v.as_tuple().exponent >= 0 for v in values):
        values, kind = values.map(int), "integer"  # databases export IDs as decimals
    if kind in ("string", "time"):
        codes, labels = pd.factorize(series)
        return Column(name, codes.astype(np.int32), [str(label) for label in labels.tolist()])
    if kind in ("datetime64", "datetime", "date"):
        dates = pd.to_datetime(series, utc=True).dt.tz_localize(None)
        return Column(name, dates.to_numpy(STORAGE[DATE]))
    if kind in ("integer", "boolean"):
        integers = np.array(values.tolist())
        if integers.dtype.kind not in "biu":
            raise DatasiteError(f"Column {name!r} has integers of over 64 bits. Make it text.")
        if len(integers) == len(series):
            return Column(name, integers)
        check_exact(name, integers)
    elif kind not in (EMPTY, "floating", "mixed-integer-float", "decimal"):
        raise DatasiteError(
            f"Column {name!r} holds {_describe_value_types(series)}. "
            "Make it all numbers, all dates or all text."
        )
    return Column(name, series.astype(object).to_numpy(np.float64, na_value=np.nan))


def _describe_value_types(series: pd.Series[Any]) -> str:
    types = series.astype(object).reset_index(drop=True).dropna().map(lambda v: type(v).__name__)
    counts = types.value_counts()
    if len(counts) == 1:
        return f"{counts.index[0]} values"
    index = types.index[types == counts.index[-1]][0]
    return f"mostly {counts.index[0]} values, but row {index + 1:,} has {series.iloc[index]!r:.60}"
