"""Synthetic patient data, and helpers that partition it and run a plan on it."""

import itertools

import numpy as np
import pandas as pd


def make_patients(row_count=900, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "age": rng.integers(20, 90, row_count),
            "dose": rng.lognormal(0, 1, row_count),
            "pressure": rng.normal(130, 15, row_count),
            "ward": rng.choice(["north", "south", "west"], row_count),
        }
    )
    risk = (rows["age"] - 55) / 12 + (rows["pressure"] - 130) / 15 + (rows["ward"] == "west")
    rows["ill"] = (rng.logistic(size=row_count) < risk).astype(int)
    rows["cost"] = 5000 + 300 * risk + rng.normal(0, 100, row_count)
    rows["visits"] = rng.poisson(np.exp(0.5 + risk / 3))
    return rows


def partition_rows(rows, fractions=(0.6, 0.3, 0.1)):
    """Split a DataFrame or dict of arrays, in order, among sites a, b, c and d by `fractions`."""
    row_count = len(rows if isinstance(rows, pd.DataFrame) else next(iter(rows.values())))
    boundaries = (np.cumsum([0, *fractions]) * row_count).round().astype(int)
    return {
        site: rows[start:stop]
        if isinstance(rows, pd.DataFrame)
        else {k: v[start:stop] for k, v in rows.items()}
        for site, (start, stop) in zip("abcd", itertools.pairwise(boundaries), strict=False)
    }


def run_plan(cluster, plan, rows, person="", **options):
    tables = rows if isinstance(rows, dict) and "a" in rows else partition_rows(rows)
    return cluster.approved(plan, tables, person=person).run(progress=False, **options)
