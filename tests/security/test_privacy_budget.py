"""Enforcement of a dataset's privacy budget, and the ledger that records its spending."""

import json
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from datasite.core.errors import DatasiteError, RefusalError
from datasite.policy import allowance
from datasite.services import decisions
from datasite.store import requests
from datasite.store.home import Home
from datasite_proto.v1 import request_pb2 as pb
from researcher import Describe, Privacy, StudyError, Training
from support.cluster import wait_until
from support.faults import get_round_attempts
from support.manual import ROOT
from support.owner import (
    collapse_whitespace,
    expect_refusal,
    join_new_researcher,
    make_request,
    read_column,
    run_owner_command,
    run_owner_json,
    submit_raw,
)
from support.patients import make_patients, partition_rows

TABLES = partition_rows(make_patients(600)[["age", "ward", "ill"]])


class BudgetFixture:
    """A dataset at sites a, b and c, with helpers for its privacy budget at site a."""

    def __init__(self, federation, tables=TABLES, person=""):
        self.federation, self.home, self.name = (
            federation,
            federation.homes["a"],
            federation.add(tables, person=person),
        )

    def run_command(self, *options, **kwargs):
        return collapse_whitespace(
            run_owner_command(self.home, "data", "budget", self.name, *options, **kwargs)
        )

    def get_epsilon(self, category):
        return run_owner_json(self.home, "data", "budget", self.name)[category]["epsilon"]

    def submit(self, plan, **options):
        sites = self.federation.sites.only(*"abc")
        return sites.submit(plan, dataset=self.name, purpose="Learn of illness", **options)

    def submit_describe(self, epsilon, approved=True, **privacy):
        study = self.submit(Describe(["age"], privacy=Privacy(epsilon, **privacy)))
        if approved:
            self.federation.cluster.approve(study)
        return study

    def start_round(self, study, step=0):
        """Count a round as the daemon does, with no job to wait for."""
        with Home(self.home) as home, home.write() as db:
            record = requests.find_by_prefix(db, study.id)
            allowance.start_round(db, record, step, "a step", 1, record.last_number + 1)


@pytest.fixture
def budget(federation):
    return BudgetFixture(federation)


def test_a_study_is_reviewed_run_and_charged(budget):
    budget.run_command("--epsilon", 5, "--delta", 1e-5)
    study = budget.submit(Training("ill", rounds=4, privacy=Privacy(3), seed=1))
    review = collapse_whitespace(run_owner_command(budget.home, "requests", "show", study.id))
    assert "costs epsilon 3 and delta 1e-06" in review and "at most 20.1 times as likely" in review
    assert "Approving leaves epsilon 2 and delta 9e-06" in review
    budget.federation.cluster.approve(study)
    assert (budget.get_epsilon("set_aside"), budget.get_epsilon("spent")) == (3, 0)
    result = study.run(progress=False)
    assert result.privacy == Privacy(3) and result.table.equals(study.run(progress=False).table)
    assert {row.figures["weight"] for row in get_round_attempts(budget.federation, "a", study)} == {
        1
    }
    output = budget.run_command()
    assert "Spent epsilon 3 and delta 1e-06 Left epsilon 2 and delta 9e-06" in output
    assert f"{study.id[:8]} researcher 1 3 1e-06 row spent Learn of illness" in output
    assert "privacy spent" in run_owner_command(budget.home, "log")


def test_budget_rejects_overspending_non_private_plans_and_custom_code(budget):
    budget.run_command("--epsilon", 0.3)
    with pytest.raises(StudyError, match=r"costs epsilon 0.1 and delta 2e-05, but .* 1e-05 left"):
        budget.submit_describe(0.1, delta=2e-5)
    with pytest.raises(StudyError, match="nothing bounds what a plan without privacy"):
        budget.submit(Describe())
    with expect_refusal("nothing bounds what code of your own"):
        submit_raw(budget.federation, make_request(budget.federation, budget.name))
    for _ in range(3):
        budget.submit_describe(0.1)
    with pytest.raises(StudyError, match="has epsilon 0 and delta 7e-06 left"):
        budget.submit_describe(0.1)


def test_parallel_approvals_cannot_overspend(budget):
    budget.run_command("--epsilon", 2.5)
    studies = [budget.submit_describe(1, approved=False) for _ in range(6)]

    def try_approve(study):
        with Home(budget.home) as home:
            try:
                return bool(decisions.approve_request(home, study.id))
            except DatasiteError as error:
                assert "has epsilon 0.5" in str(error)
                return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(try_approve, studies)) == 2
    assert budget.get_epsilon("left") == 0.5


def test_a_daemon_killed_mid_round_has_spent_the_cost_and_the_round(budget):
    budget.run_command("--epsilon", 1)
    study = budget.submit_describe(1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(study.run, progress=False, timeout=60)
        wait_until(lambda: get_round_attempts(budget.federation, "a", study))
        budget.federation.cluster.kill("a")
        spent = budget.get_epsilon("spent")
        budget.federation.cluster.start("a")
        assert spent == 1 and running.result().table.loc["count", "age"] > 0
    with pytest.raises(RefusalError, match="is finished"):
        budget.start_round(study)


def test_private_study_is_limited_to_its_calibrated_attempts(budget):
    budget.run_command("--epsilon", 1)
    study = budget.submit_describe(1)
    with pytest.raises(RefusalError, match="all are spent"):
        for _ in range(100):
            budget.start_round(study)
    assert (
        len(get_round_attempts(budget.federation, "a", study))
        == sum(study.request.plan.rounds_per_step.values()) + 3
    )
    assert "no more retries" in collapse_whitespace(
        run_owner_command(budget.home, "requests", "retries", study.id, 1, ok=False)
    )
    with pytest.raises(StudyError, match="has epsilon 0 "):
        budget.submit_describe(0.1)


def test_only_an_unused_approval_is_refunded(budget):
    budget.run_command("--epsilon", 3)
    unused, used = budget.submit_describe(2), budget.submit_describe(1)
    budget.start_round(used)
    unused.withdraw()
    run_owner_command(budget.home, "requests", "revoke", used.id)
    assert (budget.get_epsilon("spent"), budget.get_epsilon("left")) == (1, 2)


def test_setting_the_clock_back_cannot_overspend(budget, monkeypatch):
    budget.run_command("--epsilon", 1)
    first, second = (
        budget.submit_describe(1, approved=False),
        budget.submit_describe(1, approved=False),
    )
    with Home(budget.home) as home:
        record = decisions.approve_request(home, first.id)
        with home.write() as db:
            requests.update_request(db, record, expires=time.time() - 60)
        decisions.approve_request(home, second.id)
    budget.start_round(second)
    past_time = time.time() - 3600
    monkeypatch.setattr(time, "time", lambda: past_time)
    with pytest.raises(RefusalError, match="privacy budget of data"):
        budget.start_round(first)


def test_spending_persists_across_versions_removal_and_researchers(budget):
    study = budget.submit_describe(2)  # before there is a budget
    budget.start_round(study)
    budget.run_command("--epsilon", 3)
    request = pb.Request.FromString(study.request.document)
    request.roster[0].researcher = "second"
    metadata = dict(
        [
            *budget.federation.sites["a"].connection.metadata,
            *join_new_researcher(budget.federation, "second"),
        ]
    )
    with expect_refusal("has epsilon 1 and"):
        submit_raw(budget.federation, request, tuple(metadata.items()))
    budget.federation.add(TABLES, budget.name)
    run_owner_command(budget.home, "data", "remove", budget.name, "--yes")
    assert budget.get_epsilon("left") == 1
    budget.federation.add(TABLES, budget.name)
    with pytest.raises(StudyError, match="has epsilon 1 and"):
        budget.submit_describe(2)
    assert "Budget none Spent epsilon 2" in budget.run_command("--remove", "--yes")


def test_new_budget_revokes_non_private_and_over_budget_approvals(budget):
    non_private = budget.submit(Describe(["age"]))
    budget.federation.cluster.approve(non_private)
    budget.start_round(non_private)
    studies = [
        non_private,
        budget.submit_describe(1),
        budget.submit_describe(2),
        budget.submit(Describe(["ill"])),
    ]
    output = budget.run_command("--epsilon", 2, stdin="n\n", ok=False)
    assert f"ends the approval of {non_private.id[:8]} and {studies[2].id[:8]}" in output
    assert f"1 study ran with no privacy ({non_private.id[:8]})" in budget.run_command(
        "--epsilon", 2, "--yes"
    )
    assert [s.status()["a"].status for s in studies] == [
        "revoked",
        "approved",
        "revoked",
        "pending",
    ]
    assert "nothing bounds" in run_owner_command(
        budget.home, "requests", "approve", studies[3].id, "--yes", ok=False
    )


def test_a_restore_closes_the_budget_until_the_owner_sets_it_again(budget, tmp_path):
    budget.run_command("--epsilon", 5)
    budget.submit_describe(2)
    run_owner_command(budget.home, "backup", tmp_path / "backup.zip")
    budget.home = tmp_path / "restored"
    run_owner_command(budget.home, "restore", tmp_path / "backup.zip")
    assert (budget.get_epsilon("spent"), budget.get_epsilon("left")) == (2, 0)
    assert "No study can run until you set the budget again" in budget.run_command()
    assert "what was spent after" in budget.run_command("--epsilon", 4, stdin="y\n")
    assert budget.get_epsilon("left") == 2


@pytest.mark.parametrize(
    "options", ["--epsilon nan", "--epsilon -1", "--epsilon 1 --delta 1", "--delta 1e-5"]
)
def test_invalid_budget_is_rejected(budget, options):
    assert "--epsilon" in budget.run_command(*options.split(), ok=False)
    assert "Budget none" in budget.run_command()


def test_the_noise_allows_for_the_retries_that_are_submitted(budget):
    study = budget.submit(Describe(["age"], privacy=Privacy(1)), retries=10)
    assert study.request.plan.retries == 10


def test_a_home_of_format_2_opens_with_its_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_799_066_200.0)  # when it was made
    home = shutil.copytree(ROOT / "tests/fixtures/home-2/site", tmp_path / "zurich")
    status = run_owner_json(home, "data", "budget", "heart")
    assert status["budget"] == {"epsilon": 5, "delta": 1e-5}
    charges = [(c["id"][:8], c["epsilon"], c["spent"]) for c in status["charges"]]
    assert charges == [("72c70272", 2, True), ("bd26980c", 1, False)]
    assert "Approving leaves epsilon 1.5" in collapse_whitespace(
        run_owner_command(home, "requests", "show", "5b14825a")
    )
    assert len(run_owner_json(home, "requests", "output", "72c70272")) == 24
    assert len(read_column(home, "heart", "age")) == 24
    run_owner_command(home, "requests", "approve", "5b14825a", "--yes")
    log_hash = "1e940bb8981855990b96b81092795892effaefdfbf2b6061e3422a3756533c26"
    run_owner_command(home, "log", "--noted", log_hash)


def test_site_rejects_modified_requests_that_break_the_guarantee(federation):
    tables = {site: t.assign(who=np.arange(len(t)) // 2) for site, t in TABLES.items()}
    budget = BudgetFixture(federation, tables, "who")
    study = budget.submit(Training("ill", rounds=4, privacy=Privacy(3)))

    def add_round(request, _):
        request.steps[1].rounds += 1

    def use_custom_model(request, plan):
        request.source, plan["blueprint"]["model"] = "class A: ...", {"type": "Custom", "name": "A"}

    def remove_person(request, plan):
        del request.columns[-1]
        plan["person"] = ""

    mutations = [
        ("round counts differ", add_round),
        ("allows for 3 retries", lambda request, _: setattr(request, "retries", 4)),
        ("a custom model class", use_custom_model),
        ("person column is 'who'", remove_person),
        ("person column is 'who'", lambda request, _: request.columns[-1].spellings.append("A")),
        ("cover Scaffold", lambda _, plan: plan.update(strategy={"type": "Scaffold"})),
        ("low < high", lambda _, plan: plan["bounds"][0].reverse()),
        ("not valid", lambda _, plan: plan["privacy"].update(noise_multiplier=0)),
        ("not those of its plan", lambda request, _: setattr(request.steps[0], "name", "moments")),
        ("wrong type", lambda _, plan: plan["blueprint"]["features"][1].update(kind="number")),
        ("is incompatible", lambda _, plan: plan["blueprint"]["target"].update(kind="number")),
        ("is incompatible", lambda _, plan: plan["blueprint"].update(model={"type": "CNN"})),
    ]
    for message, mutate in mutations:
        request = pb.Request.FromString(study.request.document)
        mutate(request, plan := json.loads(request.plan))
        request.plan, request.nonce = json.dumps(plan), secrets.token_bytes(16)
        with expect_refusal(message):
            submit_raw(federation, request)
