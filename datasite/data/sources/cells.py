"""One column of a file as text, and the error messages that cite its cells."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datasite.core.errors import DatasiteError
from datasite_crypto import Array


class CellTypeError(DatasiteError):
    """A cell does not have the type of the rest of its column."""

    def __init__(self, message: str, value: str, rows: Array) -> None:
        super().__init__(message)
        self.value, self.rows = value, rows


@dataclass(frozen=True)
class Cells:
    """An Arrow string array, with null for missing, and each cell's row number in the file."""

    name: str
    text: Any
    rows: Array
    stored_as_numbers: bool = False

    @property
    def present(self) -> Array:
        valid: Array = self.text.is_valid().to_numpy(False)
        return valid

    def match_pattern(self, pattern: str) -> Array:
        matches = pc.match_substring_regex(self.text, pattern)
        return np.asarray(matches.fill_null(False).to_numpy(False))

    def all_match(self, pattern: str) -> bool:
        """Return whether every non-null cell matches `pattern`. A prefix is tested first."""
        parts = [self.text[:100], self.text[100:]] if len(self.text) > 1000 else [self.text]
        return not any(pc.match_substring_regex(part, pattern).false_count for part in parts)

    def exclude_cells(self, mask: Array) -> Cells:
        return replace(self, text=pc.if_else(mask, None, self.text)) if np.any(mask) else self

    def describe_first(self, mask: Array) -> str:
        index = int(mask.argmax())
        return f"row {self.rows[index]:,} has {self.text[index].as_py()[:60]!r}"

    def make_type_error(self, type_name: str, mask: Array) -> CellTypeError:
        other_count = int(mask.sum()) - 1
        suffix = f" (and {other_count:,} more are not {type_name})" if other_count > 1 else ""
        return CellTypeError(
            f"Column {self.name!r} looks like {type_name}, "
            f"but {self.describe_first(mask)}{suffix}. Correct it; or pass --missing with that "
            f"value if it means missing; or --text {self.name!r}.",
            self.text[int(mask.argmax())].as_py(),
            self.rows[mask],
        )
