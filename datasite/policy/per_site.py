"""Per-site counts, which a site withholds if they would reveal a small group of people.

The counts are aggregated as a table with one row per site. A site that withholds its row also adds
noise to the next two rows, because the total minus all other rows would otherwise reveal it. So
anything recoverable by subtraction is still a sum over three sites.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from datasite.request.steps import Step
from datasite_crypto import MIN_SITES, Array

_WITHHELD_OFFSET = 2**56  # a cell at or above this marks its row as withheld
# Three noise terms sum to less than 2^63, and hide a count n with statistical distance n / 2^61.
_NOISE_RANGE = 2**61


def reveals_small_count(count_arrays: Sequence[Array], row_count: int, min_count: int) -> bool:
    """Return whether a count, or a nonzero difference of counts, is below `min_count`."""
    float_arrays = [array.astype(np.float64) for array in count_arrays]  # sums cannot overflow
    if any(np.any(array < min_count) for array in float_arrays):
        return True
    return any(
        np.any((differences != 0) & (np.abs(differences) < min_count))
        for differences in _iter_differences(float_arrays, row_count)
    )


def _iter_differences(count_arrays: list[Array], row_count: int) -> Iterator[Array]:
    """Yield every difference that might be a number of people; the site cannot tell which are."""
    totals = np.array([array.sum() for array in count_arrays])
    # The remainder of a total (the row count or one array's sum) after subtracting all the others.
    yield np.append(2 * totals, row_count) - totals.sum()
    parts_by_shape = defaultdict(list)
    for index, array in enumerate(count_arrays):
        margins = [array.sum(axis) for axis in range(array.ndim) if array.ndim > 1]
        other_totals = np.append(np.delete(totals, index), row_count)
        for part in (array, *margins):
            yield np.subtract.outer(other_totals, part)
            parts_by_shape[part.shape].append((index, part))
        yield other_totals - totals[index]
        if totals[index] > row_count:  # overlapping cells, such as numbers at risk
            yield np.diff(np.sort(array, axis=None))
    for group in parts_by_shape.values():
        array_indices, parts = (np.array(column) for column in zip(*group, strict=True))
        for index, part in group:
            yield parts[array_indices > index] - part


def append_table(
    step: Step,
    results: list[Array],
    site_index: int,
    site_count: int,
    row_count: int,
    min_rows: int,
) -> tuple[list[Array], bool]:
    """Return `results` with this site's part of the table, and whether it withholds its counts."""
    counts = [results[index] for index in step.per_site.values()]
    is_withheld = reveals_small_count(counts, row_count, min_rows)
    return [*results, build_table(counts, site_index, site_count, is_withheld)], is_withheld


def build_table(
    count_arrays: Sequence[Array], site_index: int, site_count: int, withhold: bool
) -> Array:
    """Return this site's summand of the table: its own row, or noise in three rows."""
    row = np.concatenate([array.reshape(-1) for array in count_arrays], dtype=np.int64)
    table = np.zeros((site_count, row.size), np.int64)
    if not withhold:
        table[site_index] = row
        return table
    for offset in range(MIN_SITES):
        noise = np.frombuffer(secrets.token_bytes(8 * row.size), np.int64) % _NOISE_RANGE
        table[(site_index + offset) % site_count] = _WITHHELD_OFFSET + noise
    return table


def read_table(
    step: Step, table: Array, sites: Sequence[str]
) -> dict[str, dict[str, Array | None]]:
    """Return each named count by site, with None for the sites whose row is withheld."""
    withheld = [(row >= _WITHHELD_OFFSET).any() for row in table]
    counts, start = {}, 0
    for name, index in step.per_site.items():
        tensor = step.outputs[index]
        counts[name] = {
            site: None if is_withheld else row[start : start + tensor.size].reshape(tensor.shape)
            for site, row, is_withheld in zip(sites, table, withheld, strict=True)
        }
        start += tensor.size
    return counts
