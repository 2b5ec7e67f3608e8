"""Sums from which the coordinator computes pooled means, standard deviations and correlations."""

from collections.abc import Sequence

import numpy as np

from datasite.core.contribution import Contribution
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.variables import Variable, count_slots
from datasite_crypto import Array


def sum_moments(
    encoder: FeatureEncoder,
    variables: Sequence[Variable],
    groups: Sequence[Array],
    centre: Array,
    scale: Array,
    squared: Array,
) -> Contribution:
    """Return the count, the sum of z and the sum of |z| for each group and slot.

    z is (value - `centre`) / `scale`. If `squared` is true, z² replaces |z|.
    """
    count, first_moment, second_moment = np.zeros((3, len(groups), count_slots(variables)))
    for group, row_indices in enumerate(groups):
        for block in iter_blocks(variables, row_indices):
            for slot_slice, z in encoder.iter_slots(variables, block):
                present = ~np.isnan(z)
                z -= centre[group, slot_slice, None]
                z /= scale[group, slot_slice, None]
                z[~present] = 0
                count[group, slot_slice] += present.sum(axis=(0, 2))
                first_moment[group, slot_slice] += z.sum(axis=(0, 2))
                magnitudes = z * z if squared else np.abs(z)
                second_moment[group, slot_slice] += magnitudes.sum(axis=(0, 2))
    sums = {"values": count, "totals": first_moment, "spreads": second_moment}
    return Contribution(weight=sum(map(len, groups)), sum=sums | {"all_rows": encoder.row_count})


def sum_products(z: Array, weights: Array | None = None) -> Array:
    """Return n and the sums of x, x² and xy for each column pair, over its complete rows."""
    present = ~np.isnan(z)
    z, has_missing = np.where(present, z, 0), ~present.all(axis=0)
    counts, weighted = 1.0 * present, z
    if weights is not None:
        counts, weighted = counts * weights[:, None], z * weights[:, None]
    sums = np.empty((4, z.shape[1], z.shape[1]))
    for total, addends in zip(sums, (counts, weighted, weighted * z), strict=False):
        total[:] = addends.sum(axis=0)[:, None]  # exact for columns with no missing value
        total[:, has_missing] = addends.T @ present[:, has_missing]
    sums[3] = weighted.T @ z
    return sums
