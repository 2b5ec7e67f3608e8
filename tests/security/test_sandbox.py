"""Sandbox isolation. Every target is created by the test and owned by its user."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from datasite import Contribution
from datasite.store import dataset_files
from datasite.store.home import Home
from datasite.worker.forkserver import ForkServer
from support.sandbox_probes import (
    DAEMON_ACCESS,
    DEBUGGING,
    LIMIT_EVASION,
    READS,
    SENDS,
    WRITES,
    assert_all_refused,
    receive_pending,
    targets,  # noqa: F401
)


@pytest.mark.parametrize("probe", READS)
def test_a_job_cannot_read_the_sites_keys_its_database_or_the_owners_files(targets, probe):
    assert targets.run_probe(READS[probe], confined=True) == "FORBIDDEN"
    assert targets.run_probe(READS[probe], confined=False) == "ok"


@pytest.mark.parametrize("probe", WRITES)
def test_a_job_cannot_write_outside_its_scratch_space(targets, probe):
    before = targets.files()
    assert targets.run_probe(WRITES[probe], confined=True) == "FORBIDDEN"
    assert targets.files() == before
    assert targets.run_probe(WRITES[probe], confined=False) == "ok"


@pytest.mark.parametrize("kind", SENDS)
def test_a_job_cannot_reach_a_listener(targets, kind):
    assert targets.run_probe(SENDS[kind], confined=True) == "FORBIDDEN"
    assert receive_pending(targets.listeners[kind]) is None
    assert targets.run_probe(SENDS[kind], confined=False) == "ok"
    assert receive_pending(targets.listeners[kind]) == b"row"


@pytest.mark.parametrize("probe", DAEMON_ACCESS | DEBUGGING)
def test_a_job_cannot_signal_or_inspect_the_daemon(targets, probe):
    line = (DAEMON_ACCESS | DEBUGGING)[probe]
    assert targets.run_probe(line, confined=True) == "FORBIDDEN"
    control = targets.run_probe(line, confined=False)
    if probe in DEBUGGING and control == "FORBIDDEN":
        pytest.skip("ptrace is disabled on this machine")
    assert control == "ok"


@pytest.mark.parametrize("probe", LIMIT_EVASION)
def test_a_job_cannot_start_a_process_or_evade_its_limits(targets, probe):
    assert targets.run_probe(LIMIT_EVASION[probe], confined=True) == "FORBIDDEN"
    assert targets.run_probe(LIMIT_EVASION[probe], confined=False) == "ok"


def test_a_job_cannot_read_another_dataset(federation, targets):
    name = federation.add({"a": pd.DataFrame({"name": [f"Patient {n}" for n in range(12)]})})
    with Home(federation.homes["a"]) as home, home.read() as db:
        path = dataset_files.get_referenced_paths(db)[name]
    line = f"""
assert b'Patient 7' in open({str(path)!r}, 'rb').read()
"""
    assert targets.run_probe(line, confined=True) == "FORBIDDEN"
    assert targets.run_probe(line, confined=False) == "ok"


def test_a_real_daemon_confines_its_jobs(federation, targets, tmp_path):
    probes = READS | WRITES | SENDS | DAEMON_ACCESS | DEBUGGING | LIMIT_EVASION
    assert_all_refused(probes, federation, targets, tmp_path)


def test_an_unapproved_column_is_nowhere_in_a_jobs_memory_or_open_files(federation):
    def job(data):
        import ctypes
        import re

        buffers = []
        with open("/proc/self/maps") as maps:
            for line in maps.readlines():
                if line.split()[1].startswith("rw"):
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    buffers.append((ctypes.c_char * (end - start)).from_address(start))
        for descriptor in range(256):
            with contextlib.suppress(OSError):
                buffers.append(os.pread(descriptor, 1 << 20, 0))
        detected = {marker for buffer in buffers for marker in re.findall(rb"~~(\w{5})~~", buffer)}
        markers = ("allow", "other", "extra")
        return Contribution(sum={marker: int(marker.encode() in detected) for marker in markers})

    def make_table(*markers):
        return pd.DataFrame({marker: [f"~~{marker}~~{n}" for n in range(12)] for marker in markers})

    federation.add({site: make_table("extra") for site in "abc"})
    study = federation.approved(
        job, {site: make_table("allow", "other") for site in "abc"}, columns=["allow"]
    )
    assert study.round().sum == {"allow": 3, "other": 0, "extra": 0}


def test_a_job_gets_none_of_the_owners_environment_variables(monkeypatch, tmp_path):
    (tmp_path / "dump_environment.py").write_text(
        "import os\ndef main(descriptors): os.write(descriptors[0], repr(os.environ).encode())"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("WAREHOUSE_PASSWORD", "swordfish")
    parent_end, child_end = socket.socketpair()
    with contextlib.closing(ForkServer("dump_environment")) as server, parent_end, child_end:
        child = server.spawn([child_end.fileno()])
        environment = parent_end.recv(1 << 16).decode()
        child.stop()
    assert str(tmp_path) in environment and "swordfish" not in environment


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_daemon_is_isolated_without_root_capabilities():
    """Without capabilities, root is an ordinary user that owns these files."""
    setpriv = ["setpriv", "--securebits=+noroot", "--bounding-set=-all", "--inh-caps=-all"]
    if subprocess.run([*setpriv, "true"], capture_output=True).returncode:
        pytest.skip("this container does not let root drop its capabilities")
    tests = ["-q", "-p", "no:cacheprovider", Path(__file__), "-k", "daemon and not capabilities"]
    result = subprocess.run([*setpriv, sys.executable, "-m", "pytest", *tests], capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
