"""Concurrent studies share a site's workers without starvation, and are isolated."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import researcher
from datasite import Contribution
from datasite.core.errors import DatasiteError
from datasite.daemon.rounds import IDLE_SECONDS, RoundHandler
from datasite.daemon.slots import WorkerSlots
from datasite.services import invites
from datasite.store import requests
from datasite.store.home import Home
from support.cluster import wait_until
from support.faults import digit_job, find_workers, has_ended

SEEN_MARKS = set()


def accumulate_marks(data, mark):
    SEEN_MARKS.add(int(mark[0]))
    return Contribution(sum={"marks": sum(SEEN_MARKS), "rows": len(data)})


@dataclass(eq=False)
class FakeStudy:
    researcher: str
    warm: bool = False

    def release_worker(self):
        self.warm = False


def run_studies(slots, studies, rounds):
    """Return the researchers in slot acquisition order, and the peak number of warm workers."""
    order, warm, held = [], [], set()

    async def run(study):
        for _ in range(rounds):
            async with slots.acquire_slot(study) as slot:
                assert slot not in held
                held.add(slot)
                study.warm = True
                order.append(study.researcher)
                warm.append(sum(other.warm for other in studies))
                await asyncio.sleep(0)
                held.remove(slot)

    async def run_all():
        await asyncio.wait_for(asyncio.gather(*map(run, studies)), 30)

    asyncio.run(run_all())
    return order, max(warm)


@pytest.mark.parametrize("limit", [1, 2, 4])
def test_researcher_with_many_studies_cannot_starve_another(limit):
    studies = [*(FakeStudy("greedy") for _ in range(20)), FakeStudy("ada")]
    order, warm = run_studies(WorkerSlots(lambda: limit), studies, 5)
    assert warm == limit
    assert order[: 5 * 2 * (limit + 1)].count("ada") == 5


def test_unreadable_settings_do_not_block_queued_studies():
    limits = [1, 1]

    def get_limit():
        if not limits:
            raise DatasiteError("The settings cannot be read.")
        return limits.pop()

    order, warm = run_studies(WorkerSlots(get_limit), [FakeStudy("ada"), FakeStudy("bob")], 2)
    assert (sorted(order), warm) == (["ada", "ada", "bob", "bob"], 1)


def test_studies_sharing_one_worker_slot_are_isolated(federation, tmp_path):
    for site in "abc":
        with Home(federation.homes[site]) as home:
            researcher.join(invites.create_invite(home, "second"), tmp_path)
    dataset, options = (
        federation.add(),
        {"purpose": "A test", "rounds": 5, "example": {"mark": np.ones(1)}},
    )
    with researcher.connect(tmp_path) as second_sites, federation.settings("abc", max_workers=1):
        second_sites.workers = federation.sites.workers
        clients = [federation.sites.only(*"abc"), second_sites]
        studies = [
            sites.submit(accumulate_marks, dataset=dataset, **options) for sites in clients * 2
        ]
        for study in studies:
            federation.cluster.approve(study)

        def run(study, mark):
            return [study.round(mark=np.full(1, mark), timeout=60).sum["marks"] for _ in range(4)]

        with ThreadPoolExecutor(4) as pool:
            mark_sums = list(pool.map(run, studies, [1.0, 10.0, 100.0, 1000.0]))
        assert mark_sums == [[3 * mark] * 4 for mark in (1, 10, 100, 1000)]
        assert [len(find_workers(federation, site)) for site in "abc"] == [1, 1, 1]
        assert {summary.id for summary in second_sites.studies()} == {studies[1].id, studies[3].id}


def test_worker_of_finished_or_withdrawn_study_is_released(federation):
    finished, withdrawn = (federation.approved(digit_job, rounds=2) for _ in range(2))
    before = find_workers(federation, "a")
    finished.round()
    withdrawn.round()
    study_workers = [worker for worker in find_workers(federation, "a") if worker not in before]
    assert len(study_workers) == 2
    finished.round()
    withdrawn.withdraw()
    wait_until(lambda: all(map(has_ended, study_workers)))


def test_idle_study_is_evicted(federation):
    study = federation.approved(digit_job)
    with Home(federation.homes["a"]) as home:
        with home.read() as db:
            stored = requests.find_by_prefix(db, study.id)
        handler = RoundHandler(home, federation.sites.workers(), confined=False)
        cached_study = handler._get_study(stored)
        handler._sweep_study(cached_study)
        assert handler._get_study(stored) is cached_study
        cached_study.last_used -= IDLE_SECONDS
        handler._sweep_study(cached_study)
        assert handler._get_study(stored) is not cached_study
        handler.close()
