"""A sheet's hidden rows, merged cells and number padding, and the limit on its span."""

from dataclasses import dataclass, field

from datasite.core.errors import DatasiteError

MAX_CELLS = 100_000_000
_MAX_SPARSE_CELLS = 20_000_000
CellPosition = tuple[int, int]  # zero-based row and column


@dataclass
class SheetLayout:
    hidden_rows: list[int] = field(default_factory=list)
    # The top-left and bottom-right corner of each merged range.
    merges: list[tuple[CellPosition, CellPosition]] = field(default_factory=list)
    # The display width of each number that is formatted with leading zeros.
    padded_widths: dict[CellPosition, int] = field(default_factory=dict)


def check_span(sheet: str, height: int, width: int, filled_count: int) -> None:
    """Limit `height * width`: calamine allocates every cell from A1 to the last value."""
    if height * width > min(MAX_CELLS, max(_MAX_SPARSE_CELLS, 100 * filled_count)):
        raise DatasiteError(
            f"Sheet {sheet!r} spans {height:,} rows and {width:,} columns, which is too many. "
            "Delete the cells outside the table, or save it as CSV."
        )
