"""A table's cells as text, and header detection in the first rows of a file."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from datasite.core.errors import DatasiteError
from datasite.core.text import format_count, format_list
from datasite.data.columns import MAX_COLUMNS, normalize_name
from datasite.data.sources.options import ReadOptions

SAMPLE_ROWS = 200
NO_ROWS = "It has no rows of data."
TOO_WIDE = f"It has over {MAX_COLUMNS:,} columns. Save them as one NPZ array."
LOOKS_LIKE_DATA = re.compile(r"[-+]?[.,]?\d[\d.,/: -]*([eE][-+]\d+)?")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_MAX_TITLE_NOTES = 5


@dataclass(frozen=True)
class Header:
    names: list[str]
    start: int  # the index of the first data record
    notes: list[str]


@dataclass(frozen=True)
class Grid:
    header: Header
    cells: list[Any]  # one Arrow string array per column
    rows: Any  # each record's one-based row number in the file
    has_semicolons: bool = False
    # Indices of columns of native spreadsheet numbers, whose decimal mark is always a point.
    stored_as_numbers: set[int] = field(default_factory=set)


def count_filled_cells(record: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def find_header(records: list[list[str]], options: ReadOptions) -> Header:
    """Return the column names and first data row, skipping title rows above the header."""
    max_width = max(map(count_filled_cells, records), default=0)
    if not max_width:
        raise DatasiteError(NO_ROWS)
    if max_width > MAX_COLUMNS:
        raise DatasiteError(TOO_WIDE)
    index = next((i for i in range(len(records)) if not _is_title(records, i, max_width)), 0)
    if options.header_row:
        if options.header_row > len(records):
            raise DatasiteError(f"It has no row {options.header_row:,}. Check --header-row.")
        index = options.header_row - 1
    names = [_clean_name(cell) for cell in records[index]]
    while names and not names[-1]:
        names.pop()
    start = index + 1
    requested_names = {*map(normalize_name, options.columns)}
    if requested_names and requested_names.isdisjoint(map(normalize_name, names)):
        if not max_width <= len(options.columns) <= max(map(len, records)):
            raise DatasiteError(
                f"--columns gives {format_count(len(options.columns), 'name')} for "
                f"{format_count(max_width, 'column')}, and none is in row {start}: "
                f"{format_list(names, 6)}. Pick among those, or name every column."
            )
        names = list(options.columns)
        if not options.header_row:  # there is no header, so only a short line can be a title
            start = index = next(
                i for i, record in enumerate(records) if i == index or _is_record(record, max_width)
            )
    elif not options.header_row and _looks_like_data(names, records[start:]):
        raise DatasiteError(
            f"Row {start} looks like data, not column names: {format_list(names, 6)}. "
            "If there is no header, name the columns with --columns a,b,c. If there is, give its "
            f"row with --header-row {start}."
        )
    notes = [
        f"Skipped row {i + 1}, above the table: {' '.join(' '.join(record).split())[:80]!r}"
        for i, record in enumerate(records[:index])
        if count_filled_cells(record)
    ]
    if len(notes) > _MAX_TITLE_NOTES:
        remainder = format_count(len(notes) - _MAX_TITLE_NOTES, "more row")
        notes[_MAX_TITLE_NOTES:] = [f"Skipped {remainder}, up to row {index}."]
    return Header(names, start, notes)


def _clean_name(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", cell).split()))


def _is_record(record: Sequence[str], max_width: int) -> bool:
    filled_count = count_filled_cells(record)
    is_text = filled_count == 1 and not LOOKS_LIKE_DATA.fullmatch("".join(record).strip())
    is_title = is_text or not filled_count or record[0].startswith("# ")
    return len(record) >= max_width and not is_title


def _looks_like_data(names: list[str], records: list[list[str]]) -> bool:
    """Return whether `names` include a number, or mostly recur as values in their columns."""
    data_records = [record for record in records if [*map(_clean_name, record[:9])] != names[:9]]
    recurring_count = sum(
        any(record[index : index + 1] == [name] for record in data_records)
        for index, name in enumerate(names[:50])
        if name
    )
    return any(map(LOOKS_LIKE_DATA.fullmatch, names)) or 2 * recurring_count >= len(names[:50]) > 0


def _is_title(records: list[list[str]], index: int, max_width: int) -> bool:
    record, width = records[index], count_filled_cells(records[index])
    if width == 2 and record[0].strip().endswith(":") and not record[1].strip().endswith(":"):
        return True  # such as "Exported by:", then a name
    next_records = records[index + 1 : index + 3]
    is_detached = width < max_width and [*map(count_filled_cells, next_records)] == [0, max_width]
    if is_detached and not any(LOOKS_LIKE_DATA.fullmatch(cell.strip()) for cell in next_records[1]):
        return True  # a wider header follows, after an empty row
    if width == max_width - 1 and width and not record[0].strip():
        return False  # a header with an unnamed index column
    is_comment = width and record[0].startswith("# ") and width < max_width
    return bool(is_comment) or width <= max(max_width // 2, min(2, max_width - 1))
