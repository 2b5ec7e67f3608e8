"""Stored requests stay readable after their plan's version is raised."""

import json

import pytest

from datasite.plans.describe.spec import DescribeSpec
from datasite.plans.registry import decode_spec, encode_spec, load_registry
from researcher import Describe, Regression, local_cluster
from support.manual import ROOT
from support.owner import collapse_whitespace, run_owner_command, run_owner_json
from support.patients import make_patients, partition_rows


@pytest.fixture
def old_home(monkeypatch):
    """A stopped site's home and its request ids, after Describe's version was raised."""
    plans = {
        "pending": Describe(["age"]),
        "approved": Describe(["dose"]),
        "finished": Describe(["ward"]),
        "other": Regression("ill", ["age"]),
    }
    with local_cluster(partition_rows(make_patients()), "visits") as cluster:
        studies = {
            name: cluster.sites.submit(plan, dataset="visits", purpose=name)
            for name, plan in plans.items()
        }
        cluster.approve(studies["approved"])
        cluster.approve(studies["finished"])
        studies["finished"].run(progress=False)
        cluster.kill("a")
        monkeypatch.setattr(DescribeSpec, "VERSION", DescribeSpec.VERSION + 1)
        load_registry.cache_clear()
        yield cluster.homes["a"], {name: study.id for name, study in studies.items()}
    load_registry.cache_clear()


def test_every_owner_command_works_on_requests_of_an_older_plan_version(old_home, tmp_path):
    home, ids = old_home
    explanation = "does not run version 1 of the plan 'Summarise'"

    def run(*arguments, **options):
        return collapse_whitespace(run_owner_command(home, *arguments, **options))

    assert len(run_owner_json(home, "requests", "list")) == len(ids)
    for name in ("pending", "approved", "finished"):
        assert explanation in run("requests", "show", ids[name])
        run("requests", "output", ids[name])
    assert explanation in run("requests", "try", ids["pending"], ok=False)
    assert explanation in run("requests", "approve", ids["pending"], "--yes", ok=False)
    assert explanation in run("review", "--yes")
    statuses = {row["id"]: row["status"] for row in run_owner_json(home, "requests", "list")}
    assert (statuses[ids["pending"]], statuses[ids["other"]]) == ("pending", "approved")

    run("requests", "deny", ids["pending"], "--reason", "Old version")
    run("requests", "revoke", ids["approved"], "--reason", "Old version")
    for command in (["data", "list"], ["data", "show", "visits"], ["researchers", "list"]):
        run(*command)
    run("backup", tmp_path / "backup.zip")
    run("peers", "remove", "b")
    run("researchers", "remove", "researcher", "--yes")
    run("data", "remove", "visits", "--yes")


def test_specs_of_the_first_release_keep_their_tags_and_field_names():
    for fields in json.loads((ROOT / "tests/fixtures/specs-1.json").read_text()):
        spec = decode_spec(json.dumps(fields), version=1)
        spec.check_supported()
        assert json.loads(encode_spec(spec)) == fields
