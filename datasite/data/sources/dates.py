"""Detection and parsing of date columns. An ambiguous day and month order is an error."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datasite.core.errors import DatasiteError
from datasite.data.columns import DATE, STORAGE, Column
from datasite.data.sources.cells import Cells
from datasite.data.sources.options import DateOrder
from datasite_crypto import Array

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE_FORMATS = (
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]\d{{1,2}}",
    r"\d{1,2}[-/.] ?\d{1,2}[-/.] ?(?:\d{4}|\d\d)",
    rf"{_DAY}[-/. ]*{_MONTH}[-/, ]*(?:\d{{4}}|\d\d)",
    rf"{_MONTH} +{_DAY},? \d{{4}}",
)
_TIME = (
    r"[ T,:]+(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,:](?P<fraction>\d+))?)?"
    r" ?(?P<meridiem>[ap]m)? ?(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE = rf"(?i)^{_WEEKDAY}(?P<day>{'|'.join(_DATE_FORMATS)})(?:{_TIME})?$"
_YEAR_LAST = re.compile(r"(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?\d{4}")


@dataclass(frozen=True)
class DateColumn:
    """A detected date column, which is converted once the file's date order is resolved."""

    cells: Cells
    days: list[str]  # the distinct date strings, without times
    codes: Array
    times: Array

    def expand_day_mask(self, day_mask: list[bool]) -> Array:
        """Expand a mask over `self.days` to a mask over the cells."""
        cell_mask: Array = np.array([*day_mask, False])[self.codes]
        return cell_mask

    def describe_first(self, day_mask: list[bool]) -> str:
        cell = self.cells.describe_first(self.expand_day_mask(day_mask))
        return f"in column {self.cells.name!r}, {cell}"

    def to_column(self, order: DateOrder) -> Column:
        days = [_parse_day(text, order) for text in self.days]
        if (invalid := self.expand_day_mask([day is None for day in days])).any():
            raise self.cells.make_type_error("dates", invalid)
        midnights = np.array([*days, None], STORAGE[DATE])
        return Column(self.cells.name, midnights[self.codes] + self.times)


def _parse_day(text: str, order: DateOrder) -> date | None:
    numbers = re.findall(r"\d+", text)
    if month_name := re.search(_MONTH, text.lower()):
        day, year = sorted(numbers, key=len)
        numbers = [year, str(_MONTHS.index(month_name[0][:3]) + 1), day]
    elif _YEAR_LAST.fullmatch(text):
        numbers = numbers[::-1] if order == "dmy" else [numbers[2], *numbers[:2]]
    with suppress(ValueError):
        return date(*map(int, numbers))
    return None


def detect_dates(cells: Cells, first_year: int | None, notes: list[str]) -> DateColumn | None:
    """Return `cells` as a DateColumn if most are dates. `first_year` resolves two-digit years."""
    is_date, present = cells.match_pattern(_DATE), cells.present
    if 2 * is_date.sum() <= present.sum() and not _is_mostly_placeholders(cells, is_date):
        return None
    if (is_date != present).any():
        raise cells.make_type_error("dates", present & ~is_date)
    has_times = cells.match_pattern(":").any()
    matches = pc.extract_regex(cells.text, _DATE if has_times else rf"(?i)^{_WEEKDAY}(?P<day>.*)")
    parts = dict(zip((field.name for field in matches.type), matches.flatten(), strict=True))
    days = parts["day"].dictionary_encode()
    dates = DateColumn(
        cells,
        days.dictionary.to_pylist(),
        days.indices.fill_null(-1).to_numpy(False),
        _parse_times(cells, parts, notes) if has_times else np.zeros(1, "timedelta64[us]"),
    )
    if any(has_short_year := [not re.search(r"\d{4}", day) for day in dates.days]):
        if first_year is None:
            raise DatasiteError(
                "A year has two digits, so its century is ambiguous: "
                f"{dates.describe_first(has_short_year)}. "
                f"Pass --first-year {date.today().year - 99} if every date ends with its year "
                f"and is from that year on; or --text {cells.name!r}."
            )
        for index in np.flatnonzero(has_short_year):
            day = dates.days[index]
            dates.days[index] = f"{day[:-2]}{first_year + (int(day[-2:]) - first_year) % 100}"
    _check_partial_conversion(dates)
    return dates


def _is_mostly_placeholders(cells: Cells, is_date: Array) -> bool:
    """Return whether there are more distinct dates than other values, such as "alive"."""
    if not is_date.any():
        return False
    return len(pc.unique(cells.text.filter(is_date))) > len(pc.unique(cells.text.filter(~is_date)))


def _parse_times(cells: Cells, parts: dict[str, Any], notes: list[str]) -> Array:
    def parse_integers(text: Any) -> Array:
        values: Array = pc.utf8_lpad(text.fill_null(""), 1, "0").cast(pa.int64()).to_numpy()
        return values

    def match_part(name: str, text: str) -> Array:
        matches: Array = pc.equal(pc.utf8_lower(parts[name]), text).fill_null(False).to_numpy(False)
        return matches

    hour, minutes = parse_integers(parts["hour"]), parse_integers(parts["minute"])
    is_am, is_pm = match_part("meridiem", "am"), match_part("meridiem", "pm")
    if (invalid := hour * 60 + minutes > np.where(is_am, 13 * 60 - 1, 24 * 60)).any():
        raise cells.make_type_error("dates", invalid)
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    offset = parse_integers(parts["hours"]) * 60 + parse_integers(parts["minutes"])
    if offset.any():
        notes.append(f"{cells.name}: times with a zone are stored in UTC.")
    minutes = hour * 60 + minutes + np.where(match_part("sign", "-"), offset, -offset)
    fraction = pc.utf8_rpad(pc.utf8_slice_codeunits(parts["fraction"], 0, 6), 6, "0")
    seconds = minutes * 60 + parse_integers(parts["second"])
    return np.asarray(seconds * 10**6 + parse_integers(fraction)).astype("timedelta64[us]")


def _check_partial_conversion(dates: DateColumn) -> None:
    """Reject dates that a spreadsheet with the opposite date order has partly converted.

    It swaps day and month where the day is at most 12, and leaves the other dates as text.
    """
    text_matches = [_YEAR_LAST.fullmatch(day) for day in dates.days]
    converted_days = [day for day, match in zip(dates.days, text_matches, strict=True) if not match]
    swappable = all(re.fullmatch(r"\d{4}-\d\d-(0\d|1[012])", day) for day in converted_days)
    unswappable = all(max(map(int, match.groups())) > 12 for match in text_matches if match)
    if any(text_matches) and len(converted_days) > 2 and swappable and unswappable:
        raise DatasiteError(
            "A spreadsheet may have swapped day and month, since it left the dates after the 12th "
            f"as text: {dates.describe_first(list(map(bool, text_matches)))}. "
            "Export the dates again, as 2024-01-31."
        )


def resolve_date_order(
    columns: list[DateColumn], explicit_order: DateOrder | None, notes: list[str]
) -> DateOrder:
    """Return `explicit_order`, or infer the file's date order from its unambiguous dates."""
    if explicit_order:
        return explicit_order
    evidence: dict[DateOrder, str] = {}
    ambiguous_example = ""
    for dates in columns:
        matches = map(_YEAR_LAST.fullmatch, dates.days)
        pairs = [(int(match[1]), int(match[2])) if match else (0, 0) for match in matches]
        if any(day_mask := [first > 12 >= second for first, second in pairs]):
            evidence["dmy"] = dates.describe_first(day_mask)
        if any(day_mask := [second > 12 >= first for first, second in pairs]):
            evidence["mdy"] = dates.describe_first(day_mask)
        if any(day_mask := [first != second and first <= 12 for first, second in pairs]):
            ambiguous_example = dates.describe_first(day_mask)
    if len(evidence) > 1:
        raise DatasiteError(f"Its dates have both orders: {'; '.join(evidence.values())}. Use one.")
    if ambiguous_example and not evidence:
        raise DatasiteError(
            f"Day and month are ambiguous: {ambiguous_example}. Pass --dates dmy or mdy."
        )
    if evidence:
        notes.append(f"Dates are read with the {'day' if 'dmy' in evidence else 'month'} first.")
    return next(iter(evidence), "dmy")
