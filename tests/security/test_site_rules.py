"""A site enforces its rules against a client that performs no validation."""

import secrets
import time

import pandas as pd
import pytest

from datasite import Contribution
from datasite_proto.v1 import site_pb2
from datasite_proto.v1.data_pb2 import Field
from datasite_proto.v1.request_pb2 import Member
from researcher import StudyError
from researcher.coordinator import event_loop
from support.cluster import make_constant_table
from support.owner import (
    expect_refusal,
    get_raw_status,
    join_new_researcher,
    make_request,
    make_step,
    run_owner_command,
    run_owner_json,
    submit_raw,
)


@pytest.fixture
def home(federation):
    return federation.homes["a"]


@pytest.fixture
def dataset(federation):
    return federation.add({"a": make_constant_table(x=1)})


@pytest.fixture
def approved(federation, home, dataset):
    submitted = submit_raw(federation, make_request(federation, dataset))
    run_owner_command(home, "requests", "approve", submitted.id, "--yes")
    federation.open_round("a", submitted).close()  # control: a round can be opened
    return submitted


def test_a_pending_or_denied_request_does_not_run(federation, home, dataset):
    submitted = submit_raw(federation, make_request(federation, dataset))
    with expect_refusal("still pending"):
        federation.open_round("a", submitted)
    run_owner_command(home, "requests", "deny", submitted.id, "--reason", "No ethics vote")
    with expect_refusal("denied. No ethics vote"):
        federation.open_round("a", submitted)
    assert "cannot be approved" in run_owner_command(
        home, "requests", "approve", submitted.id, "--yes", ok=False
    )


def test_aggregation_requires_three_distinct_sites(federation, dataset):
    with expect_refusal("at least 3 sites"):
        submit_raw(federation, make_request(federation, dataset, "ab"))
    duplicated = make_request(federation, dataset, "abb")
    duplicated.roster[2].name = "c"
    with expect_refusal("each once"):
        submit_raw(federation, duplicated)


def test_owner_can_raise_min_sites_but_not_lower_it(federation, home, dataset):
    pending = submit_raw(federation, make_request(federation, dataset))
    with federation.settings("a", min_sites=4):
        with expect_refusal("at least 4 sites"):
            submit_raw(federation, make_request(federation, dataset))
        assert "at least 4 sites" in run_owner_command(
            home, "requests", "approve", pending.id, "--yes", ok=False
        )
    with federation.settings("a", min_sites=2):
        assert "at least 3" in run_owner_command(
            home, "requests", "approve", pending.id, "--yes", ok=False
        )


@pytest.mark.parametrize("names", [("mine", "mine too"), ("b", "c")])
def test_sites_that_the_researcher_runs_cannot_be_approved(federation, home, dataset, names):
    request = make_request(federation, dataset, "a")
    request.roster.extend(Member(name=n, identity=secrets.token_bytes(32)) for n in names)
    submitted = submit_raw(federation, request)
    for options in ([], ["--yes"], ["--yes", "--expose", ",".join(names)]):
        output = run_owner_command(
            home, "requests", "approve", submitted.id, *options, "--yes", ok=False
        )
        assert f"not pinned {' and '.join(names)}" in output
    with expect_refusal("still pending"):
        federation.open_round("a", submitted)


def test_a_second_roster_needs_an_override_that_names_the_exposed_site(federation, home, dataset):
    first, second = (
        submit_raw(federation, make_request(federation, dataset, sites))
        for sites in ("abcd", "abc")
    )
    run_owner_command(home, "requests", "approve", first.id, "--yes")
    for options in ([], ["--expose", "c"], ["--expose", "c,d"]):
        output = run_owner_command(
            home, "requests", "approve", second.id, "--yes", *options, ok=False
        )
        assert "statistics of d." in output and "--expose d" in output
    with expect_refusal("still pending"):
        federation.open_round("a", second)
    run_owner_command(home, "requests", "approve", second.id, "--expose", "d", "--yes")
    assert get_raw_status(federation, second).status == "approved"
    assert run_owner_json(home, "log")[-1]["details"]["exposes"] == ["d"]
    third = submit_raw(
        federation, make_request(federation, dataset, "abc")
    )  # an override covers one request
    run_owner_command(home, "requests", "approve", third.id, "--yes", ok=False)
    run_owner_command(
        home,
        "requests",
        "approve",
        submit_raw(federation, make_request(federation, dataset, "dcba")).id,
        "--yes",
    )


def test_roster_persists_after_revocation_removal_and_change_of_researcher(
    federation, home, dataset, approved
):
    run_owner_command(home, "requests", "revoke", approved.id)
    run_owner_command(home, "data", "remove", dataset, "--yes")
    federation.add({"a": make_constant_table(x=2)}, dataset.upper())
    larger_request = make_request(federation, dataset.upper(), "abcd", "colleague")
    submitted = submit_raw(federation, larger_request, join_new_researcher(federation, "colleague"))
    assert "statistics of d." in run_owner_command(
        home, "requests", "approve", submitted.id, "--yes", ok=False
    )


def test_an_approval_does_not_cover_replaced_data(federation, home, dataset, approved):
    pending = submit_raw(federation, make_request(federation, dataset))
    federation.add({"a": make_constant_table(x=2)}, dataset)
    with expect_refusal("outdated. The owner replaced the data"):
        federation.open_round("a", approved)
    assert "outdated" in run_owner_command(
        home, "requests", "approve", pending.id, "--yes", ok=False
    )
    with expect_refusal("data has changed"):
        submit_raw(federation, make_request(federation, dataset))


def test_cached_worker_stops_after_data_is_replaced(federation):
    study = federation.approved(lambda data: Contribution(sum={"n": len(data)}), rounds=2)
    assert study.round().sum["n"] == 36
    federation.add({"a": make_constant_table(20, site=0)}, study.request.message.dataset)
    with pytest.raises(StudyError, match="replaced the data"):
        study.round()


def test_dataset_version_is_not_reused_after_removal(federation, home, dataset):
    old = make_request(federation, dataset)
    run_owner_command(home, "data", "remove", dataset, "--yes")
    federation.add({"a": make_constant_table(x=2)}, dataset)
    with expect_refusal("data has changed"):
        submit_raw(federation, old)


@pytest.mark.parametrize(
    ("table", "person", "columns"),
    [
        (make_constant_table(9, x=1), "", ["x"]),
        (pd.DataFrame({"who": [1, 2] * 20, "x": 1}), "who", ["x"]),
        (pd.DataFrame({"y": 1, "x": [1.0] * 9 + [None] * 40}), "", ["x"]),
        (pd.DataFrame({"who": range(49), "x": [1.0] * 9 + [None] * 40}), "who", ["who", "x"]),
    ],
)
def test_job_with_fewer_than_ten_people_is_rejected(federation, table, person, columns):
    dataset = federation.add({"a": table}, person=person)
    fields = [Field(name=name, dtype=table[name].dtype.name) for name in columns]
    with expect_refusal("fewer than 10 people"):
        submit_raw(federation, make_request(federation, dataset, columns=fields))


def test_job_with_exactly_ten_people_is_accepted(federation):
    assert (
        submit_raw(
            federation,
            make_request(federation, federation.add({"a": make_constant_table(10, x=1)})),
        ).status
        == "pending"
    )


@pytest.mark.parametrize("field", [Field(name="age", dtype="int64"), Field(name="x", dtype="int8")])
def test_missing_or_narrowed_column_is_reported(federation, dataset, field):
    with expect_refusal(f"another type: {field.name}"):
        submit_raw(federation, make_request(federation, dataset, columns=[field]))


def test_request_naming_another_researcher_is_rejected(federation, dataset):
    with expect_refusal("does not name this site and you"):
        submit_raw(federation, make_request(federation, dataset, researcher="a professor"))


def test_approval_days_overrides_the_requested_expiry(federation, home, dataset):
    submitted = submit_raw(
        federation, make_request(federation, dataset, expires=int(time.time()) + 10**9)
    )
    with federation.settings("a", approval_days=0):
        run_owner_command(home, "requests", "approve", submitted.id, "--yes")
    with expect_refusal("expired"):
        federation.open_round("a", submitted)
    assert "expired" in run_owner_command(home, "requests", "retries", submitted.id, 1, ok=False)
    with expect_refusal("already expired"):
        submit_raw(federation, make_request(federation, dataset, expires=int(time.time()) - 1))


@pytest.mark.parametrize(("requested_days", "expected_days"), [(3000, 90), (2, 2)])
def test_approval_lasts_ninety_days_at_most(
    federation, home, dataset, requested_days, expected_days
):
    submitted = submit_raw(
        federation,
        make_request(federation, dataset, expires=int(time.time()) + requested_days * 86400),
    )
    run_owner_command(home, "requests", "approve", submitted.id, "--yes")
    [listed] = [r for r in run_owner_json(home, "requests", "list") if r["id"] == submitted.id]
    assert round((listed["expires"] - time.time()) / 86400) == expected_days


def test_request_and_tensor_size_limits_are_enforced(federation, dataset):
    with federation.settings("a", request_mb=0.01), expect_refusal("limit of 0.01 MB"):
        submit_raw(federation, make_request(federation, dataset, source="#" * 11_000))
    with expect_refusal("over 500,000 characters"):
        submit_raw(federation, make_request(federation, dataset, source="#" * 500_001))
    with expect_refusal("limit of 2 GB"):
        submit_raw(federation, make_request(federation, dataset, steps=[make_step(shape=[2**30])]))


def test_each_researcher_has_a_limit_of_pending_and_daily_requests(federation, dataset):
    limited_metadata, other_metadata = (
        join_new_researcher(federation, "eager"),
        join_new_researcher(federation, "other"),
    )

    def submit_request():
        return submit_raw(
            federation, make_request(federation, dataset, researcher="eager"), limited_metadata
        )

    with federation.settings("a", pending_requests=2, daily_requests=3):
        submitted = [submit_request(), submit_request()]
        with expect_refusal("2 requests waiting"):
            submit_request()
        submit_raw(
            federation, make_request(federation, dataset, researcher="other"), other_metadata
        )
        for item in submitted:
            federation.call("a", "Withdraw", site_pb2.RequestId(id=item.id), limited_metadata)
        submit_request()
        with expect_refusal("3 requests a day"):
            submit_request()


def test_resubmitting_a_revoked_request_does_not_reactivate_it(federation, home, dataset):
    request = make_request(federation, dataset)
    submitted = submit_raw(federation, request)
    run_owner_command(home, "requests", "approve", submitted.id, "--yes")
    run_owner_command(home, "requests", "revoke", submitted.id, "--reason", "Consent withdrawn")
    assert submit_raw(federation, request).status == "revoked"
    with expect_refusal("revoked. Consent withdrawn"):
        federation.open_round("a", submitted)


def test_round_opened_before_a_revocation_does_not_start(federation, home):
    study = federation.approved(lambda data: Contribution(sum={"n": len(data)}))
    streams = [federation.open_round(site, study) for site in "abc"]
    run_owner_command(home, "requests", "revoke", study.id)
    streams[0].send(go=site_pb2.Go(number=1, round=1, keys=[item.ready.key for item in streams]))
    with expect_refusal("revoked"):
        streams[0].receive()
    for item in streams:
        item.close()
    assert run_owner_json(home, "requests", "output", study.id) == []


def test_removing_a_researcher_ends_their_access_and_requests(federation, home, dataset):
    metadata = join_new_researcher(federation, "leaver")
    submitted = [
        submit_raw(federation, make_request(federation, dataset, researcher="leaver"), metadata)
        for _ in range(2)
    ]
    run_owner_command(home, "requests", "approve", submitted[0].id, "--yes")
    run_owner_command(home, "researchers", "remove", "leaver", ok=False, stdin="n\n")
    assert federation.call("a", "ListRequests", site_pb2.Nothing(), metadata)
    run_owner_command(home, "researchers", "remove", "leaver", "--yes")

    async def start_round():  # only read: a write could race with the refusal and hide it
        await federation.sites["a"].connection.stub.Round(metadata=metadata, timeout=60).read()

    with expect_refusal("does not know you"):
        event_loop.run_blocking(start_round())
    statuses = federation.call(
        "a", "ListRequests", site_pb2.Nothing(), join_new_researcher(federation, "leaver")
    )
    assert [item.status for item in statuses] == ["revoked", "denied"]


def test_unpinning_a_partner_revokes_the_approvals_that_name_it(federation, home, dataset):
    card = run_owner_command(federation.homes["d"], "card").split()[0]
    submitted = submit_raw(federation, make_request(federation, dataset, "abd"))
    run_owner_command(home, "requests", "approve", submitted.id, "--yes")
    run_owner_command(home, "peers", "remove", "d")
    run_owner_command(home, "peers", "add", card)
    with expect_refusal("d is no longer a partner"):
        federation.open_round("a", submitted)
