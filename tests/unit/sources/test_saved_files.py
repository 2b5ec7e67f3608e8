"""Text files and workbooks parse to the expected frame, or raise an error that cites the cause."""

import csv
import re
import unicodedata
from datetime import date, datetime

import pandas as pd
import pytest
from openpyxl.styles import PatternFill
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from pandas.testing import assert_frame_equal

from support.manual import ROOT
from support.saved_files import (
    COLUMN_NAMES,
    EXPECTED_FRAME,
    get_read_error,
    make_rows,
    read_data,
    read_notes,
    read_zip,
    replace_cell,
    save_file,
    to_delimited,
    to_list,
    to_workbook,
    to_zip,
)

for_each_format = pytest.mark.parametrize("file", ["a.csv", "a.tsv", "a.xlsx"])
CSV_TEXT = to_delimited(make_rows())


def format_decimal_comma(number):
    return str(number).replace(".", ",")


def make_thousands_formatter(separator):
    return lambda n: f"{n:,}".translate({ord(","): separator, ord("."): ","})


def make_rows_with_date_format(pattern):
    return make_rows(admitted=lambda day: day.strftime(pattern))


def insert_middle_row(row):
    return [*make_rows()[:4], row, *make_rows()[4:]]


VALID_TABLES = {
    "clean": make_rows(),
    "title": [["Cardiology export, March"], [], *make_rows()],
    "padded title": [["Export", *[None] * 7], [None] * 8, *make_rows()],
    "export details": [["Exported:", "2024-03-01"], ["# Source: HIS"], *make_rows()],
    "wide details": [["Hospital", "Bern", "Ward", "B", "By", "Kim"], [], *make_rows()],
    "group names": [["Person", None, None, None, "Stay"], *make_rows()],
    "empty rows": [[], *make_rows()[:3], [], [None] * 8, ["  "], *make_rows()[3:], [], [None] * 8],
    "empty columns": [[None, *row, None] for row in make_rows()],
    "spaces": [
        [f" {name}\u00a0" for name in COLUMN_NAMES],
        *make_rows(sex=" {} ".format, age="{} ".format)[1:],
    ],
    "NA": replace_cell(3, "weight", "NA"),
    "n.a.": replace_cell(3, "weight", "n.a."),
    "#N/A": replace_cell(3, "weight", "#N/A"),
    "letter case": replace_cell(2, "sex", "FEMALE"),
    "full stop": replace_cell(2, "sex", "female."),
    "full width": replace_cell(2, "sex", "\uff46emale"),
    "flags": make_rows(smoker=lambda flag: str(flag).upper()),
    "separate accents": make_rows(name=lambda name: unicodedata.normalize("NFD", name)),
    "no-break spaces": make_rows(name=lambda name: name.replace(" ", "\u00a0")),
    "numbers as text": make_rows(age=str, weight=str, cost=str),
    "exponents": make_rows(cost="{:.8E}".format),
    "signs": make_rows(cost=lambda n: f"{n:+}".replace("-", "\u2212")),
    "thousands": make_rows(cost="{:,}".format),
    "swiss thousands": make_rows(cost=lambda n: f"{n:,}".replace(",", "'")),
    "decimal commas": make_rows(weight=format_decimal_comma, cost=format_decimal_comma),
    "thousands points": make_rows(weight=format_decimal_comma, cost=make_thousands_formatter(".")),
    "thousands spaces": make_rows(
        weight=format_decimal_comma, cost=make_thousands_formatter("\u202f")
    ),
    "units": make_rows(weight="{} kg".format, cost="${}".format),
    **{
        pattern: make_rows_with_date_format(pattern)
        for pattern in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%A, %B %d, %Y")
    },
    "SAS dates": make_rows_with_date_format("%d%b%Y:00:00:00"),
    "midnight": make_rows_with_date_format("%m/%d/%Y 12:00 AM"),
}
VALID_TEXTS = {
    "Windows": to_delimited(make_rows(), lineterminator="\r\n"),
    "old Mac": to_delimited(make_rows(), lineterminator="\r"),
    "mixed line ends": CSV_TEXT.replace("\n", "\r\n", 3),
    "no last line end": CSV_TEXT.rstrip(),
    "end-of-file mark": CSV_TEXT + "\x1a",
    "byte-order mark": "\ufeff" + CSV_TEXT,
    "semicolons": to_delimited(make_rows(), delimiter=";"),
    "pipes": to_delimited(make_rows(), delimiter="|"),
    "German": "Export, Mai\nA, B\n"
    + to_delimited(
        make_rows(weight=format_decimal_comma, cost=format_decimal_comma), delimiter=";"
    ),
    "sep line": "sep=;\n" + to_delimited(make_rows(), delimiter=";"),
    "all quoted": "\ufeff" + to_delimited(make_rows(), quoting=csv.QUOTE_ALL),
    "space before quotes": to_delimited(make_rows(), quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "ids as formulas": re.sub(r"(?m)^(\d+)", r'="\1"', CSV_TEXT),
    "padded with NUL": to_delimited(make_rows(sex="{}\0\0".format)),
    "title of two lines": '"Export\nof March"\n' + CSV_TEXT,
    "title with quotes": '"Heart" study\n' + CSV_TEXT,
}


@for_each_format
@pytest.mark.parametrize("case", VALID_TABLES)
def test_table_variant_parses_to_expected_frame(tmp_path, file, case):
    assert_frame_equal(
        read_data(save_file(VALID_TABLES[case], tmp_path / file)), EXPECTED_FRAME, check_exact=True
    )


@pytest.mark.parametrize("case", VALID_TEXTS)
def test_text_dialect_parses_to_expected_frame(tmp_path, case):
    assert_frame_equal(
        read_data(save_file(VALID_TEXTS[case], tmp_path / "é (2).CSV")),
        EXPECTED_FRAME,
        check_exact=True,
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(tmp_path, encoding):
    path = save_file(("Titel\r\n" + CSV_TEXT).encode(encoding), tmp_path / "a.csv")
    assert "--encoding" in get_read_error(path)
    assert_frame_equal(read_data(path, encoding=encoding), EXPECTED_FRAME)
    assert "not an encoding" in get_read_error(path, encoding="ansi-ish")


def test_byte_order_mark_is_stripped_with_explicit_utf8(tmp_path):
    assert_frame_equal(
        read_data(save_file("\ufeff" + CSV_TEXT, tmp_path / "a.csv"), encoding="utf-8"),
        EXPECTED_FRAME,
    )


INVALID_TABLES = {
    "word": (
        replace_cell(4, "weight", "about 70"),
        "'weight' looks like numbers, but row 4 has 'ab",
    ),
    "None": (replace_cell(4, "age", "None"), "row 4 has 'None'"),
    "limit": (replace_cell(7, "cost", "<0.5"), "row 7 has '<0.5'"),
    "one unit": (replace_cell(2, "weight", "140 lb"), "row 2 has '140 lb'"),
    "error": (replace_cell(5, "cost", "#DIV/0!"), "row 5 has '#DIV/0!'"),
    "after empty rows": (
        [["Title"], [], COLUMN_NAMES, ["  "], [], *replace_cell(3, "age", "?")[1:]],
        r"row 7 has '\?'",
    ),
    "no date": (replace_cell(3, "admitted", "unknown"), "dates, but row 3 has 'unknown'"),
    "no such day": (replace_cell(3, "admitted", "2023-02-29"), "row 3 has '2023-02-29'"),
    "no such hour": (replace_cell(3, "admitted", "2023-02-01 25:00"), "row 3 has"),
    "short years": (make_rows_with_date_format("%d-%b-%y"), "century is ambiguous.*row 2"),
    "ambiguous order": (make_rows_with_date_format("01/%m/%Y"), "--dates dmy or mdy"),
    "both orders": (
        make_rows(admitted=lambda d: d.strftime("%d/%m/%Y" if d.month > 7 else "%m/%d/%Y")),
        "both orders",
    ),
    "half converted": (
        make_rows(
            admitted=lambda d: f"{d:%d/%m/%Y}" if d.day > 12 else date(d.year, d.day, d.month)
        ),
        "swapped day and month",
    ),
    "both marks": (replace_cell(4, "weight", "70,1"), "row 4 has '70,1'"),
    "total": ([*make_rows(), ["Total", None, 308, *[None] * 5]], "Row 8 looks like a total"),
    "German total": ([*make_rows(), ["Gesamt", None, 308, *[None] * 5]], "Row 8 .*'age' is a sum"),
    "total of two columns": ([["a", "b"], *[[1, 2]] * 5, [5, 10]], "Row 7 .*'a' is a sum"),
    "total on top": (
        [COLUMN_NAMES, ["Alle", None, 308, *[None] * 5], *make_rows()[1:]],
        "Row 2 .*a sum",
    ),
    "mean between": (
        insert_middle_row(["Ward A mean", None, 62.7, *[None] * 5]),
        "Row 5 .*by its label",
    ),
    "subtotals": (
        [
            *insert_middle_row(["Subtotal", None, 188, *[None] * 5]),
            ["Subtotal", None, 120, *[None] * 5],
        ],
        "Row 5 looks like a total.*So does row 9",
    ),
    "German subtotals": (
        [
            *insert_middle_row([None, "Summe A", 188, *[None] * 5]),
            *[[None, "Summe", n, *[None] * 5] for n in (120, 308)],
        ],
        "Row 5 .*'age' is a sum.*So do rows 9 and 10",
    ),
    "subtotals with no empty cell": (
        [["ward", "n"], *[["A", 2]] * 3, ["A Total", 6], *[["B", 3]] * 3, ["B Total", 9]],
        "Row 5 .*'n' is a sum",
    ),
    "footnote": ([*make_rows(), [], ["Confidential"]], "[Rr]ow,? 9"),
    "units row": (
        [COLUMN_NAMES, [None, None, "y", None, "kg", *[None] * 3], *make_rows()[1:]],
        "row 2 holds u",
    ),
    "two exports": ([*make_rows(), *make_rows()], "Row 8 repeats the header"),
    "no header": (make_rows()[1:], "--columns"),
    "no header, only words": ([["male", "yes"], ["female", "no"], ["male", "no"]], "--columns"),
    "id like an exponent": ([["id"], ["1234"], ["12E3"], ["5678"]], "row 3 has '12E3'"),
    "header only": (make_rows()[:1], "no rows of data"),
    "same name": ([["Age", *COLUMN_NAMES[1:]], *make_rows()[1:]], "Two columns are named"),
    "extra cell": ([*make_rows()[:3], [*make_rows()[3], "x"], *make_rows()[4:]], "Row 4 has"),
}


@for_each_format
@pytest.mark.parametrize("case", INVALID_TABLES)
def test_invalid_or_ambiguous_table_error_cites_cause(tmp_path, file, case):
    table, expected_error = INVALID_TABLES[case]
    assert re.search(expected_error, get_read_error(save_file(table, tmp_path / file)))


@pytest.mark.parametrize("next_row", ["3,fine", '3,"quoted"'])
def test_unclosed_quote_is_rejected(tmp_path, next_row):
    path = save_file(f'n,remark\n1,fine\n2,"tall\n{next_row}\n4,fine\n', tmp_path / "a.csv")
    assert "Row 3 opens a quote" in get_read_error(path)


def test_line_breaks_and_inch_marks_are_preserved(tmp_path):
    path = save_file('n,remark\n1,"a, b\nc, d"\n2,5\'11"\n', tmp_path / "a.csv")
    assert to_list(read_data(path)["remark"]) == ["a, b\nc, d", "5'11\""]


def test_short_row_is_rejected_when_values_contain_another_separator(tmp_path):
    path = save_file("name\tward\tnote\nLee, A\tB\nKim, C\tD\nOh, E\tF\tx\n", tmp_path / "a.tsv")
    assert "Row 2 has 2 cells" in get_read_error(path)


def test_spaces_separate_numbers_but_not_names(tmp_path):
    frame = read_data(save_file("age  chol\n 63   233\n  7   286\n", tmp_path / "a.dat"))
    assert frame.to_dict("list") == {"age": [63, 7], "chol": [233, 286]}
    frame = read_data(save_file("full name\nAnn Lee\nBo Kim\n", tmp_path / "a.csv"))
    assert frame.to_dict("list") == {"full name": ["Ann Lee", "Bo Kim"]}


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12", "0031"],
        ["007", "12", "A31"],
        ["12345678901234567890123", "1", "2"],
        ["+", "-", "+"],
        ["AA", "Aa", "aa"],
        ["None", "Mild", "Na"],
        ["5 mg", "10 ml", "2 mg"],
        ["1st", "2nd", "3rd"],
        ["40-49", "50-59", "60-69"],
        ["Sodium", "Urea", "Total cholesterol"],
        ["Average", "Good", "Average"],
    ],
    ids=" ".join,
)
@for_each_format
def test_ids_and_levels_are_preserved_verbatim(tmp_path, file, cells):
    path = save_file([["x", "n"], *([cell, 1] for cell in cells)], tmp_path / file)
    assert to_list(read_data(path)["x"]) == cells


@pytest.mark.parametrize("first_column", ["id", "surgery"])
def test_records_resembling_totals_are_preserved(tmp_path, first_column):
    surgeries = ["Total", "Subtotal", "Partial"] * 4
    table = pd.DataFrame({"id": range(12), "surgery": surgeries, "weight": [None, *range(60, 71)]})
    table["bled"] = [1, 1, 1] * 3 + [0, 0, 1]
    table["doses"] = [0, 1, 1, 1, 1, 1, 5, 0, 0, 0, 0, 0]
    table["height"] = [170] * 6 + [None] + [180] * 5
    table = table.set_index(first_column).reset_index()
    table.to_csv(tmp_path / "a.csv", index=False)
    assert_frame_equal(read_data(tmp_path / "a.csv"), table)


def test_large_integers_are_exact(tmp_path):
    large_integer = 2**53 + 1
    frame = read_data(
        save_file(
            [["full", "nullable"], [large_integer, large_integer], [1, None]], tmp_path / "a.csv"
        )
    )
    assert to_list(frame["full"]) == [large_integer, 1]
    assert to_list(frame["nullable"]) == [str(large_integer), None]


def test_sparse_values_among_placeholders_are_not_inferred_as_text(tmp_path):
    table = [["lab", "died"], *[["na", "alive"]] * 9, [1.5, "2020-01-01"], [1.5, "2021-01-01"]]
    path = save_file(table, tmp_path / "a.csv")
    assert "'died' looks like dates, but row 2 has 'alive'" in get_read_error(path)
    assert to_list(read_data(path, missing=["alive"])["lab"]) == [None] * 9 + [1.5, 1.5]


@pytest.mark.parametrize(
    ("case", "note"),
    [
        ("clean", "id: kept as text"),
        ("title", "Skipped row 1, above the table: 'Cardiology export, March'"),
        ("letter case", "'FEMALE' as 'female'"),
        ("decimal commas", "Commas are read as decimal marks"),
        ("units", "weight: read as numbers, without the 'kg'"),
        ("%m/%d/%Y", "month first"),
    ],
)
def test_each_conversion_adds_a_note(tmp_path, case, note):
    assert note in read_notes(save_file(VALID_TABLES[case], tmp_path / "a.csv"))


def test_possible_serial_dates_add_a_note(tmp_path):
    table = make_rows(admitted=lambda day: (day - date(1899, 12, 30)).days)
    assert "admitted: read as numbers. If they stand for" in read_notes(
        save_file(table, tmp_path / "a.csv")
    )


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)]
)
def test_ambiguous_decimal_mark_requires_option(tmp_path, cell, point, comma):
    path = save_file(f"a;b\n{cell};1\n", tmp_path / "a.csv")
    assert "--decimal point or --decimal comma" in get_read_error(path)
    assert read_data(path, decimal="point")["a"][0] == point
    assert read_data(path, decimal="comma")["a"][0] == comma


def test_dates_option_resolves_ambiguous_order(tmp_path):
    path = save_file("day\n01/02/2024\n", tmp_path / "a.csv")
    assert read_data(path, dates="dmy")["day"][0] == datetime(2024, 2, 1)
    assert read_data(path, dates="mdy")["day"][0] == datetime(2024, 1, 2)


def test_times_match_pandas(tmp_path):
    times = [
        "2024-01-31T23:59:58.25+02:00",
        "2024-01-31 00:30:00-0530",
        "2024-01-31T10:00:00.123456789Z",
        "1/31/2024 12:05 PM",
        "1/31/2024 12:05 am",
        "31 Jan 2024, 9:05:01 pm",
        "9999-12-31",
    ]
    frame = read_data(
        save_file(
            [["at", "n"], *([timestamp, 1] for timestamp in times), [None, 1]], tmp_path / "a.csv"
        )
    )
    expected = [
        pd.to_datetime(timestamp, utc=True).tz_localize(None).as_unit("us") for timestamp in times
    ]
    assert to_list(frame["at"]) == [*expected, None]


@for_each_format
def test_columns_option_names_or_selects_columns(tmp_path, file):
    path = tmp_path / file
    assert_frame_equal(
        read_data(save_file([["Title"], *make_rows()[1:]], path), columns=COLUMN_NAMES),
        EXPECTED_FRAME,
    )
    assert "gives 2 names for 8 columns" in get_read_error(path, columns=["a", "b"])
    save_file(replace_cell(2, "cost", "a lot"), path)
    assert_frame_equal(read_data(path, columns=["SEX", "id"]), EXPECTED_FRAME[["sex", "id"]])
    assert "--columns names agee" in get_read_error(path, columns=["id", "agee"])


@for_each_format
def test_missing_text_and_header_row_options_resolve_ambiguity(tmp_path, file):
    path = save_file(
        [["stage", 2020], [1, -9], ["3a", "-9.0"], ["NA", "?"], [2, 4]], tmp_path / file
    )
    assert "--header-row 1" in get_read_error(path)
    frame = read_data(path, header_row=1, text=["Stage"], missing=["-9", "?"])
    assert to_list(frame["stage"]) == ["1", "3a", "NA", "2"]
    assert to_list(frame["2020"]) == [None, None, None, 4]
    assert "no row 900" in get_read_error(path, header_row=900)


def test_notes_sheet_is_skipped_and_second_table_requires_sheet_option(tmp_path):
    workbook, path = to_workbook(make_rows()), tmp_path / "a.xlsx"
    workbook.create_sheet("Read me", 0).append(["Exported in March"])
    workbook.create_sheet("Empty")
    assert_frame_equal(read_data(save_file(workbook, path)), EXPECTED_FRAME)
    assert "left out Read me" in read_notes(path)
    second_sheet = workbook.create_sheet("Labs & more")
    for row in (["a", "b"], [1, 2]):
        second_sheet.append(row)
    assert "Pick one with --sheet" in get_read_error(save_file(workbook, path))
    assert read_data(path, sheet="labs & MORE").to_dict("list") == {"a": [1], "b": [2]}
    assert "no sheet 'Lab'" in get_read_error(path, sheet="Lab")


def test_workbook_values_are_read_as_displayed(tmp_path):
    workbook = to_workbook(make_rows(id=int))
    workbook.epoch = CALENDAR_MAC_1904
    for cell in workbook.active["A"][1:]:
        cell.number_format = "00000"
    workbook.active.merge_cells("D2:D3")
    workbook.active["XFD1048576"].fill = PatternFill("solid", "FFFF00")
    assert_frame_equal(read_data(save_file(workbook, tmp_path / "a.xlsx")), EXPECTED_FRAME)


def test_hidden_rows_are_rejected_only_if_they_contain_records(tmp_path):
    workbook = to_workbook([["Title"], *insert_middle_row([])])
    for row in (1, 6):
        workbook.active.row_dimensions[row].hidden = True
    assert_frame_equal(read_data(save_file(workbook, tmp_path / "a.xlsx")), EXPECTED_FRAME)
    for row in (4, 7):
        workbook.active.row_dimensions[row].hidden = True
    assert "hides or filters out rows 4 and 7," in get_read_error(
        save_file(workbook, tmp_path / "a.xlsx")
    )


@pytest.mark.parametrize("file", ["ward.xls", "ward.ods"])
def test_xls_and_ods_parse_to_expected_frame(file):
    """Each fixture has the reference table below a title, with two equal `sex` cells merged."""
    assert_frame_equal(read_data(ROOT / "tests/fixtures" / file), EXPECTED_FRAME, check_exact=True)


@pytest.mark.parametrize(
    ("attribute", "expected_error"),
    [
        (b'table:visibility="filter"', "filters out row 8,"),
        (b'table:number-rows-repeated="9000000"', "spans 9,000,007 rows and 8 columns"),
    ],
)
def test_hidden_or_excessively_repeated_ods_row_is_rejected(tmp_path, attribute, expected_error):
    entries = read_zip(ROOT / "tests/fixtures" / "ward.ods")
    start, _, end = entries["content.xml"].rpartition(b"<table:table-row>")
    entries["content.xml"] = b"%s<table:table-row %s>%s" % (start, attribute, end)
    assert expected_error in get_read_error(save_file(to_zip(entries), tmp_path / "a.ods"))


def test_numeric_cells_ignore_decimal_comma_of_text_cells(tmp_path):
    path = save_file([["density", "dose"], [1.025, "1,5"], ["NA", "2,5"]], tmp_path / "a.xlsx")
    assert to_list(read_data(path).iloc[0]) == [1.025, 1.5]


def test_formula_without_saved_result_is_rejected(tmp_path):
    path = save_file(replace_cell(4, "cost", "=C4*2"), tmp_path / "a.xlsx")
    assert "Cell F4 of sheet 'Sheet' is a formula" in get_read_error(path)


def test_two_row_header_with_merged_cells_is_read(tmp_path):
    workbook = to_workbook(
        [[*COLUMN_NAMES[:6], "Stay"], [*[None] * 6, *COLUMN_NAMES[6:]], *make_rows()[1:]]
    )
    for cells in [*(f"{letter}1:{letter}2" for letter in "ABCDEF"), "G1:H1"]:
        workbook.active.merge_cells(cells)
    assert_frame_equal(read_data(save_file(workbook, tmp_path / "a.xlsx")), EXPECTED_FRAME)


@pytest.mark.parametrize("pattern", ["%d-%b-%y", "%m/%d/%y", "%d.%m.%y 00:00"])
def test_first_year_resolves_two_digit_years(tmp_path, pattern):
    path = save_file(make_rows_with_date_format(pattern), tmp_path / "a.csv")
    assert "--first-year" in get_read_error(path)
    assert_frame_equal(read_data(path, first_year=1930), EXPECTED_FRAME)
    assert list(read_data(path, first_year=1924)["admitted"].dt.year[2:4]) == [2023, 1924]


def test_metadata_above_two_column_table_is_skipped(tmp_path):
    path = save_file("Study:,Heart\nWard:,B\nid,age\n1,63\n", tmp_path / "a.csv")
    assert read_data(path).to_dict("list") == {"id": [1], "age": [63]}
