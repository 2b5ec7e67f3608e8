"""Secure aggregation through real daemons. In each site's data, the column `site` is 0, 1 or 2."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import researcher
from datasite import Contribution
from researcher import StudyError
from support.cluster import make_constant_table


def get_site_index(data):
    return int(data["site"].iloc[0])


def test_mean_of_negative_and_positive_values(federation):
    def job(data):
        return Contribution(mean=[-1.5, 0.0, 4.5][get_site_index(data)])

    total = federation.approved(job).round()
    assert (total.mean, total.weight) == (1.0, 3)
    assert type(total.mean) is float


def test_large_weights_at_many_sites_do_not_overflow():
    def job(data):
        mean = {"small": torch.full((10,), 2.5), "large": torch.full((50_000,), 2.5)}
        return Contribution(mean=mean, weight=len(data))

    tables = {f"site{n}": make_constant_table(60_000, x=1) for n in range(13)}
    with researcher.local_cluster(tables, "rows") as cluster:
        study = cluster.sites.submit(job, dataset="rows", purpose="A test")
        cluster.approve(study)
        total = study.round()
    assert total.weight == 13 * 60_000
    assert all((values == 2.5).all() for values in total.mean.values())


@pytest.mark.parametrize("repeats", [1, 1_000_000])
def test_large_and_small_values_in_one_tensor_keep_precision(federation, repeats):
    def job(data, repeats):
        return Contribution(mean=np.tile(np.float32([250, 60000, 1e-4]), repeats), weight=len(data))

    mean = federation.approved(job, example={"repeats": repeats}).round().mean
    np.testing.assert_allclose(mean, np.tile(np.float32([250, 60000, 1e-4]), repeats), rtol=2**-23)


def test_integer_sums_are_exact_beyond_float64(federation):
    def job(data):
        count = 1 if get_site_index(data) else 2**53 + 1
        return Contribution(sum={"scalar": count, "vector": np.full(5000, count)})

    total = federation.approved(job).round().sum
    assert type(total["scalar"]) is int
    assert total["scalar"] == 2**53 + 3
    assert total["vector"].tolist() == [2**53 + 3] * 5000


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_large_sum_does_not_reduce_precision_of_small_sum(federation, repeats):
    def job(data, repeats):
        return Contribution(sum=np.tile([1.234567891e17, 1.234567891e-10], repeats) * 3)

    total = federation.approved(job, example={"repeats": repeats}).round().sum
    expected = np.tile([1.234567891e17, 1.234567891e-10], repeats) * 9
    np.testing.assert_allclose(total, expected, rtol=1e-9)


@pytest.mark.parametrize("invalid_value", ["nan", "-inf", "1e300"])
def test_unrepresentable_value_error_names_site_and_tensor(federation, invalid_value):
    def job(data, params, invalid_value):
        is_invalid = get_site_index(data) == 1 and params[0] > 0
        return Contribution(mean={"layer": params + (float(invalid_value) if is_invalid else 1.0)})

    study = federation.approved(
        job, rounds=2, example={"params": np.zeros(3), "invalid_value": invalid_value}
    )
    valid_mean = study.round(params=np.zeros(3)).mean["layer"]
    with pytest.raises(StudyError, match=r"^b failed round 2: .* in mean\['layer'\]") as caught:
        study.round(params=valid_mean)
    assert "e+300" not in str(caught.value)
    assert valid_mean.tolist() == [1, 1, 1]


def test_zero_weight_is_ignored_and_negative_weight_fails(federation):
    def job(data, weights):
        return Contribution(
            mean=np.full(5000, 10.0 ** get_site_index(data)), weight=weights[get_site_index(data)]
        )

    study = federation.approved(job, rounds=3, example={"weights": np.ones(3)})
    np.testing.assert_allclose(study.round(weights=np.array([1.0, 3, 0])).mean, 7.75)
    with pytest.raises(StudyError, match="every site has weight 0"):
        study.round(weights=np.zeros(3))
    with pytest.raises(StudyError, match=r"^c failed .* weight that is negative"):
        study.round(weights=np.array([5.0, 5, -1]))


class EdgeCaseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.half_precision = nn.BatchNorm1d(4), nn.Linear(4, 4).bfloat16()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(4, 4)
        self.decoder.weight = self.encoder.weight
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("empty", torch.empty(0, 3))


def test_state_dict_round_trips(federation):
    def job(data, params):
        model = EdgeCaseModel()
        model.load_state_dict(params)
        model.norm.num_batches_tracked += 3 * get_site_index(data)
        return Contribution(mean=model.state_dict())

    initial_state = EdgeCaseModel().state_dict()
    mean = (
        federation.approved(job, example={"params": initial_state}).round(params=initial_state).mean
    )
    EdgeCaseModel().load_state_dict(mean, strict=True)
    torch.testing.assert_close(mean, initial_state | {"norm.num_batches_tracked": torch.tensor(3)})
    assert list(mean) == list(initial_state)


def test_key_order_is_ignored_and_shape_mismatch_fails(federation):
    def job(data, widths):
        parts = [("x", np.ones(widths[get_site_index(data)])), ("y", np.full(2, 5.0))]
        return Contribution(sum=dict(parts[:: -1 if get_site_index(data) == 1 else 1]))

    study = federation.approved(job, rounds=2, example={"widths": np.array([2, 2, 2])})
    total = study.round(widths=np.array([2, 2, 2])).sum
    assert (total["x"].tolist(), total["y"].tolist()) == ([3, 3], [15, 15])
    with pytest.raises(StudyError, match=r"^c failed .* layout, in sum\['x'\]"):
        study.round(widths=np.array([2, 2, 3]))


def test_200_megabyte_model_works_with_default_settings(federation):
    def job(data, params):
        return Contribution(mean=params + get_site_index(data) / 8, weight=len(data))

    params = torch.rand(50_000_000)
    mean = federation.approved(job, example={"params": params}).round(params=params).mean
    assert (mean - (params + 1 / 8)).abs().max() < 3e-7  # 1e-7, and float32's own rounding


def test_weighted_mean_equals_pooled_mean(federation):
    def job(data):
        return Contribution(mean=data.to_numpy().mean(axis=0), weight=len(data))

    rng = np.random.default_rng(0)
    tables = {
        site: pd.DataFrame(rng.normal(1e3, 50, (count, 3)), columns=[*"xyz"])
        for site, count in zip("abcd", [10, 300, 41, 77], strict=True)
    }
    mean = federation.approved(job, tables).round().mean
    np.testing.assert_allclose(mean, pd.concat(tables.values()).mean(), rtol=1e-14)


def test_array_dataset_keeps_shapes_and_dtypes(federation):
    def job(data):
        assert data["images"].dtype == np.uint8
        return Contribution(sum=data["images"].sum(axis=0, dtype=np.int64))

    images = np.random.default_rng(0).integers(0, 256, (3, 20, 4, 5), np.uint8)
    tables = {site: {"images": part} for site, part in zip("abc", images, strict=True)}
    assert (federation.approved(job, tables).round().sum == images.sum(axis=(0, 1))).all()
