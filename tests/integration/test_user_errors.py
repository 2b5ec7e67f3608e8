"""Each user error raises a message that gives its cause, and has no side effects."""

import json
import re
import socket
from importlib.metadata import version
from typing import Annotated

import numpy as np
import psutil
import pytest

import researcher
from datasite import Contribution, Range
from researcher import StudyError
from support.cluster import make_constant_table, run_command, run_in_process


def count_rows(data):
    return Contribution(sum=len(data))


def raise_key_error(data):
    return data["no such column"]


def return_dict(data):
    return {"count": len(data)}


def return_series(data):
    return Contribution(sum={"total": data.sum()})


def return_string(data):
    return Contribution(mean={"name": "Ada"})


def require_argument(data, epochs):
    return Contribution()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (raise_key_error, r"(?s)On the mock, the job raised.*KeyError: 'no such column'"),
        (return_dict, "is a dict. Return datasite.Contribution"),
        (return_series, r"sum\['total'\] is a Series.*to_numpy"),
        (return_string, r"mean\['name'\] is a str"),
        (require_argument, "missing a required argument: 'epochs'"),
        (print, "A job is a function of your own"),
        (researcher.Describe, r"Instantiate it: Describe\("),
        ("nowhere.py:train", "names no function in a file"),
    ],
)
def test_invalid_job_is_rejected_before_submission(federation, job, message):
    before = len(federation.sites.studies())
    with pytest.raises(StudyError, match=message):
        federation.submit(job)
    assert len(federation.sites.studies()) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": np.ones(2)}, "example must be a dict"),
        ({"columns": "site"}, "columns must be a list of names"),
        ({"per_site": None}, "per_site must be a list of names"),
        ({"columns": ["site", "Site"]}, "columns repeats site"),
        ({"rounds": 0, "days": 0}, "rounds must be .* days must be"),
    ],
)
def test_invalid_submit_option_is_named_in_error(federation, options, message):
    with pytest.raises(StudyError, match=message):
        federation.submit(count_rows, **options)


def test_submit_options_accept_pandas_and_numpy_values(federation):
    table = make_constant_table(x=1, y=2, z=3)
    options = {"columns": table.columns[:2], "days": np.int64(3)}
    study = federation.submit(count_rows, dict.fromkeys("abc", table), **options)
    assert [field.name for field in study.request.message.columns] == ["x", "y"]


def test_unknown_name_error_lists_valid_names(federation):
    with pytest.raises(StudyError, match=r"no site 'z'. Choose from: a, b, c and d"):
        federation.sites["z"]
    with pytest.raises(StudyError, match="Pass each name as a separate string: a, b, c and d"):
        federation.sites.only(["a", "b", "c"])
    with pytest.raises(StudyError, match=r"cannot find the dataset 'unsued'. Choose from"):
        federation.sites.submit(count_rows, dataset="unsued", purpose="A test")
    with pytest.raises(StudyError, match="No unique study ID starts with 'abc123'"):
        federation.sites.study("abc123")
    with pytest.raises(StudyError, match="at least 3 sites"):
        federation.sites.only("a", "b").submit(count_rows, dataset="unused", purpose="A test")


def test_dataset_lists_published_levels_and_omits_rare_ones(federation):
    table = make_constant_table(25, age=50).assign(
        ward=["north, upper"] * 12 + ["south"] * 12 + ["rare"]
    )
    name = federation.add({"a": table})
    dataset = federation.sites["a"].datasets[name]
    assert dataset.levels == {"ward": ["north, upper", "south"]}
    assert re.search(r"ward +text .*upper.*south \(and rare ones\)", str(dataset))


def test_names_in_arguments_match_any_site_spelling(federation):
    def job(data, column, levels, doses):
        counts = [(data[column] == level).sum() for level in levels]
        return Contribution(sum=np.array([*counts, data["ward"].map(doses).sum()], int))

    table = make_constant_table(sex="male", ward="north")
    tables = {"a": table, "b": table, "c": make_constant_table(SEX="MALE", ward="NORTH")}
    example = {"column": "SEX", "levels": ["MALE"], "doses": {"NORTH": 2}}
    assert federation.approved(job, tables, example=example).round().sum.tolist() == [36, 72]


def test_round_arguments_must_match_approved_request(federation):
    def job(data, params, epochs, rate: Annotated[float, Range(0, 1)] = 0.5):
        return Contribution(mean=params * epochs * rate)

    study = federation.approved(job, rounds=2, example={"params": np.ones(2), "epochs": 4})
    invalid_arguments = {
        "has shape": {"params": np.ones(3)},
        "fixes it at 4": {"params": np.ones(2), "epochs": 5},
        "any number from 0 to 1": {"params": np.ones(2), "rate": 2},
        "params is missing": {},
        "which the request does not": {"params": np.ones(2), "other": 1},
    }
    for message, arguments in invalid_arguments.items():
        with pytest.raises(StudyError, match=message):
            study.round(**arguments)
    assert study.round(params=np.ones(2)).mean.tolist() == [2, 2]
    assert study.round(params=np.ones(2), rate=0.25).mean.tolist() == [1, 1]


def test_unreachable_site_is_reported_and_costs_no_round(federation):
    study = federation.approved(count_rows, rounds=2, retries=0)
    study.round()
    federation.cluster.kill("b")
    try:
        assert study.status()["b"].status == "unreachable"
        with pytest.raises(StudyError, match=r"^b cannot be reached"):
            federation.submit(count_rows)
        with pytest.raises(StudyError, match=r"waits for b \(unreachable\)\. b cannot be"):
            study.round(timeout=0.5)
        home = ["--home", federation.cluster.researcher_home]
        listing = run_in_process("researcher", "studies", *home, ok=False)
        assert study.id[:8] in listing.stdout and "b cannot be reached" in listing.stderr
        sites = json.loads(run_in_process("researcher", "sites", "--json", *home).stdout)
        assert [site["name"] for site in sites if site["problem"] or not site["datasets"]] == ["b"]
    finally:
        federation.cluster.start("b")
    assert study.round().sum == 36


def test_wait_for_approval_times_out(federation):
    study = federation.submit(count_rows)
    federation.cluster.approve(study, ["a"])
    with pytest.raises(StudyError, match="still waits for b and c"):
        study.wait_for_approval(timeout=0)
    study.withdraw()
    assert {site.status for site in study.status().values()} == {"withdrawn"}


def test_invite_is_single_use_as_code_or_file(federation, tmp_path):
    invite = run_in_process(
        "datasite", "invite", "third", "--home", federation.homes["a"]
    ).stdout.strip()
    home, file = tmp_path / "home", tmp_path / "a.invite"
    file.write_text(invite[:-9])
    stderr = run_in_process("researcher", "join", file, "x", "--home", home, ok=False).stderr
    assert "Invite 1: That invite is cut short" in stderr and "Invite 2: That is no" in stderr
    file.write_text(f"{invite}\r\n", encoding="utf-8-sig")
    assert run_in_process("researcher", "join", file, "--home", home).stdout == "Joined a.\n"
    assert (
        "new one" in run_in_process("researcher", "join", invite, "--home", home, ok=False).stderr
    )
    assert "unused" in researcher.connect(home)["a"].datasets


def test_version_option_prints_version():
    assert run_in_process("researcher", "--version").stdout == f"datasite {version('datasite')}\n"


def test_port_in_use_is_named_in_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        run_in_process("datasite", "init", "a", "--address", address, "--home", tmp_path)
        stderr = run_command("datasite", "serve", "--home", tmp_path, ok=False).stderr
    assert f"Cannot listen on {address}" in " ".join(stderr.split())


def test_failed_cluster_start_leaves_no_process():
    before = set(psutil.Process().children())
    sites = {"a": make_constant_table(x=1), "b": make_constant_table(x=1)}
    with pytest.raises(StudyError, match=r"^c: .*missing\.csv"):
        researcher.local_cluster(sites | {"c": "missing.csv"}, "data")
    with pytest.raises(StudyError, match=r"no setting 'min_site'. Did you mean min_sites"):
        researcher.local_cluster(
            sites | {"c": make_constant_table(x=1)}, "data", settings={"min_site": 4}
        )
    assert set(psutil.Process().children()) <= before
