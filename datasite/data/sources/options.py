"""Options that select a file's columns and resolve its ambiguities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
lazy from datasite.data.columns import normalize_name

Decimal = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]
Progress = Callable[[str], object]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a data file. Each attribute corresponds to an option of `datasite data add`.

    Attributes:
        columns: Columns to select, or the names of all columns if the file has no header.
        missing: Additional values that mean missing, such as "?" or "-9".
        text: Columns to keep as text, exactly as written.
        encoding: Encoding of a text file.
        sheet: Name of the sheet to read from a workbook.
        header_row: One-based row number of the header. None detects it.
        decimal: The decimal mark. None infers it.
        dates: The order of day and month. None infers it.
        first_year: First year of the 100-year window for two-digit years.
    """

    columns: Sequence[str] = ()
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    header_row: int | None = None
    decimal: Decimal | None = None
    dates: DateOrder | None = None
    first_year: int | None = None

    def select_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices in `names` of `self.columns`, or all indices if it is empty."""
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            indices.setdefault(normalize_name(name), []).append(index)
        for option, requested in (("--columns", self.columns), ("--text", self.text)):
            if unknown := [name for name in requested if normalize_name(name) not in indices]:
                raise DatasiteError(
                    f"{option} names {format_list(unknown)}, "
                    f"but the columns are {format_list(names, 40)}."
                )
        selected = [index for name in self.columns for index in indices[normalize_name(name)]]
        return selected or list(range(len(names)))
