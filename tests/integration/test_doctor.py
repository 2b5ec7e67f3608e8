"""`datasite doctor` and `status`, on a site whose daemon does not answer."""

import contextlib
import json
import os
import re
import shutil
import socket
import time
from types import SimpleNamespace

import filelock
import pytest

from datasite.core.settings import split_address
from datasite.operations import doctor, self_test
from datasite.store.home import DAEMON_LOCK, DATABASE, SETTINGS, Home
from datasite.worker import dry_run, sandbox
from support.cluster import run_command
from support.homes import corrupt_page, run_sql
from support.owner import run_owner_command


@pytest.fixture
def home(tmp_path, federation, monkeypatch):
    """A new site. The doctor borrows the shared cluster's warm fork server."""
    monkeypatch.setattr(federation.sites.workers(), "close", lambda: None)
    monkeypatch.setattr(doctor, "ForkServer", lambda _: federation.sites.workers())
    monkeypatch.setattr(doctor, "NVIDIA_DRIVER", tmp_path / "no-driver")
    Home.create(tmp_path / "home", "zurich", device="cpu").database.close()
    return tmp_path / "home"


def get_findings(home, result="failed"):
    """Return the checks with this result. Each has a remedy, and any failure fails the command."""
    findings = json.loads(run_owner_command(home, "doctor", "--json", ok=result != "failed"))
    assert all(bool(one["remedy"]) == (one["result"] != "ok") for one in findings)
    return {f["check"]: f"{f['finding']} {f['remedy']}" for f in findings if f["result"] == result}


def change(home, name, value):
    text = (home / SETTINGS).read_text()
    (home / SETTINGS).write_text(re.sub(f"(?m)^{name} = .*", f"{name} = {json.dumps(value)}", text))


def test_a_healthy_site_passes_and_no_command_imports_torch(home):
    profiled = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "DATASITE_HOME": str(home)}
    inspected = run_command("datasite", "doctor", env=profiled)
    passed = set(re.findall(r"(?m)^ok +(\w+)", inspected.stdout))
    assert passed >= {"confinement", "gpu", "certificate", "disk", "database", "record"}
    assert "Only this machine can reach" in inspected.stdout
    requested = run_command("datasite", "status", env=profiled, ok=False)
    assert "zurich is stopped" in requested.stdout
    for done, slow in ((inspected, {"torch"}), (requested, {"torch", "numpy", "pandas"})):
        imported = set(re.findall(r"\| +(\w+)", done.stderr))
        assert "sqlalchemy" in imported and not imported & slow


def test_the_doctor_sees_every_escape_of_a_worker_that_is_not_confined(home, monkeypatch):
    rehearse = dry_run.run_on_mock
    monkeypatch.setattr(self_test, "run_on_mock", lambda *a, confined: rehearse(*a, confined=False))
    assert (
        "could read the site's keys, write outside its directory, use the network, start a process "
        "and signal another process" in get_findings(home)["confinement"]
    )


def test_a_machine_that_cannot_confine_fails(home, monkeypatch):
    monkeypatch.setattr(sandbox, "get_unavailable_reason", lambda: "it needs Linux")
    assert "it needs Linux" in get_findings(home)["confinement"]


def test_a_gpu_that_jobs_do_not_get_is_reported(home, monkeypatch):
    change(home, "device", "auto")
    doctor.NVIDIA_DRIVER.mkdir()
    monkeypatch.setattr(
        self_test,
        "probe_device",
        lambda *_, **__: self_test.DeviceReport("cpu", "", has_cuda=False),
    )
    assert "Install a CUDA build" in get_findings(home, "warning")["gpu"]


def test_every_fault_is_listed_at_once(home, monkeypatch):
    with Home(home) as site:
        listen = split_address(site.settings.listen)
    run_sql(home, "UPDATE record SET event = 'nothing'")
    corrupt_page(home)
    (home / "tls.crt").write_text("damaged")
    (home / "identity.key").write_text("damaged")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with socket.create_server(listen):
        failed = get_findings(home)
    remedies = {
        "database": "Restore it from a backup",
        "record": "Compare it with a backup",
        "identity": "from a backup",
        "certificate": "datasite renew",
        "disk": "Free some space",
        "port": "Stop the program that uses that port",
    }
    assert failed.keys() == remedies.keys()
    assert all(expected_message in failed[check] for check, expected_message in remedies.items())


def test_a_home_that_cannot_be_read_is_a_finding(home):
    change(home, "min_sites", 1)
    assert "at least 3" in get_findings(home)["settings"]
    (home / DATABASE).write_bytes(b"not SQLite" * 100)
    assert "Restore it from a backup" in get_findings(home)["database"]


@pytest.mark.parametrize(("days", "result"), [(-10, "warning"), (1, "failed"), (-9000, "failed")])
def test_a_certificate_near_or_outside_its_dates_is_reported(home, monkeypatch, days, result):
    ends = json.loads(run_owner_command(home, "status", "--json", ok=False))["certificate_ends"]
    monkeypatch.setattr(time, "time", lambda: ends + days * 86400)
    assert "datasite renew" in get_findings(home, result)["certificate"]
    assert ("datasite renew" in run_owner_command(home, "status", ok=False)) == (days > -30)


def test_a_daemon_that_holds_the_home_but_does_not_answer_is_not_healthy(home):
    with contextlib.ExitStack() as daemon:
        daemon.enter_context(filelock.FileLock(home / DAEMON_LOCK))
        assert (
            json.loads(run_owner_command(home, "status", "--json", ok=False))["daemon"]
            == "not answering"
        )
        assert "restart it" in get_findings(home)["port"]


def test_a_site_has_a_relay_or_an_address(tmp_path):
    home = tmp_path / "home"
    both = run_owner_command(
        home, "init", "a", "--relay", "localhost:1", "--address", "localhost:2", ok=False
    )
    assert "opens no port" in both and not home.exists()
    assert "relay is localhost:1" in run_owner_command(home, "init", "a", "--relay", "localhost:1")
    status = json.loads(run_owner_command(home, "status", "--json", ok=False))
    assert (status["relay"], status["address"]) == ("localhost:1", None)
