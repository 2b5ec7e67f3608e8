"""Rejects rows of totals at any position, and a footnote below the table.

"Total" and "Subtotal" are also types of surgery, so a label alone is evidence only in the last row.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.data.columns import Column
from datasite.data.sources.cells import Cells
from datasite_crypto import Array

_TOTAL_WORD = r"(?:grand |sub-? ?)?(?:totals?|sum|mean|average|median)"
_STARTS_WITH_TOTAL = re.compile(rf"{_TOTAL_WORD}\b(.*)", re.I | re.S)
_LABEL = rf"(?i)^{_TOTAL_WORD}\b|\b{_TOTAL_WORD}:?$"  # spreadsheets write "Ward B Total"
_MIN_ADDENDS = 5
_LABEL_COLUMNS = 50  # labels and IDs are in the leftmost columns


def check_labels(columns: list[Cells], filled_counts: Array) -> None:
    """Detect totals by a row's first value and its empty cells. `filled_counts` is per row."""
    if len(filled_counts) < 3 or len(columns) < 2:
        return
    is_unchecked = np.ones(len(filled_counts), bool)
    is_labelled = np.zeros(len(filled_counts), bool)
    for cells in columns[:_LABEL_COLUMNS]:
        indices = np.flatnonzero(is_unchecked & cells.present)
        is_labelled[indices] = _match_total_labels(cells.text.take(indices))
        is_unchecked[indices] = False
    for cells in columns if 0 < is_labelled.sum() <= len(filled_counts) / 2 else ():
        if np.array_equal(~cells.present, is_labelled):
            reason = f"by its label, and since only such rows lack {cells.name!r}"
            alternative = "; in a record, write NA in that cell"
            raise _make_total_error(cells.rows[is_labelled], reason, alternative)
    _check_last_row(columns, filled_counts)


def _match_total_labels(text: object) -> Array:
    matches: Array = pc.match_substring_regex(text, _LABEL).to_numpy(False)
    return matches


def _check_last_row(columns: list[Cells], filled_counts: Array) -> None:
    rows = columns[0].rows
    cells = next(cells for cells in columns if cells.text[-1].is_valid)
    label = cells.text[-1].as_py()
    if not any(map(str.isalpha, label)):
        return
    # "Total cholesterol" or "Average" may be a record, but then it has no unusual empty cell.
    lacks_usual_value = any(c.text.null_count <= 3 and not c.text[-1].is_valid for c in columns)
    total_match = _STARTS_WITH_TOTAL.fullmatch(label)
    is_total = total_match and (lacks_usual_value or not any(map(str.isalpha, total_match[1])))
    follows_empty_row = rows[-1] - rows[-2] > 1
    is_prose = len(columns) > 2 and (label.count(" ") > 1 or ": " in label)
    is_only_value = filled_counts[-1] == 1 and (filled_counts[:-3] > 1).all()
    is_note = is_only_value and (follows_empty_row or is_prose)
    if (is_total or is_note) and pc.equal(cells.text, label).true_count == 1:
        raise DatasiteError(
            f"The last row, {rows[-1]:,}, looks like a total or note: {label[:60]!r}. Remove it, "
            "or move it up if it is a record."
        )


def check_sums(columns: Sequence[Column], rows: Array) -> None:
    """Detect totals in any language: their sum equals the sum of all other rows."""
    numeric = [c for c in columns if c.labels is None and c.values.dtype.kind in "if"]
    argmaxes = np.array([np.argmax(c.values == np.fmax.reduce(c.values)) for c in numeric], int)
    with np.errstate(all="ignore"):
        column_sums = [np.nansum(c.values, dtype=float) for c in numeric]
        for candidates, has_evidence in _find_candidate_rows(columns):
            indices = np.flatnonzero(candidates)
            if not (candidates[0] or candidates[-1]) or 2 * len(indices) >= len(rows):
                continue  # a table with totals starts or ends with one
            summed_names = [
                numeric[index].name
                for index in np.flatnonzero(candidates[argmaxes])
                if _are_totals(numeric[index], indices, column_sums[index])
            ]
            # Among thousands of columns, a few add up by chance.
            if len(summed_names) + has_evidence > 1 and 10 * len(summed_names) >= sum(
                np.isfinite(c.values[indices[0]]) for c in numeric
            ):
                reason = f"since its {summed_names[0]!r} is a sum of other rows"
                raise _make_total_error(rows[indices], reason)


def _find_candidate_rows(columns: Sequence[Column]) -> Iterator[tuple[Array, bool]]:
    """Yield row masks, each with whether a missing value or a label distinguishes its rows."""
    row_count = len(columns[0].values)
    for column in columns[:_LABEL_COLUMNS]:
        yield column.missing, True
        if column.labels and (labels := _match_total_labels(pa.array(column.labels))).any():
            yield np.append(labels, False)[column.values], True
    yield np.arange(row_count) == row_count - 1, False


def _are_totals(column: Column, indices: Array, column_sum: float) -> bool:
    values, totals = column.values, column.values[indices]
    candidate_sum = np.nansum(totals, dtype=float)
    # A grand total in addition to subtotals counts each row twice.
    other_sum = column_sum - candidate_sum
    if not any(_is_sum(candidate_sum / n, other_sum) for n in (1, 2)[: len(indices)]):
        return False
    first, last = indices[0], indices[-1]
    total, group = (totals[0], values[:first]) if first else (totals[-1], values[last + 1 :])
    addends = np.delete(values, indices)
    min_addends = max(_MIN_ADDENDS, 2 * int(np.count_nonzero(totals > 0)) - 2)
    return bool(
        len(group)
        and _is_sum(total, np.nansum(group, dtype=float))
        and np.count_nonzero(addends > 0) >= min_addends
        and 0 <= np.nanmin(addends) <= np.nanmax(addends) < np.nanmax(totals)
    )


def _is_sum(stated: float, exact: float) -> bool:
    return abs(stated - exact) <= 1e-4 * exact  # a sheet may have rounded it


def _make_total_error(rows: Array, reason: str, alternative: str = "") -> DatasiteError:
    other_rows = format_list((f"{row:,}" for row in rows[1:]), 6)
    suffix = f" So {'do rows' if len(rows) > 2 else 'does row'} {other_rows}." * (len(rows) > 1)
    return DatasiteError(
        f"Row {rows[0]:,} looks like a total, {reason}.{suffix} Remove the totals{alternative}."
    )
