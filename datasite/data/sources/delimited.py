"""Reader for delimited text files, such as CSV and TSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datasite.core.errors import DatasiteError
from datasite.core.text import escape_text, format_count
from datasite.data.columns import MAX_COLUMNS
from datasite.data.sources import grids
from datasite.data.sources.grids import Grid, Header, count_filled_cells
from datasite.data.sources.options import ReadOptions

SEPARATORS = "\t;|,"  # ties go to the first, which is least likely to occur in a value
MAX_LINE_CHARACTERS = 4_000_000
_LINE_TOO_LONG = (
    f"It has a line of over {MAX_LINE_CHARACTERS:,} characters. Check that it is a table."
)


def read_delimited(path: Path, options: ReadOptions) -> Grid:
    try:
        return _read_grid(path, options)
    except UnicodeError:
        raise DatasiteError(
            f"It is not text in {escape_text(options.encoding.removesuffix('-sig'))}. "
            "Pass --encoding: cp1252 for most Windows programs, or utf-16 for Excel's Unicode text."
        ) from None


def _read_grid(path: Path, options: ReadOptions) -> Grid:
    lines = _read_first_lines(path, options.encoding, grids.SAMPLE_ROWS + (options.header_row or 0))
    separator = _detect_separator(lines)
    reader = _create_reader(lines, separator)
    records, line_offsets = [], [0]
    for record in _read_until_error(reader):
        records.append(record)
        line_offsets.append(reader.line_num)
    if not any(records) and len(line_offsets) <= len(lines):
        raise DatasiteError(
            f"Row {len(line_offsets)} has a cell too long for a table. Check its quotes."
        )
    header = grids.find_header(records, options)
    widths = Counter(map(len, filter(count_filled_cells, records[header.start :])))
    width = widths.most_common(1)[0][0] if widths else len(header.names)
    if len(header.names) > width:
        index = next(i for i in range(header.start, len(records)) if len(records[i]) == width)
        line = lines[line_offsets[index]]
        raise _make_width_error(index + 1, width, len(header.names), line, separator)
    if width > 2 * MAX_COLUMNS:
        raise DatasiteError(grids.TOO_WIDE)
    if not widths and len(lines) < grids.SAMPLE_ROWS:
        raise DatasiteError(grids.NO_ROWS)
    source, encoding = pa.OSFile(str(path)), options.encoding.replace("utf-8-sig", "utf8")
    if separator == " " or any(f'{separator} "' in line for line in lines if separator != "\t"):
        source, encoding = _strip_padding(path, options.encoding, separator), "utf8"
    skipped_lines = line_offsets[header.start]
    try:
        with source:
            cells, rows = _read_columns(source, encoding, separator, width, header, skipped_lines)
    except (pa.ArrowInvalid, DatasiteError) as error:
        if isinstance(error, DatasiteError) or "straddl" in str(error):
            _check_quotes(path, options.encoding, separator, header.start)
        if "straddl" in str(error):
            raise DatasiteError(_LINE_TOO_LONG) from None
        if isinstance(error, pa.ArrowInvalid) and "UTF8" in str(error):
            raise UnicodeError from None
        raise
    if any(map(_has_line_break, cells)):
        _check_quotes(path, options.encoding, separator, header.start)
    return Grid(header, cells, rows, has_semicolons=separator == ";")


def _read_first_lines(path: Path, encoding: str, max_lines: int) -> list[str]:
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(2 * MAX_LINE_CHARACTERS)
    except LookupError:
        raise DatasiteError(
            f"{encoding!r} is not an encoding. Try --encoding cp1252, latin-1 or utf-16."
        ) from None
    lines = text.split("\n", max_lines)
    if "\0" in lines[0]:
        raise UnicodeError
    if len(lines) > max_lines or (len(text) == 2 * MAX_LINE_CHARACTERS and len(lines) > 2):
        lines.pop()  # the rest of the file, or a truncated line
    if max(map(len, lines)) > MAX_LINE_CHARACTERS:
        raise DatasiteError(_LINE_TOO_LONG)
    return [line + "\n" for line in lines]


def _create_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.strip(" \r\n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)


def _read_until_error(reader: Iterable[list[str]]) -> Iterator[list[str]]:
    with suppress(csv.Error):  # a cell too long for the sample; the full read handles it
        yield from reader


def _detect_separator(lines: list[str]) -> str:
    best = max(SEPARATORS, key=lambda candidate: _score_separator(lines, candidate))
    if _score_separator(lines, best):
        return best
    # Spaces also occur within text values, so they are a separator only between numbers.
    words = [line.split() for line in lines if line.strip()]
    numeric_line_count = sum(
        sum(map(bool, map(grids.LOOKS_LIKE_DATA.fullmatch, w))) > 1 for w in words
    )
    has_multiple_fields = words and all(len(line) > 1 for line in words)
    return " " if has_multiple_fields and 2 * numeric_line_count >= len(words) else ","


def _score_separator(lines: list[str], separator: str) -> float:
    """Return the fraction of rows that `separator` splits, from the first row of modal width."""
    records = _read_until_error(_create_reader(lines, separator))
    widths = [len(record) for record in records if count_filled_cells(record)]
    modal_width = Counter(width for width in widths if width > 1).most_common(1)
    if not modal_width or modal_width[0][1] <= widths.count(1) / 4:
        return 0
    first_index = next(index for index, width in enumerate(widths) if width >= modal_width[0][0])
    return sum(width > 1 for width in widths[first_index:]) / len(widths)


def _strip_padding(path: Path, encoding: str, separator: str) -> Any:
    """Remove the spaces after each separator, because Arrow ignores a quote that follows one."""
    text = io.StringIO(newline="")
    with path.open(encoding=encoding) as file:
        _check_quotes(path, encoding, separator, 0)
        csv.writer(text, delimiter=separator).writerows(_create_reader(file, separator))
    return pa.BufferReader(text.getvalue().encode())


def _read_columns(
    source: Any, encoding: str, separator: str, width: int, header: Header, skipped_lines: int
) -> tuple[list[Any], Any]:
    """Return the columns below the header, and their row numbers in the file."""
    blank_rows, width_errors = [], []

    def skip_if_blank(row: Any) -> str:
        number = row.number - skipped_lines + header.start
        if row.text.strip(f'{separator} \t"\x1a\0'):
            error = _make_width_error(number, row.actual_columns, width, row.text, separator)
            width_errors.append(error)
            return "error"
        blank_rows.append(number)
        return "skip"

    column_names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(
                column_names=column_names,
                skip_rows=skipped_lines,
                encoding=encoding,
                block_size=4 * MAX_LINE_CHARACTERS,
                use_threads=False,  # with threads, an invalid row has no row number
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        if width_errors:
            raise width_errors[0] from None
        raise
    rows = header.start + 1 + np.arange(len(table) + len(blank_rows))
    return table.columns, rows[~np.isin(rows, blank_rows)]


def _make_width_error(
    row: int, cell_count: int, width: int, text: str, separator: str
) -> DatasiteError:
    return DatasiteError(
        f"Row {row:,} has {format_count(cell_count, 'cell')}, but the table has {width}: "
        f"{text.rstrip()[:60]!r}. Correct or remove that row; a value that holds {separator!r} "
        "needs quotes around it."
    )


def _has_line_break(column: Any) -> bool:
    return any(
        np.frombuffer(chunk.buffers()[2], np.uint8).min(initial=255) <= ord("\r")
        and pc.match_substring_regex(chunk, "[\r\n]").true_count
        for chunk in column.chunks
    )


def _check_quotes(path: Path, encoding: str, separator: str, skipped_rows: int) -> None:
    """Reject an unclosed quote, which would merge the following rows into one cell."""
    with path.open(encoding=encoding) as file:
        reader = _create_reader(file, separator, strict=True)
        row = 0
        while True:
            row, line = row + 1, reader.line_num
            try:
                if next(reader, None) is None:
                    return
            except csv.Error as error:
                is_unclosed = reader.line_num > line + 1 or "end of data" in str(error)
                if row > skipped_rows and is_unclosed:
                    raise DatasiteError(
                        f'Row {row:,} opens a quote (") that does not close where its cell ends. '
                        "Remove the quote, or close it."
                    ) from None
