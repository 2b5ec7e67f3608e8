"""A finished study stays finished and reopens offline. A site that lost a study is reported."""

import contextlib
import shutil

import grpc
import pytest

import researcher
from researcher import Describe, Privacy, Regression, StudyError, Training
from support.cluster import ClusterFixture, make_constant_table, run_in_process
from support.faults import digit_job, get_round_attempts, stop_site
from support.owner import run_owner_command, run_owner_json
from support.patients import make_patients, partition_rows

TABLES = partition_rows(make_patients(600))
PLANS = {
    "Describe": Describe(["age"]),
    "Regression": Regression("ill", ["age"]),
    "Training": Training("ill", ["age"], rounds=2),
    "private Describe": Describe(["age"], privacy=Privacy(1)),
    "private Training": Training("ill", ["age"], rounds=2, privacy=Privacy(3)),
}


def get_statuses(study):
    return {site: status.status for site, status in study.status().items()}


def restore_site(federation, site, backup):
    with stop_site(federation, site):
        shutil.rmtree(federation.homes[site])
        run_owner_command(federation.homes[site], "restore", backup)


def run_plan(federation):
    study = federation.approved(PLANS["Regression"], TABLES)
    study.run(progress=False)
    return study


def run_custom_job(federation):
    study = federation.approved(digit_job)
    study.round()
    return study


@pytest.mark.parametrize("run_study", [run_plan, run_custom_job])
@pytest.mark.parametrize("event", ["import", "remove", "budget", "restore", "revoke", "withdraw"])
def test_finished_study_stays_finished_and_rejects_rounds(
    isolated_cluster, tmp_path, run_study, event
):
    study, home = run_study(isolated_cluster), isolated_cluster.homes["a"]
    dataset = study.request.message.dataset
    assert set(get_statuses(study).values()) == {"finished"}
    match event:
        case "import":
            isolated_cluster.add({"a": make_constant_table(x=1)}, dataset)
        case "remove":
            run_owner_command(home, "data", "remove", dataset, "--yes")
        case "budget":
            run_owner_command(home, "data", "budget", dataset, "--epsilon", 1)
        case "restore":
            run_owner_command(home, "backup", tmp_path / "a.zip")
            restore_site(isolated_cluster, "a", tmp_path / "a.zip")
        case "revoke":
            assert "is finished" in run_owner_command(home, "requests", "revoke", study.id)
        case "withdraw":
            study.withdraw()
    statuses = {
        request["id"]: request["status"] for request in run_owner_json(home, "requests", "list")
    }
    assert statuses[study.id] == "finished"
    study.status()  # reconnects after a restore
    with pytest.raises(grpc.RpcError, match="is finished"):
        isolated_cluster.open_round("a", study)


@pytest.mark.parametrize("plan", PLANS)
def test_finished_plan_reopens_and_is_listed_with_sites_down(isolated_cluster, plan, capsys):
    study = isolated_cluster.approved(PLANS[plan], TABLES)
    expected = str(study.run(progress=False))
    assert set(get_statuses(study).values()) == {"finished"}
    home = isolated_cluster.cluster.researcher_home
    with contextlib.ExitStack() as outage:
        for site in "abc":
            outage.enter_context(stop_site(isolated_cluster, site))
            with researcher.connect(home) as sites:
                assert str(sites.study(study.id[:8]).run(progress=False)) == expected
                summary = sites.studies()[-1]
            assert (summary.id, summary.overall_status) == (study.id, "finished")
            assert summary.status[site].status == "unreachable"
            assert f"{site} cannot be reached" in capsys.readouterr().err
        listing = run_in_process("researcher", "studies", "--home", home, ok=False).stdout
    assert listing.splitlines()[-1].split()[:3:2] == [study.id[:8], "finished"]


def test_next_run_notifies_site_that_missed_finish(isolated_cluster, monkeypatch):
    study = isolated_cluster.approved(PLANS["Regression"], TABLES)
    finish = study._finish

    def finish_with_b_down():
        with stop_site(isolated_cluster, "b"):
            finish()

    monkeypatch.setattr(study, "_finish", finish_with_b_down)
    study.run(progress=False)
    assert get_statuses(study) == {"a": "finished", "b": "approved", "c": "finished"}
    round_count = len(get_round_attempts(isolated_cluster, "b", study))
    isolated_cluster.sites.study(study.id).run(progress=False)
    assert get_statuses(study)["b"] == "finished"
    assert len(get_round_attempts(isolated_cluster, "b", study)) == round_count


def test_site_restored_from_older_backup_is_reported_as_lost(isolated_cluster, tmp_path, capsys):
    run_owner_command(isolated_cluster.homes["b"], "backup", tmp_path / "b.zip")
    study = isolated_cluster.approved(digit_job)
    restore_site(isolated_cluster, "b", tmp_path / "b.zip")
    assert get_statuses(study) == {"a": "approved", "b": "lost", "c": "approved"}
    assert isolated_cluster.sites.studies()[-1].overall_status == "approved at a and c; lost at b"
    for call in (study.wait_for_approval, study.round, lambda: study.rounds_left):
        with pytest.raises(StudyError, match=r"\bb(: lost| refused).*older backup"):
            call()
    study.withdraw()
    assert "b: lost" in capsys.readouterr().err
    assert get_statuses(study) == {"a": "withdrawn", "b": "lost", "c": "withdrawn"}


def test_site_that_removed_researcher_is_reported_as_refused(capsys):
    with researcher.local_cluster(
        {site: make_constant_table(site=0) for site in "abc"}, "unused"
    ) as cluster:
        study = ClusterFixture(cluster).approved(digit_job)
        run_owner_command(cluster.homes["b"], "researchers", "remove", "researcher", "--yes")
        study.withdraw()
        assert "b refused: it does not know you" in capsys.readouterr().err
        assert get_statuses(study) == {"a": "withdrawn", "b": "refused", "c": "withdrawn"}
