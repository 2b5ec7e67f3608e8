"""Formats a dataset's description as text, for both owners and researchers."""

from datasite.core.text import escape_text, format_count, quote_level
from datasite.data.columns import DATE, TEXT
from datasite_proto.v1.data_pb2 import ColumnDescription, Description

COLUMN_HEADERS = ["column", "type", "values", "missing"]
_SIGNIFICANT_DIGITS = {"float16": 4, "float32": 7}


def format_headline(description: Description) -> str:
    columns = format_count(len(description.columns), "array" if description.arrays else "column")
    version = f", version {description.version}" if description.version else ""
    rows = format_count(description.rows, "row")
    size = f"about {rows}" if description.rows else "very few people"
    return f"{description.name}{version}: {size}, {columns}"


def format_rows(description: Description) -> list[list[str]]:
    """Return one row of cells per column of `description`, in the order of `COLUMN_HEADERS`."""
    return [
        [
            escape_text(column.field.name),
            column.field.dtype + "".join(f" x {length}" for length in column.field.shape),
            "person ID; not shown"
            if column.field.name == description.person
            else _format_values(column),
            {0: "", 0.1: "some", 1: "all"}.get(column.missing, f"about {column.missing:.0%}"),
        ]
        for column in description.columns
    ]


def _format_values(column: ColumnDescription) -> str:
    numbers = [_format_number(column, number) for number in column.numbers]
    if common_values := [*map(quote_level, column.levels), *numbers]:
        return ", ".join(common_values) + " (and rare ones)" * column.rare_values
    if column.HasField("low"):
        bounds = dict.fromkeys(_format_number(column, n) for n in (column.low, column.high))
        return f"mostly {'in ' * (column.field.dtype == DATE)}{' to '.join(bounds)}"
    if column.missing == 1:
        return ""
    is_text = column.field.dtype == TEXT
    return "rare or identifying; not shown" if is_text else "too few people to show"


def _format_number(column: ColumnDescription, number: float) -> str:
    if column.field.dtype == "bool":
        return str(bool(number))
    return f"{number:.{_SIGNIFICANT_DIGITS.get(column.field.dtype, 15)}g}"
