"""A round omits a site only if the owners approved `min_sites`, and always reports it."""

import contextlib
import runpy
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from datasite import Contribution
from datasite.request.status import Status
from datasite.services import decisions
from datasite.store.home import Home
from datasite_crypto import Aggregator, MaskMismatchError
from datasite_proto.v1 import site_pb2 as pb
from researcher import Linear, StudyError, Training
from researcher.coordinator import event_loop, readiness
from researcher.coordinator.rounds import RoundCall
from support.cluster import wait_until
from support.faults import (
    FOUR_SITE_TABLES,
    digit_job,
    freeze_site,
    get_round_attempts,
    reopen_through_faulty_proxy,
    sleep_job,
    stop_site,
)
from support.manual import ROOT
from support.owner import collapse_whitespace, run_owner_command


def large_sum_job(data):
    return Contribution(sum=np.full(500_000, 10 ** int(data["site"].iloc[0])))


def row_count_job(data):
    return Contribution(sum={"rows": np.array([len(data)])})


@pytest.fixture(autouse=True)
def short_ready_timeout(monkeypatch):
    monkeypatch.setattr(readiness, "READY_TIMEOUT_SECONDS", 0.3)


@contextlib.contextmanager
def open_raw_rounds(federation, study):
    streams = {site: federation.open_round(site, study) for site in "abcd"}
    try:
        yield streams
    finally:
        for stream in streams.values():
            stream.close()


def request_share(streams, site, participants, number):
    keys = [streams[name].ready.key for name in participants]
    approvals = [
        stream.ready.approval for name, stream in streams.items() if name not in participants
    ]
    streams[site].send(go=pb.Go(number=number, round=1, keys=keys, approvals=approvals))
    return streams[site].receive().share


@pytest.mark.parametrize("outage", [stop_site, freeze_site])
def test_missing_site_is_reported_costs_no_retry_and_rejoins(federation, capsys, outage):
    study = federation.approved(digit_job, FOUR_SITE_TABLES, rounds=4, retries=0, min_sites=3)
    totals = [study.round()]
    with outage(federation, "b"):
        totals += [study.round(), study.round()]
    totals.append(study.round())
    assert [total.sum for total in totals] == [1111, 1101, 1101, 1111]
    assert ["".join(total.sites) for total in totals] == ["abcd", "acd", "acd", "abcd"]
    stderr = capsys.readouterr().err
    assert stderr.count("continued without") == 1
    assert "Round 2 continued without b, as min_sites allows. b " in stderr
    assert "b took part again in round 4." in stderr
    assert federation.sites.study(study.id).rounds_left == 0


def test_no_site_is_omitted_without_min_sites_or_below_it(federation):
    full_study, quorum_study = (
        federation.approved(digit_job, FOUR_SITE_TABLES, min_sites=min_sites)
        for min_sites in (None, 3)
    )
    with stop_site(federation, "d"):
        with pytest.raises(StudyError, match=r"still waits for d \(unreachable\)"):
            full_study.round(timeout=0.8)
        with (
            stop_site(federation, "c"),
            pytest.raises(StudyError, match=r"waits for c \(unreachable\) and d"),
        ):
            quorum_study.round(timeout=0.8)
    assert not get_round_attempts(federation, "a", full_study)
    assert not get_round_attempts(federation, "a", quorum_study)


def test_site_lost_during_job_costs_one_retry(federation):
    study = federation.approved(
        sleep_job, FOUR_SITE_TABLES, example={"seconds": np.zeros(4)}, min_sites=3, retries=1
    )
    with ThreadPoolExecutor() as pool:
        total = pool.submit(study.round, seconds=np.array([0, 0, 0, 60.0]), timeout=50)
        wait_until(lambda: all(get_round_attempts(federation, site, study) for site in "abcd"))
        with stop_site(federation, "d"):
            assert (total.result().sum, total.result().sites) == (111, ["a", "b", "c"])
    assert len(get_round_attempts(federation, "a", study)) == 2


def test_site_that_disconnects_repeatedly_is_omitted(federation, capsys):
    study = federation.approved(large_sum_job, FOUR_SITE_TABLES, min_sites=3)
    with reopen_through_faulty_proxy(
        federation, study, "a", from_site=True, after=500_000, cuts=99
    ) as reopened:
        assert set(reopened.round().sum) == {1110}
    assert "a disconnected from this round 2 times" in capsys.readouterr().err


def test_revoking_site_is_omitted_and_per_site_counts_keep_site_names(federation, capsys):
    tables = {
        site: FOUR_SITE_TABLES[site].sample(20 + n, replace=True) for n, site in enumerate("abcd")
    }
    study = federation.approved(row_count_job, tables, min_sites=3, per_site=["rows"], rounds=2)
    study.round()
    with Home(federation.homes["b"]) as home:
        decisions.end_request(home, study.id, Status.REVOKED, "Consent withdrawn.")
    study.wait_for_approval(timeout=0)
    counts = study.round().per_site["rows"]
    assert {site: int(rows[0]) for site, rows in counts.items()} == {"a": 20, "c": 22, "d": 23}
    assert "Consent withdrawn." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("min_sites", "site_sets"), [(3, ["a", "ab", "abb", "abbc", "bcd"]), (None, ["abc", "abcc"])]
)
def test_site_checks_key_set_size_and_its_own_membership(federation, min_sites, site_sets):
    study = federation.approved(digit_job, FOUR_SITE_TABLES, min_sites=min_sites)
    for number, participants in enumerate(site_sets, 1):
        with (
            open_raw_rounds(federation, study) as streams,
            pytest.raises(grpc.RpcError, match="study key"),
        ):
            request_share(streams, "a", participants, number)
    assert not get_round_attempts(federation, "a", study)


def test_inconsistent_key_sets_raise_mask_mismatch(federation):
    study = federation.approved(digit_job, FOUR_SITE_TABLES, min_sites=3)

    def aggregate_shares(site_sets, number):
        aggregator = Aggregator(study.request.steps[0].get_layout(3))
        aggregator.begin_round()
        with open_raw_rounds(federation, study) as streams:
            for site, participants in zip("abc", site_sets, strict=True):
                aggregator.first.add_chunks(
                    site, request_share(streams, site, participants, number)
                )
        aggregator.compute_bounds()
        return aggregator.decode_result()[0]

    assert aggregate_shares(["abc", "cab", "bca"], 1) == [111]
    with pytest.raises(MaskMismatchError):
        aggregate_shares(["abc", "abc", "abcd"], 2)


def submit_again_and_approve_at_abc(federation):
    first = federation.approved(digit_job, FOUR_SITE_TABLES)
    assert first.round().sum == 1111
    dataset = first.request.message.dataset
    second = federation.sites.submit(digit_job, dataset=dataset, purpose="Again", min_sites=3)
    federation.cluster.approve(second, "abc")
    return first, second


@pytest.mark.parametrize("decisions_at_d", [[], ["deny"], ["approve", "revoke"]])
def test_no_subset_runs_until_every_site_has_approved(federation, decisions_at_d):
    _, study = submit_again_and_approve_at_abc(federation)
    for decision in decisions_at_d:
        option = "--yes" if decision == "approve" else "--reason=No"
        run_owner_command(federation.homes["d"], "requests", decision, study.id, option)
        study.status()
    with pytest.raises(StudyError, match=r"d: (denied|revoked)|still waits for d"):
        study.wait_for_approval(timeout=0)
    with pytest.raises(StudyError, match=r"^d refused.*confirmed its owner's approval"):
        study.round()
    assert not any(get_round_attempts(federation, site, study) for site in "abcd")


def test_round_waits_for_site_with_unconfirmed_approval(federation):
    _, study = submit_again_and_approve_at_abc(federation)
    with stop_site(federation, "d"):
        with pytest.raises(StudyError, match=r"waits for d \(unreachable\)"):
            study.wait_for_approval(timeout=0)
        with pytest.raises(StudyError, match=r"waits for d \(unreachable\).*confirmed"):
            study.round(timeout=0.8)
    assert not get_round_attempts(federation, "a", study)


def test_confirmed_approval_persists_in_reopened_study(federation):
    study = federation.approved(digit_job, FOUR_SITE_TABLES, min_sites=3)
    with stop_site(federation, "d"):
        assert federation.sites.study(study.id).round().sum == 111


def test_modified_client_cannot_omit_unapproved_site(federation):
    first, study = submit_again_and_approve_at_abc(federation)

    def get_approval(site, request):
        return federation.call(site, "GetStatus", pb.RequestId(id=request.id))[0].approval

    def run_round_without_d(approvals, number):
        streams = [federation.open_round(site, study) for site in "abc"]
        keys = [stream.ready.key for stream in streams]
        try:
            streams[0].send(go=pb.Go(number=number, round=1, keys=keys, approvals=approvals))
            return streams[0].receive().share
        finally:
            for stream in streams:
                stream.close()

    assert get_approval("d", study) == b""
    forgeries = [[], [b""], [bytes(64)], [get_approval("d", first)], [get_approval("c", study)]]
    for number, approvals in enumerate(forgeries, 1):
        with pytest.raises(grpc.RpcError, match="only sites whose owners have approved"):
            run_round_without_d(approvals, number)
    assert not get_round_attempts(federation, "a", study)
    federation.cluster.approve(study, "d")
    assert run_round_without_d([get_approval("d", study)], 10)


def test_review_states_disclosure_risk_of_min_sites(federation):
    study = federation.submit(digit_job, FOUR_SITE_TABLES, min_sites=3)
    review = collapse_whitespace(
        run_owner_command(federation.homes["a"], "requests", "show", study.id)
    )
    assert "Any 2 or more of" in review
    assert "COULD WORK OUT your site's own statistics" in review
    with federation.settings("a", min_sites=4), pytest.raises(StudyError, match="at least 4 sites"):
        federation.submit(digit_job, FOUR_SITE_TABLES, min_sites=3)


def test_plan_history_records_sites_of_each_round(federation):
    patients = runpy.run_path(str(ROOT / "benchmarks/soak.py"))["make_patients"]
    tables = {site: patients(number, 80) for number, site in enumerate("abcd")}
    plan = Training("ill", model=Linear(), rounds=6, epochs=1)
    study = federation.approved(plan, tables, min_sites=3, retries=0)
    with contextlib.ExitStack() as outage:

        def callback(row):  # a round is reported once the next has run
            if row["round"] == 1:
                outage.enter_context(stop_site(federation, "d"))
            elif row["round"] == 3:
                outage.close()

        result = study.run(callback=callback, progress=False)
    participants = ["".join(sites) for sites in result.history["sites"]]
    assert participants == ["abcd", "abcd", "abc", "abc", "abcd", "abcd"]


def test_step_that_requires_same_sites_explains_why(federation):
    study = federation.approved(digit_job, FOUR_SITE_TABLES, rounds=2, min_sites=3)
    call = RoundCall(0, [], [], sites=list("abcd"))
    with (
        stop_site(federation, "d"),
        pytest.raises(StudyError, match="same sites, whatever min_sites allows"),
    ):
        event_loop.run_blocking(study._coordinator.run_round(call, timeout=0.5))
    assert get_round_attempts(federation, "a", study) == []
