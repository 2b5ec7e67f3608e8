"""Accuracy, overflow handling and share size of secure aggregation."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datasite_crypto
from datasite_crypto import DTYPES
from support.aggregation import add_shares, aggregate_securely, prepare_shares

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [name for name in DTYPES if name not in FLOATS]
SHAPES = st.sampled_from([(), (0,), (3, 0), (1,), (7, 5), (4096,), (4097,), (3, 50, 60)])
WEIGHTS = st.lists(
    st.one_of(st.integers(0, 100_000), st.floats(1e-6, 1e6)), min_size=3, max_size=9
).filter(any)


def compute_exact(arrays, weights, averaged, index):
    """Return one element of the expected result, in rational arithmetic."""
    column = [Fraction(array.reshape(-1)[index : index + 1].tolist()[0]) for array in arrays]
    if not averaged:
        return sum(column)
    weights = [Fraction(weight) for weight in weights]
    return sum(w * x for w, x in zip(weights, column, strict=True)) / sum(weights)


def sample_indices(array):
    return sorted({*range(0, array.size, 211), *range(array.size)[-1:]})


@given(
    st.lists(st.tuples(SHAPES, st.sampled_from(FLOATS), st.integers(-20, 20)), max_size=4),
    WEIGHTS,
    st.booleans(),
    st.integers(0, 2**32),
)
def test_float_totals_are_within_the_stated_error(specs, weights, averaged, seed):
    rng = np.random.default_rng(seed)

    def generate_array(shape, dtype, exponent):
        scale = 10.0 ** (min(exponent, 3) if dtype == "float16" else exponent)
        spread = 10.0 ** rng.integers(-6, 1, shape)
        return np.asarray(rng.uniform(-scale, scale, shape) * spread).astype(DTYPES[dtype])

    values = [[generate_array(*spec) for spec in specs] for _ in weights]
    totals = aggregate_securely(values, weights=weights, averaged=averaged)
    for total, arrays in zip(totals, zip(*values, strict=True), strict=True):
        assert (total.shape, total.dtype) == (arrays[0].shape, arrays[0].dtype)
        info = ml_dtypes.finfo(total.dtype)
        for index in sample_indices(total):
            expected = compute_exact(arrays, weights, averaged, index)
            products = compute_exact([np.abs(array) for array in arrays], weights, averaged, index)
            tolerance = (
                (1e-15 if total.dtype == np.float64 else 1e-7)
                + float(products) * 2**-50
                + float(abs(expected)) * float(info.eps)
                + float(info.smallest_subnormal)
            )
            assert abs(Fraction(float(total.reshape(-1)[index])) - expected) <= tolerance


@given(SHAPES, st.sampled_from(INTEGERS), WEIGHTS, st.booleans(), st.integers(0, 60))
def test_integer_sums_are_exact_and_means_are_nearest(shape, dtype, weights, averaged, shift):
    rng = np.random.default_rng(shift)
    averaged = averaged or dtype == "bool"
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    headroom = 1 if averaged else len(weights) + 1
    low, high = -(-low // headroom >> shift), max(1, high // headroom >> shift)
    arrays = [rng.integers(low, high, shape, dtype, endpoint=True) for _ in weights]
    [total] = aggregate_securely([[a] for a in arrays], weights=weights, averaged=averaged)
    assert (total.shape, total.dtype) == (shape, dtype)
    for index in sample_indices(total):
        error = abs(int(total.reshape(-1)[index]) - compute_exact(arrays, weights, averaged, index))
        assert error <= (0.5 + 1e-7 if averaged else 0)


def test_tensors_spanning_chunks_are_aggregated_in_all_three_rings():
    rng = np.random.default_rng(0)
    kinds = [("float32", 1), ("float64", 1), ("float64", 1e18), ("float32", 1e5)]
    sizes = [32_767, 131_072, 5000, 262_144, 40_001]
    values = [
        [(rng.random(size) * scale).astype(dtype) for size in sizes for dtype, scale in kinds]
        for _ in range(3)
    ]
    for total, arrays in zip(aggregate_securely(values), zip(*values, strict=True), strict=True):
        expected = np.sum(arrays, axis=0, dtype=np.float64)
        np.testing.assert_allclose(total, expected, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_huge_and_tiny_float64_values_share_a_tensor(repeats):
    values = np.tile([1.1e18, 1.1e-9], repeats)
    [total] = aggregate_securely([[values]] * 3)
    np.testing.assert_allclose(total, 3 * values, rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "scale", "width"),
    [("float32", 1, 4), ("float32", 6e4, 8), ("float64", 1, 8), ("int64", 1000, 4)],
)
def test_large_tensor_uses_narrowest_accurate_ring(dtype, scale, width):
    aggregator, shares = prepare_shares([[np.full(10_000, scale, dtype)]] * 4)
    add_shares(aggregator.first, [site.iter_first_share() for site in shares])
    assert (
        sum(map(len, shares[0].iter_second_share(aggregator.compute_bounds())))
        == 32 + 10_000 * width
    )


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize(
    ("value", "dtype"), [(100, "uint8"), (True, "bool"), (2**62, "int64"), (3e4, "float16")]
)
def test_a_total_that_does_not_fit_its_dtype_is_an_error(value, dtype, size):
    with pytest.raises(datasite_crypto.DtypeOverflowError, match=f"t0 does not fit {dtype}"):
        aggregate_securely([[np.full(size, value, dtype)]] * 3)


@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("invalid", [np.nan, np.inf, -np.inf])
def test_non_finite_value_is_rejected(invalid, dtype, size):
    values = np.zeros(size, DTYPES[dtype])
    values[-1] = invalid
    with pytest.raises(datasite_crypto.UnrepresentableError, match="t0"):
        aggregate_securely([[values]] * 3)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, 1e-30, 1e30])
def test_invalid_weight_is_rejected(weight):
    with pytest.raises(datasite_crypto.InvalidWeightError):
        aggregate_securely([[np.ones(1)]] * 3, weights=[1, 1, weight], averaged=True)


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=20), st.integers(2, 8))
def test_shares_of_secrets_add_up_to_shares_of_their_sum(numbers, parties):
    split = [datasite_crypto.share(datasite_crypto.encode(number), parties) for number in numbers]
    party_totals = [datasite_crypto.reconstruct(shares) for shares in zip(*split, strict=True)]
    total = datasite_crypto.decode(datasite_crypto.reconstruct(party_totals))
    assert total == pytest.approx(float(sum(map(Fraction, numbers))), rel=1e-15, abs=1e-37)


def test_plain_sharing_keeps_integers_exact_and_hides_them():
    secret = datasite_crypto.encode([[2**53 + 1, -7]])
    shares = datasite_crypto.share(secret, 3)
    assert datasite_crypto.decode(datasite_crypto.reconstruct(shares)).tolist() == [[2**53 + 1, -7]]
    assert len({secret.packed, *(s.packed for s in shares + datasite_crypto.share(secret, 3))}) == 7


@pytest.mark.parametrize(("values", "tensors"), [(20_000, 10), (100_000, 300), (943_000, 600)])
def test_share_overhead_is_small_for_many_small_tensors(values, tensors):
    vectors = np.random.default_rng(0).uniform(-1, 1, (4, values)).astype(np.float32)
    aggregator, shares = prepare_shares(
        [np.array_split(v, tensors) for v in vectors], averaged=True
    )
    add_shares(aggregator.first, first_shares := [list(site.iter_first_share()) for site in shares])
    bounds = aggregator.compute_bounds()
    add_shares(
        aggregator.second,
        second_shares := [list(site.iter_second_share(bounds)) for site in shares],
    )
    assert sum(map(len, first_shares[0] + second_shares[0])) < 1.04 * vectors[0].nbytes
    expected = vectors.mean(axis=0, dtype=np.float64)
    assert np.abs(np.concatenate(aggregator.decode_result()[0]) - expected).max() < 1e-7


def test_small_tensor_keeps_full_precision_alongside_large_tensor():
    small = np.array([1, 1e-20], np.float32)
    totals = aggregate_securely([[small, np.ones(100_000, np.float32)]] * 3, averaged=True)
    assert totals[0].tolist() == small.tolist()
