"""`Describe` against pandas on the pooled rows, and its withholding of small counts."""

import numpy as np
import pandas as pd
import pytest

from researcher import Describe, StudyError
from support.patients import make_patients, partition_rows, run_plan

QUANTILES = ["25%", "50%", "75%"]


def assert_matches_pandas(table, expected):
    """Compare two tables that have a row for each statistic."""
    exact = ["count", "mean", "std"]
    np.testing.assert_allclose(table.loc[exact, expected.columns], expected.loc[exact], rtol=1e-9)
    for column in expected:
        resolution = table.loc["resolution", column]
        assert resolution <= 1e-3 * expected.loc["std", column] + 1e-15
        errors = (table.loc[QUANTILES, column] - expected.loc[QUANTILES, column]).abs()
        assert (errors <= resolution + 1e-15 * abs(expected.loc["mean", column])).all()


def test_statistics_match_pandas_on_pooled_rows(federation):
    rng = np.random.default_rng(1)
    rows = make_patients().sort_values("age")  # so that the sites differ
    rows["offset"] = 1e9 + rng.integers(0, 1024, len(rows)) / 1024
    rows["tiny"], rows["huge"] = rows["dose"] * 1e-22, rows["dose"] * 1e22
    rows["skewed"], rows["fixed"] = rng.lognormal(0, 3, len(rows)), 0.5
    rows.loc[rng.random(len(rows)) < 0.2, "pressure"] = np.nan
    rows.iloc[-90:, rows.columns.get_loc("dose")] = np.nan  # empty at the last site
    result = run_plan(federation, Describe(), rows)
    assert_matches_pandas(result.table, rows.describe())
    assert result.table.loc["missing"].to_dict() == rows.isna().sum().to_dict()
    assert result.categories["ward"].to_dict() == rows["ward"].value_counts().to_dict()
    shifted = rows.assign(offset=rows["offset"] - 1e9)  # pandas loses precision at this offset
    expected = shifted.corr(numeric_only=True)
    pd.testing.assert_frame_equal(result.correlations, expected, rtol=0, atol=1e-9)
    assert not {"min", "max"} & {*result.table.index}


def test_grouped_statistics_match_pandas_when_site_lacks_group(federation):
    rows = make_patients().sort_values("ward")
    table = run_plan(federation, Describe(["age", "dose", "ill"], by="ward"), rows).table
    expected = rows.groupby("ward")[["age", "dose", "ill"]].describe()
    assert list(table.index) == list(expected.index)
    for column in ("age", "dose"):
        assert_matches_pandas(table[column].T, expected[column].T)


def test_dates_are_described_as_dates(federation):
    rows = make_patients()
    rows["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows["age"] * 10, "D")
    result = run_plan(federation, Describe(["seen", "age"]), rows)
    column = result.table["seen"]
    assert f" {rows['seen'].mean().date()}  {rows['age'].std() * 10:.1f} days " in repr(result)
    assert abs(column["mean"] - rows["seen"].mean()) <= pd.Timedelta("1s")
    assert abs(column["50%"] - rows["seen"].median()) <= column["resolution"]


def test_small_count_is_withheld_with_cells_that_would_reveal_it(federation):
    rows = make_patients()
    rows.loc[:2, "ward"] = "isolation"
    rows["rare_test"] = np.where(rows.index < 4, 123.456, np.nan)
    result = run_plan(
        federation, Describe(["ward", "rare_test", "age"], quantiles=[0.001, 0.5]), rows
    )
    counts = result.categories["ward"]
    assert counts.isna().sum() == 2
    assert pd.isna(counts["(other)"])
    assert result.table["rare_test"].isna().all()
    assert np.isnan(result.table.loc["0.1%", "age"])
    assert result.correlations["rare_test"].isna().all()
    assert "isolation" not in repr(result)
    grouped = run_plan(federation, Describe(["age"], by="ward"), rows).table
    assert grouped.loc["(other)"].isna().all()
    assert grouped["age", "count"].isna().sum() == 2


def test_small_count_threshold_applies_to_people_not_rows(federation):
    rows = make_patients().assign(patient=lambda rows: rows.index // 2)
    rows.loc[:39, ["ward", "patient"]] = [["isolation", number // 20] for number in range(40)]
    plan = Describe(["ward"], levels={"ward": ["north", "south", "west", "isolation"]})
    assert pd.isna(run_plan(federation, plan, rows, "patient").categories["ward"]["isolation"])


def test_all_problems_are_reported_in_one_error(federation):
    tables = partition_rows(make_patients())
    tables["c"] = tables["c"].drop(columns="dose")
    with pytest.raises(StudyError) as caught:
        federation.submit(Describe(["aeg", "dose"], by="pressure", quantiles=[2]), tables)
    for message in (
        "Did you mean 'age'",
        "'dose' is missing at c",
        "'pressure' has no",
        "quantiles",
    ):
        assert message in str(caught.value)
