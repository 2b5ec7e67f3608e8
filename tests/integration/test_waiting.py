"""A round waits for a slow, unresponsive or disconnected site, and counts it once."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from datasite import Contribution
from researcher import StudyError
from researcher.coordinator import readiness
from support.cluster import wait_until
from support.faults import (
    StderrCapture,
    digit_job,
    find_workers,
    freeze_site,
    get_round_attempts,
    has_ended,
    reopen_through_faulty_proxy,
    restart_site,
    sleep_job,
    stop_site,
)

CALLS = []
NO_DELAY = {"seconds": np.zeros(3)}
LARGE_ARGUMENTS = {"params": np.zeros(500_000, np.int64)}


def add_site_digit(data, params):
    return Contribution(sum=params + 10 ** int(data["site"].iloc[0]))


def exit_main_thread(data):
    """In round 2, make site b's worker resemble a killed process whose pipes are still open."""
    CALLS.append(None)
    if len(CALLS) == 2 and data["site"].iloc[0] == 1:
        threading.Thread(target=time.sleep, args=[60]).start()
        ctypes.CDLL(None).pthread_exit(None)
    return Contribution(sum=1)


@pytest.fixture
def read_stderr(capsys, monkeypatch):
    monkeypatch.setattr("researcher.client.study.QUIET_SECONDS", 0)
    return StderrCapture(capsys)


def test_slow_site_is_awaited_reported_and_counted(federation, read_stderr):
    study = federation.approved(sleep_job, example=NO_DELAY, retries=0)
    total = study.round(seconds=np.array([0, 3.0, 0]))
    assert (total.sum, total.sites) == (111, ["a", "b", "c"])
    assert "Waiting for b.\n" in read_stderr()


def test_site_restart_while_awaiting_frozen_site_costs_no_retry(
    federation, read_stderr, monkeypatch
):
    monkeypatch.setattr(readiness, "_MAX_READY_AGE_SECONDS", 0.5)
    study = federation.approved(digit_job, retries=0)
    with ThreadPoolExecutor() as pool:
        with freeze_site(federation, "b"):
            total = pool.submit(study.round, timeout=60)
            wait_until(lambda: "Waiting for b.\n" in read_stderr())
            restart_site(federation, "c")  # after it reported ready
        assert total.result().sum == 111
    assert [len(get_round_attempts(federation, site, study)) for site in "abc"] == [1, 1, 1]


def test_waiting_for_stopped_site_costs_no_retry(federation, read_stderr):
    study = federation.approved(digit_job, retries=0)
    reopened = federation.sites.study(study.id)
    with ThreadPoolExecutor() as pool:
        with stop_site(federation, "c"):
            total = pool.submit(study.round, timeout=60)
            rounds_left = pool.submit(lambda: reopened.rounds_left)
            wait_until(lambda: read_stderr().count("Waiting for c (unreachable).") == 2)
            assert not get_round_attempts(federation, "a", study)
        assert total.result().sum == 111
        assert rounds_left.result() in (0, 1)


def test_timeout_bounds_each_wait_and_names_site(federation):
    study = federation.approved(digit_job, retries=0)
    with freeze_site(federation, "b"):
        with pytest.raises(StudyError, match=r"After 1 s the round still waits for b\. Completed"):
            study.round(timeout=1)
        with pytest.raises(StudyError, match=r"still waits for b \(unreachable\)"):
            study.wait_for_approval(timeout=0)
    for invalid_timeout in ("5", -1, float("nan")):
        with pytest.raises(StudyError, match="Pass a number of seconds"):
            study.round(timeout=invalid_timeout)
    assert study.round().sum == 111


@pytest.mark.parametrize("from_site", [True, False])
def test_upload_interrupted_midway_is_counted_once(federation, read_stderr, from_site):
    study = federation.approved(add_site_digit, example=LARGE_ARGUMENTS, retries=1)
    with reopen_through_faulty_proxy(
        federation, study, "b", from_site=from_site, after=1_200_000, cuts=1
    ) as reopened:
        assert set(reopened.round(**LARGE_ARGUMENTS).sum) == {111}
    notice = "The connection to b was lost in round 1. Running that round again costs a retry."
    assert notice in read_stderr()
    # A site records an attempt only after the inputs have arrived.
    assert len(get_round_attempts(federation, "b", study)) == 1 + from_site


def test_persistent_disconnects_do_not_exhaust_rounds(federation):
    study = federation.approved(add_site_digit, example=LARGE_ARGUMENTS, rounds=50)
    with (
        reopen_through_faulty_proxy(
            federation, study, "b", from_site=True, after=500_000, cuts=99
        ) as reopened,
        pytest.raises(StudyError, match="to b was lost in round 1, which has now failed 4 times"),
    ):
        reopened.round(**LARGE_ARGUMENTS)
    assert len(get_round_attempts(federation, "a", study)) == 4


@pytest.mark.parametrize("failure", ["worker killed", "daemon killed", "daemon stopped"])
def test_kill_during_job_costs_one_retry_and_leaves_no_worker(federation, failure):
    study = federation.approved(sleep_job, example=NO_DELAY, retries=1)
    before = find_workers(federation, "b")
    with ThreadPoolExecutor() as pool:
        total = pool.submit(study.round, seconds=np.array([0, 1.0, 0]), timeout=60)
        [worker] = wait_until(lambda: [w for w in find_workers(federation, "b") if w not in before])
        if failure == "worker killed":
            worker.kill()
        else:
            daemon = psutil.Process(federation.cluster.pid("b"))
            os.kill(daemon.pid, signal.SIGKILL if failure == "daemon killed" else signal.SIGTERM)
            wait_until(lambda: all(map(has_ended, [daemon, worker, *before])))
            restart_site(federation, "b")
        assert total.result().sum == 111
    assert [row.round for row in get_round_attempts(federation, "b", study)] == [1, 1]


def test_slowly_exiting_worker_is_reported_as_killed_not_crashed(federation):
    study = federation.approved(exit_main_thread, rounds=2, retries=1)
    before = find_workers(federation, "b")
    study.round()
    [worker] = [w for w in find_workers(federation, "b") if w not in before]
    with ThreadPoolExecutor() as pool:
        total = pool.submit(study.round, timeout=60)
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        time.sleep(0.3)
        worker.kill()
        assert total.result().sum == 3
    assert get_round_attempts(federation, "b", study)[1].outcome == "the job's process was killed"


def test_worker_killed_between_rounds_costs_no_retry(federation):
    study = federation.approved(digit_job, rounds=2, retries=0)
    study.round()
    for worker in find_workers(federation, "a"):
        worker.kill()
        wait_until(lambda worker=worker: has_ended(worker))
    assert study.round().sum == 111
