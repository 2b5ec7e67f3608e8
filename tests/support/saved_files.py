"""A reference table, and helpers that write it in each file format and read it back."""

import csv
import io
import zipfile
from datetime import date

import openpyxl
import pandas as pd
import pytest

from datasite.core.errors import DatasiteError
from datasite.data import frames
from datasite.data.sources.files import read_file
from datasite.data.sources.options import ReadOptions

COLUMN_NAMES = ["id", "name", "age", "sex", "weight", "cost", "admitted", "smoker"]
RECORDS = [
    ["00037", "Müller, Anna", 72, "female", 63.8, 17421.56, date(2023, 8, 15), True],
    ["00074", "José Núñez", 61, "female", None, -1576.07, date(2023, 7, 3), True],
    ["00111", "O'Brien", 55, "male", 70.1, 491.5, date(2023, 11, 22), False],
    ["01480", 'Lee "Sam"', 43, "female", 81.25, 10273.01, date(2024, 2, 29), True],
    ["10185", "Kim", 45, "male", 78.7, 4155.83, date(2023, 1, 2), False],
    ["00222", "Okafor", 32, "male", 84.4, 18287.87, date(2023, 9, 1), False],
]
EXPECTED_FRAME = pd.DataFrame(RECORDS, columns=COLUMN_NAMES).astype({"admitted": "datetime64[us]"})


def make_rows(**transforms):
    """Return the header and records, applying `transforms[name]` to each value of that column."""
    records = [
        [
            transforms[name](value) if name in transforms and value is not None else value
            for name, value in zip(COLUMN_NAMES, record, strict=True)
        ]
        for record in RECORDS
    ]
    return [list(COLUMN_NAMES), *records]


def replace_cell(row, name, value):
    """Return the reference rows with one cell replaced. The header is `row` 1."""
    table = make_rows()
    table[row - 1][COLUMN_NAMES.index(name)] = value
    return table


def to_delimited(table, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(table)
    return buffer.getvalue()


def to_workbook(table):
    workbook = openpyxl.Workbook()
    for row in table:
        workbook.active.append(row)
    return workbook


def save_file(content, path):
    if isinstance(content, list):
        delimiter = "\t" if path.suffix == ".tsv" else ","
        content = (
            to_workbook(content)
            if path.suffix == ".xlsx"
            else to_delimited(content, delimiter=delimiter)
        )
    if isinstance(content, openpyxl.Workbook):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def to_zip(entries):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return data.getvalue()


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def to_data(table):
    return frames.columns_to_data(table.columns, [c.field for c in table.columns], table.arrays)


def read_data(path, **options):
    return to_data(read_file(path, ReadOptions(**options)))


def read_notes(path, **options):
    return "\n".join(read_file(path, ReadOptions(**options)).notes)


def get_read_error(path, **options):
    with pytest.raises(DatasiteError) as exc_info:
        read_file(path, ReadOptions(**options))
    return str(exc_info.value)


def to_list(series):
    return [None if pd.isna(value) else value for value in series]
