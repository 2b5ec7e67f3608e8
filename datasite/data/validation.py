"""Researcher-side validation of the untrusted description and mock that a site sends."""

import math
from collections.abc import Sequence

from datasite.core.errors import InvalidMessageError
from datasite.core.text import check_name
from datasite.data import columns
from datasite.data.columns import DATE, MAX_COLUMNS, TEXT, Column, normalize_name
from datasite_proto.v1.data_pb2 import ColumnDescription, Description

MAX_LEVELS = MAX_LEVEL_CHARACTERS = 1000
MAX_MOCK_TEXT_CHARACTERS = 2**26
_MAX_MAGNITUDE = 1e301  # high - low is still finite
_MAX_YEAR = 290_000  # within the range of datetime64[us]


def check_description(description: Description) -> None:
    """Raise InvalidMessageError unless `description` can be displayed and can generate a mock."""
    check_name(description.name, "dataset")
    columns.check_fields([column.field for column in description.columns[: MAX_COLUMNS + 1]])
    for column in description.columns:
        is_person = column.field.name == description.person
        must_be_scalar = is_person or column.numbers or not description.arrays
        if (must_be_scalar and column.field.shape) or not _is_valid_column(column):
            raise InvalidMessageError(
                f"The description of column {column.field.name!r} in {description.name} is not "
                "valid. Ask the site's owner to add the data again."
            )


def _is_valid_column(column: ColumnDescription) -> bool:
    limit = _MAX_YEAR if column.field.dtype == DATE else _MAX_MAGNITUDE
    return (
        0 <= column.missing <= 1
        and -limit <= column.low <= column.high <= limit
        and len(column.levels) + len(column.numbers) <= MAX_LEVELS
        and all(len(level) <= MAX_LEVEL_CHARACTERS for level in column.levels)
        and all(map(math.isfinite, column.numbers))
        and not (column.numbers and column.field.dtype in (TEXT, DATE))
    )


def check_mock(mock: Sequence[Column], description: Description) -> None:
    """Raise InvalidMessageError unless `mock` can be cast to the schema in `description`."""
    fields = {normalize_name(column.field.name): column.field for column in description.columns}
    matches_schema = fields.keys() == {normalize_name(column.name) for column in mock} and all(
        (field := fields[normalize_name(column.name)]).shape == column.field.shape
        and columns.get_common_dtype([field.dtype, column.field.dtype])
        for column in mock
    )
    # A NumPy string array pads every row and label to the longest label.
    padded_length = sum(
        (len(column.values) + len(column.labels)) * max(map(len, column.labels))
        for column in mock
        if column.labels and description.arrays
    )
    if not matches_schema or padded_length > MAX_MOCK_TEXT_CHARACTERS:
        raise InvalidMessageError(
            f"The mock of {description.name} does not fit its description. Try again, or ask the "
            "site's owner to add the data again."
        )
