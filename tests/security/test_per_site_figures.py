"""Per-site counts are released only on request, and small counts are withheld."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datasite import Contribution
from datasite.data import frames
from datasite.data.dataset import prepare_dataset
from datasite.policy import per_site
from support.owner import expect_refusal, make_request, make_step, run_owner_command, submit_raw


def count_ill(data):
    return Contribution(sum={"ill": int(data["ill"].sum())})


def make_ward(ill_count, healthy_count=50):
    return pd.DataFrame({"ill": [1] * ill_count + [0] * healthy_count})


@pytest.mark.parametrize(
    ("counts", "rows", "withheld"),
    [
        ([10], 100, False),
        ([9], 100, True),
        ([-50], 100, True),
        ([100], 100, False),
        ([97], 100, True),  # the other three
        ([60, 57], 200, True),  # tested and positive
        ([50, 47], 100, True),  # men and women, and the rest
        ([100, 50, 47], 300, True),  # the same, beside their total
        ([[[25, 24], [26, 25]]], 100, False),
        ([[[25, 3], [47, 25]]], 100, True),
        ([[[25, 24], [23, 25]]], 100, True),  # three rows in no cell
        ([[97, 60]], 100, True),  # values in each column
        ([[80, 78, 40]], 100, True),  # still at risk after each year
        ([[60, 40], [57, 20]], 300, True),  # by age: all, and the treated
        ([[[20, 30], [40, 90]], [48, 100]], 400, True),  # a margin, nearly
        ([[2**62] * 4], 100, False),
    ],
)
def test_count_under_ten_is_detected_even_by_subtraction(counts, rows, withheld):
    assert per_site.reveals_small_count([np.array(count) for count in counts], rows, 10) == withheld


@given(st.lists(st.booleans(), min_size=3, max_size=9))
def test_total_minus_released_counts_still_covers_three_sites(withholding):
    site_count = len(withholding)
    table = sum(
        per_site.build_table([np.array([100 + index])], index, site_count, withhold)
        for index, withhold in enumerate(withholding)
    )
    released = {index for index in range(site_count) if table[index, 0] == 100 + index}
    assert not released & set(np.flatnonzero(withholding))
    assert site_count - len(released) >= 3 if any(withholding) else len(released) == site_count
    assert all(table[index, 0] >= 2**56 for index in set(range(site_count)) - released)


@given(st.lists(st.integers(1, 30), min_size=10, max_size=30))
def test_rows_that_pass_the_rule_always_belong_to_ten_people(visits):
    table = frames.frame_to_table(pd.DataFrame({"who": np.repeat(range(len(visits)), visits)}))
    min_rows = prepare_dataset(table, None, "who", 10).get_min_rows_for_people(10)
    assert min_rows == sum(sorted(visits)[-9:]) + 1


def test_per_site_counts_are_released_only_when_requested(federation):
    wards = {"a": make_ward(20), "b": make_ward(30), "c": make_ward(15)}
    assert federation.approved(count_ill, wards).round().per_site == {}
    total = federation.approved(count_ill, wards, per_site=["ill"]).round()
    assert total.per_site == {"ill": {"a": 20, "b": 30, "c": 15}}


@pytest.mark.parametrize("small", [make_ward(3), make_ward(50, healthy_count=3)])
def test_a_small_count_is_withheld_and_cannot_be_had_from_the_total(federation, small):
    wards = {"a": small, "b": make_ward(30), "c": make_ward(15), "d": make_ward(20)}
    study = federation.approved(count_ill, wards, per_site=["ill"])
    total = study.round()
    assert total.sum["ill"] == small["ill"].sum() + 65
    assert total.per_site["ill"] == {"a": None, "b": None, "c": None, "d": 20}
    owner_output = run_owner_command(federation.homes["a"], "requests", "output", study.id)
    assert f"sum['ill'] = {small['ill'].sum()}\n" in owner_output and "withheld" in owner_output


@pytest.mark.parametrize(("person", "expected"), [("", 40), ("who", None)])
def test_forty_rows_of_two_people_count_as_two(federation, person, expected):
    visits = make_ward(40, 200).assign(who=[0, 1] * 20 + list(range(2, 202)))
    study = federation.approved(
        count_ill, dict.fromkeys("abc", visits), person=person, per_site=["ill"]
    )
    assert study.round().per_site["ill"]["a"] == expected


def test_per_site_outputs_must_be_counts(federation):
    request = make_request(federation, federation.add(), steps=[make_step(per_site=["n"])])
    request.steps[0].output.sum.branch.children[0].tensor.dtype = "float64"
    with expect_refusal("Only counts"):
        submit_raw(federation, request)
