"""Train/test splits of a site's rows. Each function returns a mask of the test rows."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from datasite_crypto import Array


def split_by_person(person_ids: Any, test_fraction: float, seed: int) -> Array:
    """Split by a hash of each person's ID, so that every site assigns a person identically."""
    codes, unique_ids = pd.factorize(person_ids)
    keys = (f"{seed} {person}".casefold().encode() for person in unique_ids)
    digests = [hashlib.sha256(key).digest()[:8] for key in keys]
    return np.asarray((np.frombuffer(b"".join(digests), "<u8") < test_fraction * 2.0**64)[codes])


def split_by_stratum(strata: Array, test_fraction: float, seed: int) -> Array:
    """Select `test_fraction` of each stratum at random."""
    rng = np.random.default_rng(seed)
    order = np.lexsort((rng.random(len(strata)), strata))
    is_test = np.empty(len(strata), bool)
    cumulative_counts = np.floor(rng.random() + test_fraction * np.arange(len(strata) + 1))
    is_test[order] = np.diff(cumulative_counts) > 0
    return is_test
