"""Reconciles the order, spelling and dtype of a request's columns, and pools the sites' mocks."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from datasite.core.text import format_list
from datasite.data import frames
from datasite.data.columns import TEXT, Column, get_common_dtype, normalize_name
from datasite_crypto import Array
from datasite_proto.v1.data_pb2 import ColumnDescription, Field
from researcher.client.datasets import Dataset
from researcher.errors import StudyError
from researcher.plans.schema import FederatedSchema

_POOLED_MOCK_ROWS = 1000
_MIN_ROWS_PER_SITE = 20


def reconcile_fields(
    datasets: Mapping[str, Dataset], column_names: Sequence[str] | None, source: str
) -> list[Field]:
    """Return the fields common to all sites, or raise an error that lists each conflict."""
    if len({dataset.description.arrays for dataset in datasets.values()}) > 1:
        raise StudyError("Some sites hold a table and some hold arrays. Ask for one format.")
    schema = FederatedSchema({site: dataset.description for site, dataset in datasets.items()})
    identifiers = set(re.findall(r"\w+", source))
    if column_names is None:
        column_names = [_choose_spelling(s, source, identifiers) for s in schema.list_spellings()]
    if not column_names:
        raise StudyError("columns is empty. Name at least one, or leave it out for all of them.")
    counts = Counter(map(normalize_name, column_names))
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise StudyError(
            f"columns repeats {format_list(duplicates)}. Name each once, in any letter case."
        )
    if conflicts := [f"Column {n!r} {c}" for n in column_names if (c := schema.find_conflict(n))]:
        advice = "Pass columns=[...] with those that the job needs."
        raise StudyError("\n".join([*conflicts[:20], advice]))
    fields = []
    for name in column_names:
        columns = schema.get_descriptions(name)
        dtype = get_common_dtype([column.field.dtype for column in columns])
        assert dtype is not None, "find_conflict reports columns without a common dtype"
        spellings = _choose_level_spellings(columns, source, identifiers) if dtype == TEXT else []
        shape = columns[0].field.shape
        fields.append(Field(name=name, dtype=dtype, shape=shape, spellings=spellings))
    return fields


def _choose_spelling(spellings: Sequence[str], source: str, identifiers: set[str]) -> str:
    """Prefer the spelling in `source`, then the most frequent, then lower case."""
    counts = Counter(spellings)
    if len(counts) == 1:
        return spellings[0]

    def get_rank(name: str) -> tuple[bool, bool, int, bool]:
        quoted = f'"{name}"' in source or f"'{name}'" in source
        return quoted, name in identifiers, counts[name], name.islower()

    return max(counts, key=get_rank)


def _choose_level_spellings(
    columns: list[ColumnDescription], source: str, identifiers: set[str]
) -> list[str]:
    """Return one spelling per level, so that "Male" and "MALE" at different sites match."""
    if any(len({*map(normalize_name, column.levels)}) < len(column.levels) for column in columns):
        return []  # a site has distinct levels that differ only in spelling
    levels = defaultdict(list)
    for column in columns:
        for level in column.levels:
            levels[normalize_name(level)].append(level)
    return [_choose_spelling(spellings, source, identifiers) for spellings in levels.values()]


def pool_mocks(datasets: Sequence[Dataset], fields: Sequence[Field]) -> list[Column]:
    """Concatenate the mocks, so that one dry run covers every site's levels and missing values."""
    arrays = datasets[0].description.arrays
    max_count = max(_POOLED_MOCK_ROWS // len(datasets), _MIN_ROWS_PER_SITE)
    parts = []
    for dataset in datasets:
        row_indices = _sample_row_indices(dataset, max_count)
        sampled = [Column(c.name, c.values[row_indices], c.labels) for c in dataset.mock_columns]
        parts.append(frames.columns_to_data(sampled, fields, arrays))
    if tables := [part for part in parts if isinstance(part, pd.DataFrame)]:
        return frames.frame_to_table(pd.concat(tables, ignore_index=True)).columns
    pooled = {f.name: np.concatenate([part[f.name] for part in parts]) for f in fields}
    return frames.arrays_to_table(pooled).columns


def _sample_row_indices(dataset: Dataset, max_count: int) -> Array:
    """Return about `max_count` row indices, plus the first of each level and missing value."""
    columns = dataset.mock_columns
    row_count = len(columns[0].values)
    discrete_names = {
        normalize_name(c.field.name) for c in dataset.description.columns if c.levels or c.numbers
    }
    indices = [np.arange(0, row_count, -(-row_count // max_count))]
    for column in columns:
        indices.append(np.flatnonzero(column.missing.reshape(row_count, -1).any(axis=1))[:1])
        if normalize_name(column.name) in discrete_names:
            indices.append(np.unique(column.values, return_index=True)[1][:_POOLED_MOCK_ROWS])
    return np.unique(np.concatenate(indices))
