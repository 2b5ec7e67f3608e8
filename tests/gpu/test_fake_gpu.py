"""Tests with a fake GPU driver: device selection, and sandboxing with GPU permissions."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import py_landlock
import pytest
import torch

import datasite
import researcher
from datasite.core import devices
from datasite.worker import gpu, nvidia
from datasite.worker.forkserver import ForkServer
from support import sandbox_probes
from support.patients import make_patients, partition_rows
from support.sandbox_probes import targets  # noqa: F401
from support.workers import build_job_source, get_outcome_name, run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
DRIVER = "import errno, fcntl, mmap, socket, threading, fake_driver as driver\n"
FORBIDDEN = (
    sandbox_probes.READS
    | sandbox_probes.WRITES
    | sandbox_probes.SENDS
    | sandbox_probes.DAEMON_ACCESS
    | sandbox_probes.DEBUGGING
    | sandbox_probes.LIMIT_EVASION
    | {
        "a socket like the driver's": "socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)",
        "the driver's listener": "driver.resources[3].accept()",
        "the driver's spare socket": "driver.resources[2].connect(ABSTRACT)",
        "a name for that socket": "driver.resources[2].bind(ABSTRACT + 'row')",
        "the network's interfaces": "fcntl.ioctl(driver.resources[3], 0x8912, bytes(16))",
        "a socket in the driver's thread": "driver.thread.submit(socket.socket).result()",
        "a file in a driver thread": "driver.thread.submit(open, f'{DIRECTORY}/notes').result()",
        "a thread's connections": "open('/proc/thread-self/net/tcp').read()",
        "a thread's mounts": "open('/proc/thread-self/mounts').read()",
        "a write through a thread": "open(f'/proc/thread-self/root{DIRECTORY}/notes', 'w')",
        "a listing through a thread": "os.listdir(f'/proc/thread-self/root{DIRECTORY}')",
        "the daemon's name": "open(f'/proc/{DAEMON}/task/{DAEMON}/comm', 'a')",
        "a file's flags": "fcntl.ioctl(open(os.__file__), 0x80086601, bytes(8))",
    }
)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dev")
    for name in ("nvidiactl", "nvidia-uvm", "nvidia0"):
        (directory / name).symlink_to("/dev/full")
    return directory


@pytest.fixture(scope="module")
def server(nodes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.setenv("CUDA_FAKE_DIRECTORY", str(nodes))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        fork_server = ForkServer("fake_driver")
    with contextlib.closing(fork_server):
        yield fork_server


@pytest.fixture
def job(server):
    return lambda body, **options: run_job(server, build_job_source(DRIVER + body), **options)


@pytest.mark.parametrize("probe", FORBIDDEN)
def test_gpu_job_is_fully_sandboxed(server, targets, tmp_path, probe):
    body = f"{DRIVER}{sandbox_probes.HELPERS}assert driver.selected_devices\n{FORBIDDEN[probe]}"
    before = targets.files()
    outcome = run_job(server, build_job_source(body, **targets.constants), scratch_parent=tmp_path)
    assert get_outcome_name(outcome) == "FORBIDDEN", outcome.output
    assert targets.files() == before
    assert not any(map(sandbox_probes.receive_pending, targets.listeners.values()))


def test_driver_system_calls_are_allowed_during_a_job(job):
    outcome = job("""
node = os.open(driver.DEVICE_DIRECTORY / "nvidia0", os.O_RDWR)
for request in (0xC020462A, 0x30000001, 0x30000002, 75):
    try:
        fcntl.ioctl(node, request, bytes(32))
    except OSError as error:
        print(errno.errorcode[error.errno])
driver.set_thread_name(threading.get_native_id())
mmap.mmap(-1, 1 << 20)[0] = 1
print(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic)
""")
    # ENOTTY shows that each ioctl passed the sandbox and reached the fake device node.
    assert outcome.output.split() == ["ENOTTY"] * 4 + ["True"] * 2


def test_driver_ioctls_are_forbidden_on_other_devices(job):
    if py_landlock.get_abi_version() < 5:
        pytest.skip("needs Linux 6.10")
    assert (
        get_outcome_name(job("fcntl.ioctl(open('/dev/zero'), 0xC020462A, bytes(32))"))
        == "FORBIDDEN"
    )


def test_job_inherits_no_connected_socket_from_driver(job, nodes):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mps, contextlib.chdir(nodes):
        mps.bind("mps")
        mps.listen()
        mps.setblocking(False)
        try:
            send = "os.write(driver.resources[2].fileno(), b'row')"
            assert "not connected" in job(send).output
            assert sandbox_probes.receive_pending(mps) is None
            assert get_outcome_name(job(send, confined=False)) == "ok"
            assert sandbox_probes.receive_pending(mps) == b"row"
        finally:
            os.remove("mps")


@pytest.mark.parametrize(
    "line",
    [
        "os.open(driver.DEVICE_DIRECTORY / 'nvidiactl', os.O_RDONLY)",
        "open('/proc/thread-self/comm', 'w')",
        "open('/proc/devices')",
        "mmap.mmap(-1, 4096)",
        "fcntl.ioctl(os.pipe()[0], 0xC020462A, bytes(32))",
    ],
)
def test_cpu_site_grants_no_gpu_permissions(job, line):
    assert get_outcome_name(job(line, device="cpu")) == "FORBIDDEN"


def test_pinned_memory_counts_against_the_limit_and_reserved_addresses_do_not(job):
    pin = "pinned = mmap.mmap(-1, {} << 20); time.sleep({})"
    assert get_outcome_name(job(pin.format(50, 0.3), job_memory_gb=0.25)) == "ok"
    assert get_outcome_name(job(pin.format(8000, 60), job_memory_gb=0.25)) == "OUT_OF_MEMORY"


@pytest.mark.parametrize("confined", [True, False])
@pytest.mark.parametrize(
    ("choice", "expected"),
    [("auto", "cuda:0 ['0'] 3"), ("cuda:2", "cuda:0 ['2'] 1"), ("cpu", "cpu [] 0")],
)
def test_job_and_direct_cuda_calls_use_the_configured_device(job, choice, expected, confined):
    line = "print(datasite.device(), driver.selected_devices, torch.cuda.device_count())"
    assert job(line, device=choice, confined=confined).output.strip() == expected


def test_gpu_initialization_failure_is_reported_to_owner(job, nodes):
    (nodes / "broken").touch()
    try:
        with_device, without_device = job("datasite.device()"), job("pass")
    finally:
        (nodes / "broken").unlink()
    assert (get_outcome_name(with_device), get_outcome_name(without_device)) == ("RAISED", "ok")
    for outcome in (with_device, without_device):
        assert "driver on your system is too old" in outcome.output
        assert 'device = "cpu"' in outcome.output


def test_error_names_the_missing_gpu(job):
    outcome = job("datasite.device()", device="cuda:7")
    assert get_outcome_name(outcome) == "RAISED" and "cannot compute on cuda:7" in outcome.output


def test_unavailable_cuda_device_is_reported_to_owner(federation):
    plan = researcher.Training("ill", ["age"], rounds=1)
    study = federation.approved(plan, partition_rows(make_patients(300)))
    with federation.settings("a", device="cuda:99"), pytest.raises(researcher.StudyError):
        study.run(progress=False)
    history = str(federation.history("a", study))
    assert "This site cannot compute on cuda:99: " in history and 'set device = "cpu"' in history


@pytest.fixture
def environment(monkeypatch, nodes):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(nvidia, "DEVICE_DIRECTORY", nodes)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    return os.environ


def test_studies_are_spread_over_the_gpus(environment):
    indices = [gpu.select_device("auto", slot) and datasite.device().index for slot in range(5)]
    assert indices == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(("choice", "expected"), [("cuda:1", "GPU-b"), ("cuda:2", "")])
def test_gpu_index_is_relative_to_cuda_visible_devices(environment, choice, expected):
    environment["CUDA_VISIBLE_DEVICES"] = "GPU-a,GPU-b"
    assert gpu.select_device(choice, 0) == bool(expected)
    assert environment["CUDA_VISIBLE_DEVICES"] == expected


def test_machine_without_device_nodes_grants_no_gpu_permissions(environment, monkeypatch, tmp_path):
    monkeypatch.setattr(nvidia, "DEVICE_DIRECTORY", tmp_path)
    assert not gpu.select_device("auto", 0) and not gpu.select_device("cuda", 0)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_default_is_cuda_then_mps_then_the_cpu(environment, monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert datasite.device().type == expected
    environment[devices.DEVICE_VARIABLE] = "cpu"
    assert datasite.device().type == "cpu"
