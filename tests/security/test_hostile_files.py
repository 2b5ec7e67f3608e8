"""Malformed files parse or raise DatasiteError. Oversized files are rejected before loading."""

import io
import random
import re
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasite.core.errors import DatasiteError
from datasite.data.sources import binary
from support.manual import ROOT
from support.saved_files import (
    EXPECTED_FRAME,
    get_read_error,
    make_rows,
    read_data,
    read_zip,
    save_file,
    to_delimited,
    to_list,
    to_workbook,
    to_zip,
)

SHEET = "xl/worksheets/sheet1.xml"
FUZZ_ITERATIONS = 100


def get_error_with_bounded_memory(path):
    tracemalloc.start()
    try:
        message = get_read_error(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
    return message


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_object_array_is_rejected_without_unpickling(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([CreatesFileWhenUnpickled(tmp_path / "unpickled")]))
    assert "Python objects" in get_read_error(tmp_path / "a.npz")
    assert not (tmp_path / "unpickled").exists()


def test_array_with_oversized_declared_shape_is_rejected(tmp_path):
    header = io.BytesIO()
    header_fields = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    path = save_file(to_zip({"x.npy": header.getvalue()}), tmp_path / "a.npz")
    assert "shorter than its header says" in get_error_with_bounded_memory(path)


def test_oversized_array_header_is_rejected(tmp_path):
    entry = b"\x93NUMPY\x02\x00" + (2**25).to_bytes(4, "little") + b" " * 2**25
    path = save_file(to_zip({"x.npy": entry}), tmp_path / "a.npz")
    assert "header is too long" in get_error_with_bounded_memory(path)


def test_uncompressed_size_over_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(binary, "MAX_BYTES", 2**24)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros(2**22))
    pyarrow.parquet.write_table(pa.table({"x": np.zeros(2**22)}), tmp_path / "a.parquet")
    for name in ("a.npz", "a.parquet"):
        assert "Split it" in get_error_with_bounded_memory(tmp_path / name)


def test_zip_bomb_workbook_is_rejected(tmp_path):
    entries = read_zip(save_file(make_rows(), tmp_path / "a.xlsx"))
    entries[SHEET] += b" " * 2**26
    assert "unpacks to 64 MiB" in get_error_with_bounded_memory(
        save_file(to_zip(entries), tmp_path / "a.xlsx")
    )


def test_oversized_span_is_rejected_regardless_of_declared_dimension(tmp_path):
    workbook = to_workbook(make_rows())
    workbook.active["XFD1048576"] = 1
    entries = read_zip(save_file(workbook, tmp_path / "a.xlsx"))
    entries[SHEET] = entries[SHEET].replace(b"A1:XFD1048576", b"A1:H7")
    path = save_file(to_zip(entries), tmp_path / "a.xlsx")
    assert "spans 1,048,576 rows and 16,384 columns" in get_error_with_bounded_memory(path)
    cells_without_reference = b"<c><v>1</v></c>" * 16_384
    entries[SHEET] = re.sub(rb'<c r="XFD.*?</c>', cells_without_reference, entries[SHEET])
    assert "16,384 columns" in get_error_with_bounded_memory(save_file(to_zip(entries), path))


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (lambda: "a," * 30_000 + "\n" + "1," * 30_000, "over 25,000 columns"),
        (lambda: "a" + "," * 60_000 + "\n1" + "," * 60_000, "over 25,000 columns"),
        (lambda: "a," * 5_000_000, "a line of over 4,000,000"),
        (lambda: "a" * 200_000 + "\n1\n", "Row 1 has a cell too long"),
        (lambda: "a" * 600 + "\n1\n", "500 characters"),
        (lambda: bytes(range(256)) * 9, "not text"),
        (lambda: "", "empty"),
        (lambda: "\n\n", "no rows"),
    ],
)
def test_non_tabular_text_is_rejected_with_cause(tmp_path, content, expected_error):
    assert expected_error in get_read_error(save_file(content(), tmp_path / "a.csv"))


def test_invalid_path_or_format_is_reported(tmp_path):
    assert "No such file" in get_read_error(tmp_path / "absent.xlsx")
    assert "directory" in get_read_error(tmp_path)
    assert ".json files are not read" in get_read_error(
        save_file('[{"a": 1}]', tmp_path / "a.json")
    )
    for name in ("a.xlsx", "a.xls", "a.ods", "a.npz", "a.parquet"):
        assert "damaged, or not a" in get_read_error(save_file("a,b\n1,2\n", tmp_path / name))


def corrupt_bytes(data, rng):
    offset = rng.randrange(len(data))
    patch = bytes(rng.choices(b'0919AZ<>"/\0\xff\n,', k=rng.randrange(3)))
    return data[:offset] + patch + data[offset + rng.choice([len(patch), len(patch), 7]) :]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "ward.ods", "a.npz", "a.parquet"])
def test_corrupt_file_parses_or_raises_datasite_error(tmp_path, name):
    path, rng = tmp_path / name, random.Random(0)
    if name == "a.npz":
        np.savez(path, x=np.zeros((2, 2)), y=np.array(["a", "b"]))
    elif name == "a.parquet":
        EXPECTED_FRAME.to_parquet(path)
    elif name == "ward.ods":
        save_file((ROOT / "tests/fixtures" / name).read_bytes(), path)
    else:
        save_file(make_rows(), path)
    original, entries = path.read_bytes(), read_zip(path) if zipfile.is_zipfile(path) else {}
    rejected_count = 0
    for iteration in range(FUZZ_ITERATIONS):
        if entries and iteration % 2:  # corrupt an entry, and keep the checksums valid
            entry_name = rng.choice([*entries, *[SHEET] * 9 * (SHEET in entries)])
            save_file(to_zip(entries | {entry_name: corrupt_bytes(entries[entry_name], rng)}), path)
        else:
            save_file(corrupt_bytes(original, rng), path)
        try:
            assert len(read_data(path))
        except DatasiteError:
            rejected_count += 1
    assert 0 < rejected_count < FUZZ_ITERATIONS


CELL_TOKENS = [
    "1",
    "0",
    "12",
    "2024",
    "-",
    "+",
    ".",
    ",",
    "/",
    ":",
    " ",
    "e",
    "May",
    "kg",
    "%",
    "NA",
    "$",
]


@given(
    st.lists(
        st.lists(st.sampled_from(CELL_TOKENS), max_size=7).map("".join), min_size=1, max_size=3
    )
)
def test_arbitrary_cells_parse_or_error_cites_column(tmp_path_factory, cells):
    path = save_file(
        [["x", "n"], *([cell, 1] for cell in cells)], tmp_path_factory.mktemp("t") / "a.tsv"
    )
    try:
        assert len(read_data(path)) == len(cells)
    except DatasiteError as error:
        assert "'x'" in str(error) or "last row" in str(error)


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5))
def test_floats_round_trip_exactly(tmp_path_factory, numbers):
    path = save_file(to_delimited([["x"], *zip(numbers)]), tmp_path_factory.mktemp("t") / "a.csv")
    assert to_list(read_data(path)["x"]) == numbers


def test_array_of_invalid_code_points_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([0xFFFFFF], "<u4").view("<U1"))
    assert "not an array of numbers or text" in get_read_error(tmp_path / "a.npz")
