"""A site's steps of `Describe`."""

from functools import cached_property

import numpy as np
import pandas as pd

from datasite.core.contribution import Contribution
from datasite.data.describe import count_people_by_code
from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.moments import sum_moments, sum_products
from datasite.plans.describe.spec import DescribeSpec
from datasite_crypto import Array


class DescribeSite:
    def __init__(self, spec: DescribeSpec, data: Data) -> None:
        self._spec, self._encoder = spec, FeatureEncoder(data, spec.variables)
        self._person_codes = pd.factorize(data[spec.person])[0] if spec.person else None
        self._groups = self._encoder.group_rows(spec.by)

    def counts(self) -> Contribution:
        """Count each group's rows and people: in total, non-missing per column, and per level."""
        group_counts = []
        missing_masks = [self._encoder.get_missing_mask(column) for column in self._spec.columns]
        for row_indices in self._groups:
            cells = [self._count_by_code(row_indices, np.zeros(len(row_indices), int), 1)]
            for column, missing in zip(self._spec.columns, missing_masks, strict=True):
                present = row_indices[~missing[row_indices]]
                cells.append(self._count_by_code(present, np.zeros(len(present), int), 1))
                if column.levels:
                    codes = self._encoder[column][present]
                    cells.append(self._count_by_code(present, codes, len(column.levels) + 1))
            group_counts.append(np.concatenate(cells, axis=1))
        rows, people = np.stack(group_counts, axis=1)
        return Contribution(sum={"rows": rows, "people": people})

    def _count_by_code(self, row_indices: Array, codes: Array, code_count: int) -> Array:
        rows = people = np.bincount(codes, minlength=code_count)
        if self._person_codes is not None:
            people = count_people_by_code(codes, self._person_codes[row_indices])
            people = np.pad(people, (0, code_count - len(people)))
        return np.array([rows, people])

    def moments(self, **arguments: Array) -> Contribution:
        return sum_moments(self._encoder, self._spec.numeric_columns, self._groups, **arguments)

    @cached_property
    def _sorted_values(self) -> list[list[Array]]:
        columns = [self._encoder[column] for column in self._spec.numeric_columns]
        return [[np.sort(values[group]) for values in columns] for group in self._groups]

    def histograms(self, edges: Array) -> Contribution:
        """Count the values up to each edge. Missing values sort last, so they are not counted."""
        cumulative_counts = [
            [values.searchsorted(e, "right") for values, e in zip(group, group_edges, strict=True)]
            for group, group_edges in zip(self._sorted_values, edges, strict=True)
        ]
        return Contribution(sum={"up_to": np.array(cumulative_counts, np.int64)})

    def products(self, centre: Array, scale: Array) -> Contribution:
        columns = self._spec.numeric_columns
        sums = np.zeros((4, len(columns), len(columns)))
        for block in iter_blocks(columns, np.arange(self._encoder.row_count)):
            values = np.array([self._encoder[column][block] for column in columns]).T
            sums += sum_products((values - centre) / scale)
        return Contribution(sum={"products": sums})
