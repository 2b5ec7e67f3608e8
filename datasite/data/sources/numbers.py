"""Detection and parsing of numeric columns. An ambiguous decimal mark is an error."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datasite.core.errors import DatasiteError
from datasite.data.columns import Column
from datasite.data.sources.cells import Cells
from datasite.data.sources.options import Decimal
from datasite.data.sources.text import parse_verbatim

_SPACES = " \u00a0\u2009\u202f'\u2019"
_MISSING = r"(?i)^(na|n\.a\.?|n/a|#n/a|-?nan|null)$"
_PLAIN = r"^-?(0|[1-9]\d*)([{}]\d+)?([eE][-+]\d+)?$"
_DIGITS = rf"[-+\x{{2212}}]?[.,]?\d[\d.,{_SPACES}]*"
_LETTER = "[A-Za-z\u00b5\u03bc]"
_UNIT = rf"[%€£$]| ?°[CF]?|[a-z\x{{b5}}]{{2,6}}|[ \x{{a0}}]{_LETTER}{{1,6}}|{_LETTER}+/[\w²]{{1,6}}"
_QUANTITY = rf"^(?P<before>[€£$]?) ?(?P<number>{_DIGITS}?)(?P<after>{_UNIT})?$"
_SERIAL_DATES = range(36526, 49310)  # 2000 to 2034, as spreadsheet serial dates
_NAMED_AS_DATE = re.compile(r"(?i)date|datum|dob|birth_?day")


def _build_number_pattern(point: str, group: str) -> str:
    integer = rf"(\d+|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+)"
    number = rf"({integer}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"
    return rf"^[-+\x{{2212}}]?({number}|(?i:inf(inity)?))$"


_NUMBER: dict[Decimal, str] = {
    "point": _build_number_pattern(".", ","),
    "comma": _build_number_pattern(",", "."),
}


@dataclass(frozen=True)
class NumberColumn:
    """A detected numeric column, which is converted once the file's decimal mark is resolved."""

    cells: Cells
    marks: set[Decimal]  # the decimal marks with which every cell parses
    plain_mark: Decimal | None = None  # the mark with which no separator needs stripping

    def to_column(self, mark: Decimal, notes: list[str]) -> Column:
        cells, text = self.cells, self.cells.text
        if cells.stored_as_numbers:
            mark = "point"
        if mark != self.plain_mark:
            group = "," if mark == "point" else "."
            if len(self.marks) > 1 and (grouped := cells.match_pattern(f"[{group}]")).any():
                notes.append(
                    f"{cells.name}: {group!r} separates thousands; {cells.describe_first(grouped)}."
                )
            for separator in group if self.plain_mark else group + _SPACES:
                text = pc.replace_substring(text, separator, "")
            text = pc.replace_substring(pc.utf8_ltrim(text, "+"), "\u2212", "-")
        if mark == "comma":
            text = pc.replace_substring(text, ",", ".")
        if any(pc.match_substring_regex(part, r"[^-\d]").true_count for part in (text[:9], text)):
            return Column(cells.name, text.cast(pa.float64()).to_numpy(False))
        with suppress(pa.ArrowInvalid):
            integers = text.cast(pa.int64())
            array = integers.cast(pa.float64()) if integers.null_count else integers
            values = array.to_numpy(False)
            if _may_be_dates(cells.name, np.nanmin(values), np.nanmax(values)):
                notes.append(
                    f"{cells.name}: read as numbers. If they stand for dates, save them as dates."
                )
            return Column(cells.name, values)
        notes.append(f"{cells.name}: kept as text, as a number would lose digits.")
        return parse_verbatim(cells)


def _may_be_dates(name: str, low: float, high: float) -> bool:
    is_serial = int(low) in _SERIAL_DATES and int(high) in _SERIAL_DATES
    is_named_as_date = low > 3000 and bool(_NAMED_AS_DATE.search(name))
    return is_serial or 19000101 <= low <= high <= 20991231 or is_named_as_date


def detect_plain_numbers(cells: Cells) -> NumberColumn | None:
    """Fast path: detect numbers that have no thousands separators, units or leading zeros."""
    if cells.all_match(_PLAIN.format(".")):
        marks: set[Decimal] = {"point", "comma"} if cells.all_match(_NUMBER["comma"]) else {"point"}
        return NumberColumn(cells, marks, "point")
    if not cells.stored_as_numbers and cells.all_match(_PLAIN.format(",")):
        marks = {"point", "comma"} if cells.all_match(_NUMBER["point"]) else {"comma"}
        return NumberColumn(cells, marks, "comma")
    return None


def detect_numbers(cells: Cells, notes: list[str]) -> NumberColumn | Column | None:
    """Return a NumberColumn if most `cells` are numeric, or a text Column if they are IDs."""
    cells = _strip_unit(cells.exclude_cells(cells.match_pattern(_MISSING)), notes)
    if cells.match_pattern(r"^0\d+([.,]\d*)?$").any():
        notes.append(f"{cells.name}: kept as text, for its leading zeros.")
        return parse_verbatim(cells)
    present = cells.present
    matches_by_mark = {mark: cells.match_pattern(pattern) for mark, pattern in _NUMBER.items()}
    numeric = matches_by_mark["point"] | matches_by_mark["comma"]
    if cells.all_match(r"^\d+(E\d+)?$"):  # among integers, 12E3 is an ID and not 12,000
        numeric &= ~cells.match_pattern("E") | cells.match_pattern("E")[present].all()
    if (non_numeric := present & ~numeric).any():
        words, numbers = (pc.unique(cells.text.filter(part)) for part in (non_numeric, numeric))
        is_mostly_numeric = 2 * numeric.sum() >= present.sum() or len(numbers) > len(words)
        is_single_symbol = len(words) == 1 and not any(map(str.isalnum, words[0].as_py()))
        if is_mostly_numeric or is_single_symbol:
            raise cells.make_type_error("numbers", non_numeric)
    if non_numeric.any() or not present.any():
        return None
    marks = {mark for mark, matches in matches_by_mark.items() if (matches == present).all()}
    if cells.stored_as_numbers and "point" not in marks:
        raise cells.make_type_error("numbers", present & ~matches_by_mark["point"])
    if not marks:
        raise DatasiteError(
            f"Column {cells.name!r} mixes decimal marks: "
            f"{cells.describe_first(present & ~matches_by_mark['comma'])}, "
            f"and {cells.describe_first(present & ~matches_by_mark['point'])}. Use one of them."
        )
    return NumberColumn(cells, marks)


def _strip_unit(cells: Cells, notes: list[str]) -> Cells:
    """Strip the unit, as in "63.8 kg", if every cell has the same one."""
    if cells.all_match(r"^\d+$") or not cells.all_match(_QUANTITY):
        return cells
    before, number, after = pc.extract_regex(cells.text, _QUANTITY).flatten()
    units = {u.as_py().strip() for part in (before, after) for u in pc.unique(part).drop_null()}
    has_unit = cells.match_pattern(r"[^\d.,]$|^[€£$]")
    if len(units - {""}) > 1 and has_unit.sum() > len(cells.text) / 2:
        notes.append(f"{cells.name}: kept as text, as its numbers have different units.")
    if len(units - {""}) != 1 or (has_unit != cells.present).any():
        return cells
    stripped = replace(cells, text=pc.utf8_rtrim(number, _SPACES))
    has_leading_zero = stripped.match_pattern(r"^0\d").any()
    if has_leading_zero or (stripped.match_pattern("|".join(_NUMBER.values())) != has_unit).any():
        return cells
    notes.append(f"{cells.name}: read as numbers, without the {max(units)!r} in each cell.")
    return stripped


def resolve_decimal_mark(
    columns: list[NumberColumn],
    explicit_mark: Decimal | None,
    has_semicolons: bool,
    notes: list[str],
) -> Decimal:
    """Return the file's decimal mark, from `explicit_mark` and the unambiguous columns."""
    text_columns = [column for column in columns if not column.cells.stored_as_numbers]
    evidence = {mark: c.cells for c in text_columns for mark in c.marks if len(c.marks) == 1}
    marks = {*evidence, *([explicit_mark] if explicit_mark else [])}
    if len(marks) > 1:
        cells = evidence["point" if explicit_mark == "comma" else "comma"]
        raise DatasiteError(
            f"Column {cells.name!r} has another decimal mark than "
            f"{'--decimal says' if explicit_mark else 'the rest'}: "
            f"{cells.describe_first(cells.match_pattern('[.,]'))}. "
            f"Use one mark, or pass --text {cells.name!r}."
        )
    for column in text_columns if not marks else ():
        if column.plain_mark == "point" and not has_semicolons:
            continue
        if (ambiguous := column.cells.match_pattern("[.,]" if has_semicolons else ",")).any():
            raise DatasiteError(
                f"In column {column.cells.name!r}, {column.cells.describe_first(ambiguous)}, "
                "which may mark decimals or thousands. Pass --decimal point or --decimal comma."
            )
    if marks == {"comma"}:
        notes.append("Commas are read as decimal marks.")
        return "comma"
    return "point"
