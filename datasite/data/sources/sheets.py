"""Reader for workbooks. Merged and zero-padded cells are read as a spreadsheet displays them."""

import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.data.columns import normalize_name
from datasite.data.sources import grids, ods, xlsx
from datasite.data.sources.grids import Grid, Header
from datasite.data.sources.options import ReadOptions
from datasite.data.sources.sheet_layout import SheetLayout

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_COMPRESSION_RATIO = 200  # typical sheets compress by about 10
_RATIO_EXEMPT_BYTES = 2**25
_MAX_NOTE_ROWS = 30
_Rows = list[list[Any]]


def read_workbook(path: Path, options: ReadOptions) -> Grid:
    _check_uncompressed_size(path)
    sheets = _read_sheets(path, options.sheet)
    if not sheets:
        raise DatasiteError(grids.NO_ROWS)
    names = [name for name, (rows, _) in sheets.items() if len(sheets) == 1 or _is_table(rows)]
    if len(names) != 1:
        raise DatasiteError(
            f"Several sheets hold data: {format_list(sheets)}. Pick one with --sheet."
        )
    rows, layout = sheets.pop(names[0])
    header = _find_header(rows, options)
    merge_ends = _fill_merged_cells(rows, layout.merges)
    if merge_ends and (row := options.header_row or merge_ends.get(header.start)):
        # In a two-row header, ungrouped names are merged vertically beside the group names.
        header = _find_header(rows, replace(options, header_row=row))
    _check_hidden_rows(rows, [row for row in layout.hidden_rows if header.start <= row < len(rows)])
    if sheets:
        header.notes.insert(0, f"Read sheet {names[0]!r}, and left out {format_list(sheets)}.")
    cells, stored_as_numbers = [], set()
    for index, column in enumerate(zip(*rows[header.start :], strict=True)):
        text, has_fractions = _format_column(column)
        cells.append(text)
        if has_fractions:
            stored_as_numbers.add(index)
    return Grid(header, cells, np.arange(header.start, len(rows)) + 1, False, stored_as_numbers)


def _check_uncompressed_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    size_limit = max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    if size > min(MAX_UNPACKED_BYTES, size_limit):
        raise DatasiteError(
            f"It unpacks to {size / 2**20:,.0f} MiB, too much for such a workbook. Save it as CSV."
        )


def _select_sheets(workbook: CalamineWorkbook, sheet_name: str | None) -> list[str]:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if sheet_name is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    key = normalize_name(sheet_name.strip())
    if matches := [sheet.name for sheet in sheets if normalize_name(sheet.name.strip()) == key]:
        return matches
    raise DatasiteError(
        f"It has no sheet {sheet_name!r}. "
        f"Give --sheet one of {format_list(s.name for s in sheets)}."
    )


def _read_sheets(path: Path, sheet_name: str | None) -> dict[str, tuple[_Rows, SheetLayout]]:
    """Read the selected sheets. Scan each layout first, to reject a span too large to load."""
    suffix, layouts, sheets = path.suffix.lower(), {}, {}
    if suffix == ".ods":
        with zipfile.ZipFile(path) as archive:
            layouts = ods.scan_layouts(archive)
    with CalamineWorkbook.from_path(path) as workbook:
        for name in _select_sheets(workbook, sheet_name):
            layout = layouts.get(name, SheetLayout())
            if suffix in (".xlsx", ".xlsm"):
                with zipfile.ZipFile(path) as archive:
                    layout = xlsx.scan_layout(archive, name)
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=suffix != ".ods")
            if suffix != ".ods":
                layout.merges = sheet.merged_cell_ranges
            if sheet.start is not None:
                rows: _Rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                _apply_zero_padding(rows, layout)
                sheets[name] = rows, layout
    return sheets


def _apply_zero_padding(rows: _Rows, layout: SheetLayout) -> None:
    for (row, column), width in layout.padded_widths.items():
        if row < len(rows) and column < len(rows[row]):
            cell = rows[row][column]
            if isinstance(cell, int | float) and _format_cell(cell).isdigit():
                rows[row][column] = _format_cell(cell).zfill(width)


def _check_hidden_rows(rows: _Rows, hidden_rows: list[int]) -> None:
    """Reject hidden records: a filter may be accidental, or exclude people who did not consent."""
    filled_rows = [row for row in hidden_rows if rows[row].count("") < len(rows[row])]
    if row_numbers := [f"{row + 1:,}" for row in filled_rows]:
        raise DatasiteError(
            f"The sheet hides or filters out {'rows' if row_numbers[1:] else 'row'} "
            f"{format_list(row_numbers, 6)}, so it is unclear what belongs to the data. "
            "Show every row, and delete those that do not."
        )


def _find_header(rows: _Rows, options: ReadOptions) -> Header:
    sample_rows = rows[: grids.SAMPLE_ROWS + (options.header_row or 0)]
    return grids.find_header([[_format_cell(cell) for cell in row] for row in sample_rows], options)


def _fill_merged_cells(rows: _Rows, merges: list[Any]) -> dict[int, int]:
    """Copy each vertically merged cell, such as an ID, into all of its rows.

    Return a mapping from each such range's first row number to its last.
    """
    merge_ends = {}
    for (top, left), (bottom, right) in merges:
        if top < len(rows) and left == right < len(rows[top]):
            merge_ends[top + 1] = bottom + 1
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return merge_ends


def _is_table(rows: _Rows) -> bool:
    """Return whether `rows` are a table rather than notes (a few rows of one cell each)."""
    widths = [len(row) - row.count("") for row in rows]
    return sum(map(bool, widths)) > _MAX_NOTE_ROWS or sum(w > 1 for w in widths) > 1


def _format_column(column: Sequence[Any]) -> tuple[Any, bool]:
    """Return the cells as text, and whether any is stored as a number with a fraction."""
    type_counts = Counter(map(type, column))
    if type_counts.keys() == {str}:
        return pa.array(column, pa.large_string()), False
    if type_counts[float] + (type_counts[str] and column.count("")) < len(column):
        has_fractions = float in type_counts and any(type(c) is float and c % 1 for c in column)
        return pa.array(map(_format_cell, column), pa.large_string()), has_fractions
    values = [None if cell == "" else cell for cell in column] if type_counts[str] else column
    numbers = pa.array(values, "f8")
    is_integer = pc.equal(pc.floor(numbers), numbers)
    is_exact = pc.and_(is_integer, pc.less(pc.abs(numbers), 2.0**53))
    text = numbers.cast(pa.int64(), safe=False).cast(pa.large_string())
    if is_exact.false_count:
        text = pc.if_else(is_exact, text, numbers.cast(pa.large_string()))
    return text.fill_null(""), bool(is_integer.false_count)


def _format_cell(cell: object) -> str:
    if isinstance(cell, CellError):
        return cell.value
    is_integer = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return f"{cell:.0f}" if is_integer else str(cell)
