"""Infers each column's type from a grid. An ambiguous column is an error that cites a row."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datasite.core.errors import DatasiteError
from datasite.core.text import format_count
from datasite.data.columns import Column, Table, normalize_name
from datasite.data.sources import dates, numbers, text, totals
from datasite.data.sources.cells import Cells, CellTypeError
from datasite.data.sources.dates import DateColumn
from datasite.data.sources.grids import NO_ROWS, Grid
from datasite.data.sources.numbers import NumberColumn
from datasite.data.sources.options import Progress, ReadOptions

# Not "None" or "Na": one is a common answer, and the other is sodium.
MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N")
_MAX_ERRORS_SHOWN = 5
_PADDING = " \t\r\n\0\x1a\u00a0\u2002\u2003\u2009\u200b\u202f\u3000\ufeff"


def grid_to_table(grid: Grid, options: ReadOptions, progress: Progress) -> Table:
    notes = list(grid.header.notes)
    all_cells = trim_grid(grid, notes)
    selected = [all_cells[index] for index in options.select_columns([c.name for c in all_cells])]
    text_columns = {normalize_name(name) for name in options.text}
    detected: list[Column | NumberColumn | DateColumn] = []
    errors = []
    for index, cells in enumerate(selected):
        progress(f"Checking column {index + 1:,} of {len(selected):,}")
        is_text = normalize_name(cells.name) in text_columns
        try:
            detected.append(_infer_column(cells, options, is_text, notes))
        except DatasiteError as error:
            errors.append(error)
    if errors:
        raise DatasiteError(_format_errors(errors, selected[0].rows[0], bool(options.columns)))
    numeric = [column for column in detected if isinstance(column, NumberColumn)]
    mark = numbers.resolve_decimal_mark(numeric, options.decimal, grid.has_semicolons, notes)
    date_columns = [column for column in detected if isinstance(column, DateColumn)]
    date_order = dates.resolve_date_order(date_columns, options.dates, notes)
    columns = []
    for index, column in enumerate(detected):
        progress(f"Converting column {index + 1:,} of {len(detected):,}")
        if isinstance(column, NumberColumn):
            column = column.to_column(mark, notes)
        columns.append(column.to_column(date_order) if isinstance(column, DateColumn) else column)
    totals.check_sums(columns, selected[0].rows)
    return Table(columns, notes=notes)


def _infer_column(
    cells: Cells, options: ReadOptions, is_text: bool, notes: list[str]
) -> Column | NumberColumn | DateColumn:
    cells = _exclude_markers(cells, [marker.strip() for marker in options.missing])
    if not is_text and (numeric := numbers.detect_plain_numbers(cells)) and cells.present.any():
        return numeric
    original, cells = cells, _exclude_markers(cells, [] if is_text else list(MISSING_MARKERS))
    if not cells.present.any():
        return Column(cells.name, np.full(len(cells.text), np.nan))
    if is_text:
        return text.parse_verbatim(cells)
    if cells is not original and (numeric := numbers.detect_plain_numbers(cells)):
        return numeric
    # Fast path for alphabetic text, other than inf and the spellings of NA.
    is_alphabetic = cells.all_match("^[A-Za-z][^0-9]*$") and not cells.all_match("(?i)^(inf|n)")
    if not is_alphabetic and (
        detected := dates.detect_dates(cells, options.first_year, notes)
        or numbers.detect_numbers(cells, notes)
    ):
        return detected
    if (excluded := original.present != cells.present).any():
        notes.append(
            f"{cells.name}: {original.describe_first(excluded)}, read as missing. --text keeps it."
        )
    return text.parse_text(cells, notes)


def _exclude_markers(cells: Cells, markers: list[str]) -> Cells:
    if not markers:
        return cells
    is_marker = pc.is_in(cells.text, pa.array(markers, cells.text.type))
    return cells.exclude_cells(is_marker.to_numpy(False))


def _format_errors(errors: list[DatasiteError], first_row: int, has_column_names: bool) -> str:
    lines = [str(error) for error in errors[:_MAX_ERRORS_SHOWN]]
    if len(errors) > len(lines):
        lines.append(f"And {format_count(len(errors) - len(lines), 'more column')}.")
    type_errors = [error for error in errors if isinstance(error, CellTypeError)]
    value_counts = Counter(error.value for error in type_errors)
    repeated_values = [value for value, count in value_counts.most_common(1) if count > 1]
    first_row_values = {e.value for e in type_errors if e.rows.tolist() == [first_row]}
    if len(first_row_values) > 1:
        header_hint = f", or pass --header-row {first_row} if it is the header" * has_column_names
        lines.append(f"If row {first_row} holds units or labels, remove it{header_hint}.")
    elif repeated_values:
        marker = repeated_values[0][:60]
        lines.append(f"If {marker!r} means missing, pass --missing {marker!r}.")
    return "\n".join(lines)


def trim_grid(grid: Grid, notes: list[str]) -> list[Cells]:
    """Trim the cells, and drop the rows and the unnamed columns that are empty."""
    names, columns = grid.header.names, []
    for index in range(len(grid.cells)):
        # Release the untrimmed column, so that the file is not in memory twice.
        text, grid.cells[index] = _trim_cells(grid.cells[index]), None
        name = names[index] if index < len(names) else ""
        if not name and text.null_count < len(text):
            if index >= len(names):
                row = grid.rows[pc.index(text.is_valid(), True).as_py()]
                raise DatasiteError(
                    f"Row {row:,} has a value in column {index + 1}, but only {len(names)} "
                    "columns have names. Name that column, or remove the value. If the names are "
                    "in another row, give it with --header-row."
                )
            name = f"column_{index + 1}"
            notes.append(f"Column {index + 1} has no name, so it is called {name}.")
        if name:
            columns.append(Cells(name, text, grid.rows, index in grid.stored_as_numbers))
    filled_counts = np.zeros(len(grid.rows), np.int32)
    for cells in columns:
        filled_counts += cells.present
    if not filled_counts.any():
        raise DatasiteError(NO_ROWS)
    if not filled_counts.all():
        nonempty_rows = np.flatnonzero(filled_counts)
        filled_counts, rows = filled_counts[nonempty_rows], grid.rows[nonempty_rows]
        for index, cells in enumerate(columns):
            columns[index] = replace(cells, text=cells.text.take(nonempty_rows), rows=rows)
    totals.check_labels(columns, filled_counts)
    _check_repeated_header(columns)
    return columns


def _trim_cells(cells: Any) -> Any:
    text = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    text = pc.utf8_trim(text, _PADDING)
    if pc.starts_with(text, '="').true_count:  # exports write ="007" to preserve leading zeros
        text = pc.replace_substring_regex(text, '^="([^"]*)"$', r"\1")
    empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(empty, None, text) if empty.true_count else text


def _check_repeated_header(columns: list[Cells]) -> None:
    matches_header = np.ones(len(columns[0].rows), bool)
    for cells in columns:
        matches_header &= pc.equal(cells.text, cells.name).fill_null(False).to_numpy(False)
        if not matches_header.any():
            return
    raise DatasiteError(
        f"Row {columns[0].rows[matches_header.argmax()]:,} repeats the header. Remove it. "
        "If there is no header, name the columns with --columns a,b,c."
    )
