"""The unit of privacy: a person with all their rows, or a row if there is no person column."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.variables import Variable
from datasite_crypto import Array


class PersonIndex:
    """Row indices sorted by person. The weights of each person's rows sum to 1."""

    def __init__(self, data: Data, person_column: str, row_indices: Array) -> None:
        codes = np.arange(len(row_indices))
        if person_column:
            person_ids = np.asarray(data[person_column])[row_indices]
            codes = pd.factorize(person_ids, use_na_sentinel=False)[0]
        order = np.argsort(codes, kind="stable")
        self.row_indices, self.person_indices = row_indices[order], codes[order]
        row_counts = np.bincount(codes)
        self.person_count, self.weights = len(row_counts), 1 / row_counts[self.person_indices]


def compute_row_ids(variables: Sequence[Variable], encoder: FeatureEncoder) -> Array:
    """Return each row's hash and occurrence number. Removing any duplicate drops the last ID."""
    row_ids, occurrences = [], dict[str, int]()
    for block in iter_blocks(variables, np.arange(encoder.row_count)):
        columns = [encoder[variable][block].reshape(len(block), -1) for variable in variables]
        for row in np.hstack(columns):
            digest = hashlib.sha256(row.tobytes()).hexdigest()
            occurrences[digest] = occurrence = occurrences.get(digest, -1) + 1
            row_ids.append(f"{digest}{occurrence}")
    return np.array(row_ids, object)
