"""Descriptions and mocks match the data's schema and disclose no individual's values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasite import Contribution, DatasiteError
from datasite.data import frames, mock, summary
from datasite.data.dataset import prepare_dataset
from datasite_proto.v1.site_pb2 import DatasetName
from researcher import StudyError
from support.cluster import make_constant_table
from support.owner import run_owner_command


def to_table(data):
    return frames.arrays_to_table(data) if isinstance(data, dict) else frames.frame_to_table(data)


def describe_data(data, person="", own_mock=None):
    return prepare_dataset(
        to_table(data), None if own_mock is None else to_table(own_mock), person, 10
    ).description


def generate_mock_data(data, person=""):
    description = describe_data(data, person)
    fields = [column.field for column in description.columns]
    return frames.columns_to_data(mock.generate_mock(description), fields, description.arrays)


def make_patient_frame(row_count=100, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "name": ["".join(rng.choice(list("abcdefgh"), 9)).title() for _ in range(row_count)],
            "number": seed * 10_000 + np.arange(row_count),
            "age": rng.integers(30, 80, row_count),
            "weight": rng.normal(75, 10, row_count),
            "diagnosis": rng.choice(["asthma", "angina"], row_count),
        }
    )


def test_names_outliers_and_rare_levels_are_not_published(federation):
    real = make_patient_frame()
    real.loc[7, ["age", "diagnosis"]] = [104, "kuru"]
    name = federation.add({"a": real})
    dataset = federation.sites["a"].datasets[name]
    published = str(dataset.description) + dataset.mock.to_csv()
    assert not [secret for secret in ["kuru", *real["name"]] if secret in published]
    assert dataset.description.columns[2].high < 80 and dataset.mock["age"].max() < 80
    assert {"asthma", "angina"} < set(dataset.mock["diagnosis"])
    assert federation.call("a", "GetMock", DatasetName(name=name)) == []


@given(st.lists(st.floats(100, 1e12), min_size=1, max_size=9))
def test_description_is_independent_of_outlier_magnitude(outliers):
    def describe_column(extremes):
        return describe_data(pd.DataFrame({"x": [*np.linspace(0.5, 50, 60), *extremes]})).columns[0]

    assert describe_column(outliers) == describe_column([100] * len(outliers))


def test_publication_threshold_counts_people_not_rows():
    common = pd.DataFrame({"who": range(2, 62), "ward": "general", "code": 1, "age": range(20, 80)})
    rare = pd.DataFrame({"who": [0, 1] * 20, "ward": "isolation", "code": 7, "age": 104})
    visits = pd.concat([common, rare], ignore_index=True)
    assert "isolation" in describe_data(visits).columns[1].levels
    who, ward, code, age = describe_data(visits, "who").columns
    assert (ward.levels, code.numbers) == (["general"], [1])
    assert age.high < 80 and not who.HasField("high")


@pytest.mark.parametrize("header", ["name", "Last Name", "patient_id", "E-mail", "Patient"])
def test_frequent_names_are_suppressed_without_person_column(header):
    visits = pd.DataFrame({header: ["Keller", "Rossi"] * 30, "drug name": "aspirin"})
    description = describe_data(visits)
    assert "Keller" not in str(description) and description.columns[1].levels == ["aspirin"]


def test_small_dataset_row_count_is_suppressed():
    description = describe_data(make_constant_table(3, x=7.5))
    assert description.rows == 0 and "7.5" not in str(description)
    assert "very few people" in summary.format_headline(description)


def test_single_year_dates_are_described_and_generated_in_that_year():
    visits = pd.DataFrame({"seen": pd.date_range("2024-01-01", periods=300)})
    assert summary.format_rows(describe_data(visits))[0][2] == "mostly in 2024"
    assert set(generate_mock_data(visits)["seen"].dt.year) == {2024}


def test_mock_matches_dtypes_levels_and_missing_values():
    real = make_patient_frame(4000).assign(
        smoker=[True, False] * 2000,
        seen=pd.date_range("2015-01-01", periods=4000),
        ward=[f"ward {n % 190}" for n in range(4000)],
        dose=np.float32([0.1, 0.2] * 2000),
        nothing=np.nan,
    )
    real.loc[0, ["weight", "diagnosis", "seen"]] = None
    real.loc[2000:, "ward"] = None
    source = to_table(real)
    data = frames.columns_to_data(
        source.columns, [column.field for column in source.columns], False
    )
    synthetic = generate_mock_data(real)
    assert synthetic.dtypes.equals(data.dtypes)
    assert synthetic.isna().any().equals(data.isna().any())
    assert synthetic.isna().all().equals(data.isna().all())
    for name in ("ward", "diagnosis", "smoker", "dose"):
        assert set(synthetic[name].dropna()) == set(data[name].dropna())
    assert synthetic.equals(generate_mock_data(real))


def test_wide_mock_has_complete_rows():
    real = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 120))).add_prefix("x")
    real.iloc[0] = np.nan
    assert 100 <= len(generate_mock_data(real).dropna()) < 200


def test_array_mock_matches_shapes_dtypes_and_classes():
    rng = np.random.default_rng(0)
    scans = rng.normal(size=(120, 4, 3)).astype("float32")
    scans[0, 0] = [np.nan, np.inf, -np.inf]
    real = {
        "images": rng.integers(0, 256, (120, 8, 8), "uint8"),
        "scans": scans,
        "labels": np.arange(120, dtype="uint8") % 10,
    }
    synthetic = generate_mock_data(real)
    for name, values in real.items():
        assert (synthetic[name].dtype, synthetic[name].shape[1:]) == (
            values.dtype,
            values.shape[1:],
        )
    assert set(synthetic["labels"]) == set(range(10)) and synthetic["images"].max() > 127
    assert 0 < np.isnan(synthetic["scans"]).any(axis=(1, 2)).mean() < 0.5


def test_job_that_fails_on_one_sites_missing_value_fails_on_mock(federation):
    def cast_to_int(data):
        return Contribution(sum={"x": int(data["x"].astype(int).sum())})

    tables = {
        "a": make_constant_table(x=1),
        "b": make_constant_table(x=1),
        "c": pd.DataFrame({"x": [1.0] * 500 + [None]}),
    }
    with pytest.raises(StudyError, match="On the mock"):
        federation.submit(cast_to_int, tables)


@pytest.mark.parametrize(
    "transform",
    [
        lambda row: row,
        lambda row: row.assign(name="Made Up", number=999_999),
        lambda row: row.assign(diagnosis=row["diagnosis"].str.upper()),
        lambda row: row.assign(weight=row["weight"].round(10)),
    ],
)
def test_owner_mock_with_real_row_is_rejected(transform):
    real, synthetic = make_patient_frame(), make_patient_frame(30, seed=1)
    assert describe_data(real, own_mock=synthetic).own_mock
    own_mock = pd.concat([synthetic, transform(real[5:6])], ignore_index=True).iloc[:, ::-1]
    with pytest.raises(DatasiteError, match=r"repeats real rows: its data rows 31\."):
        describe_data(real, own_mock=own_mock)


@pytest.mark.parametrize(
    ("columns", "row_count"),
    [(["name", "diagnosis"], 5), (["number", "diagnosis"], 5), (["diagnosis"], 100)],
)
def test_copied_rows_are_rejected_even_with_common_values(columns, row_count):
    real = make_patient_frame()[columns]
    with pytest.raises(DatasiteError, match="repeats real rows"):
        describe_data(real, own_mock=real[:row_count])


def test_real_names_with_synthetic_values_are_rejected():
    real = make_patient_frame()
    with pytest.raises(DatasiteError, match="real values of 'name'"):
        describe_data(real, own_mock=make_patient_frame(seed=1).assign(name=real["name"]))


def test_owner_mock_with_real_image_is_rejected():
    real, synthetic = np.random.default_rng(0).random((2, 30, 4, 4))
    assert describe_data({"x": real}, own_mock={"x": synthetic}).own_mock
    synthetic[2] = real[9]
    with pytest.raises(DatasiteError, match=r"data rows 3\."):
        describe_data({"x": real}, own_mock={"x": synthetic.astype("float32")})


@pytest.mark.parametrize(
    "own_mock",
    [make_patient_frame(seed=1).drop(columns="age"), make_patient_frame(seed=1).assign(age="old")],
)
def test_owner_mock_must_match_columns_and_dtypes(own_mock):
    with pytest.raises(DatasiteError, match="age"):
        describe_data(make_patient_frame(), own_mock=own_mock)


def test_owner_mock_is_served_with_missing_values_added(federation, tmp_path):
    real, own_mock = make_patient_frame(), make_patient_frame(30, seed=1)
    real.loc[3, ["age", "diagnosis"]] = None
    for name, frame in (("real", real), ("own", own_mock)):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    arguments = ["data", "add", "mocked", tmp_path / "real.csv", "--mock", tmp_path / "own.csv"]
    output = run_owner_command(federation.homes["a"], *arguments, stdin="n\n", ok=False)
    assert "angina, asthma" in output and "missing values in age and diagnosis" in output
    assert "mocked" not in federation.sites["a"].datasets
    run_owner_command(federation.homes["a"], *arguments, "--yes")
    served = federation.sites["a"].datasets["mocked"].mock
    assert served["name"].tolist() == own_mock["name"].tolist()
    assert served.isna().sum().tolist() == [0, 0, 1, 0, 1]
