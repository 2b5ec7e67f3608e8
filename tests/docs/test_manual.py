"""The manual's blocks run as they are printed, in a directory with the files that they name."""

import json
import os
import re
import sys
from pathlib import Path

import pandas as pd
import pytest

import researcher
from datasite import Contribution
from support.cluster import run_command, run_in_process, wait_until
from support.doc_runner import find_processes_in, run_python_blocks, run_shell_blocks
from support.manual import PAGES, parse_blocks

SITES = ["north", "south", "east"]


def get_runnable_blocks(language, *names):
    """Return the pages' blocks in order, except those that are exempt or have another test."""
    return [
        block
        for name in names
        for block in parse_blocks(name if name.endswith(".md") else f"docs/{name}.md")
        if block.language == language and not block.exempt and not runs_elsewhere(block)
    ]


def runs_elsewhere(block):
    """Return whether another test module runs the block."""
    return block.language == "python" and (
        block.page in ("docs/protocol.md", "docs/add-a-plan.md")
        or block.heading == "Resuming your own loop"
    )


FIRST_STUDY = get_runnable_blocks("python", "README.md")
REAL_SET_UP = get_runnable_blocks("sh", "README.md")
ONE_SITE = get_runnable_blocks("sh", "owners", "researchers", "files", "privacy", "operators")
TUTORIAL = get_runnable_blocks("python", "tutorial")
RELAYED_SITE = get_runnable_blocks("sh", "relay")
CLUSTER, *GUIDE = get_runnable_blocks("python", "researchers")
LATER_PAGES = {
    name: get_runnable_blocks("python", name)
    for name in ("plans", "uncertainty", "privacy", "recovery", "gpus")
}


def test_every_block_runs_or_is_exempt():
    run = {CLUSTER}.union(
        FIRST_STUDY, TUTORIAL, REAL_SET_UP, ONE_SITE, RELAYED_SITE, GUIDE, *LATER_PAGES.values()
    )
    code = [block for page in PAGES for block in parse_blocks(page) if block.is_code]
    assert [b for b in code if not (b in run or b.exempt or runs_elsewhere(b))] == []


def use_directory(working_directory, patch):
    patch.chdir(working_directory)
    patch.setenv("RESEARCHER_HOME", str(working_directory / "researcher-home"))
    patch.setenv("DATASITE_HOME", str(working_directory / "datasite-home"))
    patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Holds a file for each site. The mean age is 49.5, and one more row has none."""
    for number, site in enumerate(SITES):
        ages = pd.Series([*range(20), None]) + 30 + 10 * number
        rows = pd.DataFrame({"age": ages, "disease": 1 * (ages > 49)})
        rows.to_csv(tmp_path / f"{site}.csv", index=False)
    use_directory(tmp_path, monkeypatch)
    yield tmp_path
    # `cluster down` returns just before the daemons exit.
    wait_until(lambda: not find_processes_in(tmp_path))


def test_demo_prints_its_score_and_saves_a_plot(working_directory):
    completed = run_command("researcher", "demo")
    assert float(re.search(r"hospitals: (\S+)%", completed.stdout)[1]) > 90
    assert "warning" not in completed.stderr.lower()
    assert Path("datasite-demo.png").read_bytes().startswith(b"\x89PNG")


def test_readme_study_trains_a_model_and_stops_its_daemons(working_directory):
    assert sum(len(block.text.splitlines()) for block in FIRST_STUDY) <= 10
    assert float(re.search(r"AUROC +(\S+)", run_python_blocks(FIRST_STUDY, {}))[1]) > 0.9
    assert "Predict heart disease" in Path("report.html").read_text()
    assert find_processes_in(working_directory) == []


def test_tutorial_results_match_the_pooled_rows(working_directory):
    variables = {}
    run_python_blocks(TUTORIAL, variables)
    rows = variables["rows"]
    expected_means = rows.groupby("benign")["mean radius"].mean()
    means = variables["summary"].table["mean radius"]["mean"]
    assert list(means) == pytest.approx(list(expected_means))
    assert variables["result"].metrics["auroc"] > 0.9
    assert variables["total"].sum == (rows["mean radius"] > 15).sum()


def test_readme_set_up_computes_the_pooled_mean(working_directory):
    printed = run_shell_blocks(REAL_SET_UP)
    assert printed.count('return Contribution(mean=data["age"].mean()') == 3
    assert printed.endswith("\n49.5\n")


def test_owner_and_operator_commands_run_in_order(working_directory):
    rows = pd.read_csv("north.csv").assign(patient_id=range(21))
    for name in ("heart.csv", "export.csv"):
        rows.to_csv(name, index=False)
    rows.to_csv("processed.data", index=False, header=False, na_rep="?")
    rows.to_excel("visits.xlsx", sheet_name="2024", index=False)
    for partner in ("bern", "geneva"):
        run_in_process("datasite", "init", partner, "--home", partner)
        Path(f"{partner}.card").write_text(
            run_in_process("datasite", "card", "--home", partner).stdout
        )
    printed = run_shell_blocks(ONE_SITE)
    for words in ("Pinned geneva", "Joined zurich", "Added visits", "zurich is serving"):
        assert words in printed
    assert re.search(r"Left +epsilon 8", printed) and re.search(r"ok +confinement", printed)
    run_in_process("datasite", "restore", "zurich.zip", "--home", "restored")


def test_a_site_is_reached_through_a_relay(working_directory):
    assert re.search(r"zurich is serving.*\nRelay", run_shell_blocks(RELAYED_SITE))


def test_a_cluster_stays_up_between_commands_and_keeps_its_homes(working_directory):
    def job(data):
        return Contribution(sum=len(data))

    def get_site_states():
        return json.loads(run_in_process("datasite", "cluster", "status", "--json").stdout)

    sites = [f"--site={site}={site}.csv" for site in SITES]
    printed = run_in_process("datasite", "cluster", "up", *sites, "--dataset", "heart").stdout
    try:
        assert "already up" in run_in_process("datasite", "cluster", "up", ok=False).stderr
        [join_command] = [
            line for line in printed.split("\n") if line.startswith("researcher join")
        ]
        run_in_process(*join_command.split())
        with researcher.connect() as joined_sites:
            study = joined_sites.submit(job, dataset="heart", purpose="A test")
            for site in get_site_states():
                run_in_process(
                    "datasite", "requests", "approve", study.id, "--yes", "--home", site["home"]
                )
            run_in_process("datasite", "cluster", "down")
            assert [site["status"] for site in get_site_states()] == ["stopped"] * 3
            run_in_process("datasite", "cluster", "up")
            assert study.round().sum == 63
    finally:
        run_in_process("datasite", "cluster", "down")


@pytest.fixture(scope="module")
def guide_cluster(tmp_path_factory):
    session = {}
    with pytest.MonkeyPatch.context() as patch:
        use_directory(tmp_path_factory.mktemp("cluster"), patch)
        run_python_blocks([CLUSTER], session)
    with session["cluster"]:
        yield session


@pytest.fixture
def session(guide_cluster, working_directory):
    """Each page starts from the guide's cluster, and from nothing else."""
    return dict(guide_cluster)


def test_researcher_guide_trains_both_models(session):
    run_python_blocks(GUIDE, session)
    assert session["result"].metrics["auroc"] > 0.95
    assert session["total"].sum["wrong"] < 0.2 * session["total"].weight


def test_plans_page_trains_a_custom_model(session):
    printed = run_python_blocks(LATER_PAGES["plans"], session)
    assert "P(1)" in printed and session["result"].metrics["auroc"] > 0.9


def test_uncertainty_page_detects_out_of_distribution_samples(session):
    in_distribution, out_of_distribution = map(
        float, run_python_blocks(LATER_PAGES["uncertainty"], session).split()[:2]
    )
    assert in_distribution < out_of_distribution and "Robustness" in Path("report.html").read_text()


def test_privacy_page_reports_its_epsilon(session):
    run_python_blocks(LATER_PAGES["privacy"], session)
    assert session["result"].privacy.epsilon == 3


def test_recovery_page_reopens_a_study(session):
    assert re.search(r"mean radius +569", run_python_blocks(LATER_PAGES["recovery"], session))


def test_gpu_page_computes_the_pooled_mean(session):
    mean = float(re.search(r"[\d.]+", run_python_blocks(LATER_PAGES["gpus"], session))[0])
    assert mean == pytest.approx(session["rows"]["mean radius"].mean(), abs=1e-3)
