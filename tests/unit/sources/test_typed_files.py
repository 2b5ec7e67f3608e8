"""Parquet files, NPZ files and DataFrames preserve their values and dtypes."""

from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from datasite.core.errors import DatasiteError
from datasite.data import frames
from support.saved_files import EXPECTED_FRAME, get_read_error, read_data, to_data, to_list

LARGE_INTEGER = 2**53 + 1
SERIES = {
    "nullable": (pd.array([1, None], "Int64"), "float64", [1, None]),
    "long": (pd.array([LARGE_INTEGER, 1], "Int64"), "int64", [LARGE_INTEGER, 1]),
    "arrow": (pd.array([1.5, None], "double[pyarrow]"), "float64", [1.5, None]),
    "flags": (pd.array([True, None], "boolean"), "float64", [1, None]),
    "narrow": (np.array([0.5, 2], "float32"), "float32", [0.5, 2]),
    "levels": (pd.Categorical(["b", None], ["a", "b"]), "str", ["b", None]),
    "codes": (pd.Categorical([3, 5]), "int64", [3, 5]),
    "digits": (["007", "NA"], "str", ["007", "NA"]),
    "decimals": ([Decimal("1.50"), None], "float64", [1.5, None]),
    "decimal ids": ([Decimal(LARGE_INTEGER), Decimal(1)], "int64", [LARGE_INTEGER, 1]),
    "empty": ([None, None], "float64", [None, None]),
    "zoned": (
        pd.to_datetime(["2024-01-01 01:00+01:00", None]),
        "datetime64[us]",
        [datetime(2024, 1, 1), None],
    ),
}


@pytest.mark.parametrize("case", SERIES)
def test_frame_and_parquet_preserve_values(tmp_path, case):
    values, dtype, expected = SERIES[case]
    frame = pd.DataFrame({"x": values}).set_axis([7, 3])
    frame.to_parquet(tmp_path / "a.parquet")
    for actual in (to_data(frames.frame_to_table(frame)), read_data(tmp_path / "a.parquet")):
        assert list(actual) == ["x"]
        assert (actual["x"].dtype.name, to_list(actual["x"])) == (dtype, expected)


def test_named_index_becomes_exactly_one_column(tmp_path):
    for drop in (True, False):
        assert_frame_equal(
            to_data(frames.frame_to_table(EXPECTED_FRAME.set_index("id", drop=drop))),
            EXPECTED_FRAME,
        )
    EXPECTED_FRAME.set_index("id").to_parquet(tmp_path / "a.parquet", row_group_size=2)
    assert_frame_equal(read_data(tmp_path / "a.parquet"), EXPECTED_FRAME, check_like=True)
    EXPECTED_FRAME.rename_axis("visit").to_parquet(tmp_path / "a.parquet")
    assert to_list(read_data(tmp_path / "a.parquet")["visit"]) == list(range(6))


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ([1, 2, "?"], r"mostly int values, but row 3 has '\?'"),
        (pd.array([LARGE_INTEGER, None], "Int64"), "lose digits"),
        ([2**70, 1], "over 64 bits"),
        ([[1], [2]], "list values"),
        ([1j, 2j], "complex values"),
        (pd.to_timedelta([1, 2], "D"), "Timedelta values"),
    ],
)
def test_unsupported_frame_is_rejected_with_cause(values, expected_error):
    with pytest.raises(DatasiteError, match=expected_error):
        frames.frame_to_table(pd.DataFrame({"x": values}))


def test_read_options_apply_to_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    columns = {"n": [-9, 2], "word": ["?", "a"], "code": [10, 20], "list": [[1], [2]]}
    pd.DataFrame(columns).to_parquet(path)
    assert "'list' holds lists" in get_read_error(path)
    frame = read_data(path, columns=["code", "N", "word"], missing=["-9", "?"], text=["code"])
    assert [to_list(frame[name]) for name in frame] == [["10", "20"], [None, 2], [None, "a"]]


def test_arrays_preserve_shapes_and_dtypes(tmp_path):
    arrays = {
        "images": np.asfortranarray(np.arange(24, dtype="uint8").reshape(2, 3, 4)),
        "big_endian": np.array([1.5, 2], ">f4"),
        "label": np.array(["é", "007"]),
        "day": np.array(["2024-01-31", "NaT"], "datetime64[D]"),
    }
    np.savez_compressed(tmp_path / "a.npz", **arrays, raw=np.array(["é".encode(), b"b"]), rate=50)
    assert "'rate' has shape ()" in get_read_error(tmp_path / "a.npz")
    actual = read_data(tmp_path / "a.npz", columns=[*arrays, "raw"])
    for name, array in arrays.items():
        np.testing.assert_array_equal(actual[name], array)
    assert (actual["images"].dtype, actual["big_endian"].dtype) == ("uint8", "float32")
    assert actual["raw"].tolist() == ["é", "b"]


def test_masked_values_are_missing():
    table = frames.arrays_to_table({"x": np.ma.array([1, 99], mask=[False, True])})
    assert to_list(to_data(table)["x"]) == [1, None]


def test_arrays_of_different_lengths_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(3), y=np.zeros(4))
    assert "'x' has 3, 'y' has 4" in get_read_error(tmp_path / "a.npz")
