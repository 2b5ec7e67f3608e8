"""Reconciliation of column names, order and dtypes across sites."""

from types import SimpleNamespace

import pandas as pd
import pytest

from datasite import Contribution
from datasite.data import frames
from datasite.data.describe import describe_table
from researcher import StudyError
from researcher.client.columns import pool_mocks
from support.cluster import make_constant_table
from support.owner import run_owner_json


def sum_columns(data):
    numbers = data.drop(columns="sex").to_numpy(float)
    return Contribution(sum={"x": numbers.sum(axis=0), "men": int((data["sex"] == "male").sum())})


def test_column_order_case_and_numeric_dtype_are_reconciled(federation):
    tables = {
        "a": make_constant_table(age=1, weight=100, sex="male"),
        "b": make_constant_table(SEX="MALE", Weight=200.5, AGE=2),
        "c": make_constant_table(weight=300, Sex="female", Age=3),
    }
    total = federation.approved(sum_columns, tables).round().sum
    assert (total["x"].tolist(), total["men"]) == ([12 * 6, 12 * 600.5], 24)


@pytest.mark.parametrize(
    ("mismatched_table", "columns", "expected_error"),
    [
        (make_constant_table(age=1, sex="male"), None, "'weight' is missing at c"),
        (
            make_constant_table(age=1, sex="male", weight="heavy"),
            None,
            "'weight' is int64 at a.*text at c",
        ),
        (
            make_constant_table(age=1, sex="male", weight=1),
            ["wieght"],
            "'wieght' is at no site.*weight",
        ),
        (make_constant_table(age=1, sex="male", weight=1), [], "columns is empty"),
    ],
)
def test_mismatched_column_is_reported_before_submission(
    federation, mismatched_table, columns, expected_error
):
    table = make_constant_table(age=1, sex="male", weight=1)
    request_count = len(run_owner_json(federation.homes["a"], "requests", "list"))
    with pytest.raises(StudyError, match=expected_error):
        federation.submit(
            sum_columns, {"a": table, "b": table, "c": mismatched_table}, columns=columns
        )
    assert len(run_owner_json(federation.homes["a"], "requests", "list")) == request_count


def test_column_missing_at_one_site_can_be_excluded(federation):
    table = make_constant_table(age=1, sex="male", weight=1)
    tables = {"a": table, "b": table, "c": table.drop(columns="weight")}
    assert federation.approved(sum_columns, tables, columns=["sex", "age"]).round().sum[
        "x"
    ].tolist() == [36]


def test_subsampled_mock_retains_levels_and_missing_values():
    frame = pd.DataFrame({"x": 0.5, "ward": ["general"] * 5000})
    frame.loc[1, "x"], frame.loc[2, "ward"] = None, "isolation"
    table = frames.frame_to_table(frame)
    dataset = SimpleNamespace(description=describe_table(table, "", 10), mock_columns=table.columns)
    x, ward = pool_mocks([dataset] * 3, [column.field for column in table.columns])
    assert len(x.values) < 1100 and x.missing.any() and "isolation" in ward.labels
