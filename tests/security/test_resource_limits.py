"""A failing job affects only its round, and its output is visible only to the owner."""

import contextlib
import os
import signal
import socket
import threading
import traceback

import psutil
import pytest

import researcher
from datasite.store import rounds
from datasite.store.home import Home
from datasite.worker.forkserver import ForkServer
from datasite.worker.handle import MAX_OUTPUT_BYTES
from support.cluster import make_constant_table, wait_until
from support.workers import (
    build_job_source,
    get_fork_server,
    get_outcome_name,
    run_job,
    start_worker,
)

TIME, MEMORY, SPACE = {"job_seconds": 0.3}, {"job_memory_gb": 0.2}, {"job_scratch_gb": 0.01}
FAULTY_JOBS = {
    "loops": ("while True: pass", TIME, "time limit"),
    "sleeps with signals blocked": (
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)",
        TIME,
        "time limit",
    ),
    "prints in an infinite loop": ("while True: print('x' * 999)", TIME, "time limit"),
    "allocates too much with NumPy": ("np.ones(2**28)", MEMORY, "memory limit"),
    "allocates too much with torch": ("torch.ones(2**28)", MEMORY, "memory limit"),
    "fills memory with small objects": (
        "global retained\nretained = None\nwhile True: retained = [retained]",
        {"job_memory_gb": 0.05},
        "memory limit",
    ),
    "fills memory and makes it read-only": (
        """
retained = [np.zeros(0)]
for _ in range(40):
    retained.append(block := np.ones(2**26, 'u1'))
    start = -(-block.ctypes.data // 2**16) * 2**16
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(2**26 - 2**16), 1)
time.sleep(30)""",
        MEMORY,
        "memory limit",
    ),
    "starts thousands of threads": (
        """
threading.stack_size(2**16)
for _ in range(2100): threading.Thread(target=time.sleep, args=[60]).start()
time.sleep(30)""",
        {},
        "memory limit",
    ),
    "writes one huge file": ("open('f', 'wb').write(bytes(2**25))", SPACE, "scratch space"),
    "saves a huge tensor": ("torch.save(torch.ones(2**23), 'f')", SPACE, "scratch space"),
    "writes many files": (
        "for n in range(40): open(str(n), 'wb').write(bytes(2**20))",
        SPACE,
        "scratch space",
    ),
    "fills unlinked files": (
        """
global retained
retained = [tempfile.TemporaryFile() for _ in range(40)]
for file in retained: file.write(bytes(2**20))""",
        SPACE,
        "scratch space",
    ),
    "fills files that are only mapped": (
        """
retained = []
for _ in range(12):
    with tempfile.NamedTemporaryFile() as file:
        file.write(bytes(2**22))
        retained.append(torch.from_file(file.name, size=1))
time.sleep(30)""",
        SPACE,
        "scratch space",
    ),
    "forks": ("for _ in range(3): os.fork() or os._exit(0)", {}, "does not allow"),
    "starts a pool": ("import multiprocessing; multiprocessing.Pool(2)", {}, "does not allow"),
    "reads address 0": ("ctypes.string_at(0)", {}, "crashed"),
    "aborts": ("os.abort()", {}, "crashed"),
    "exits immediately": ("os._exit(0)", {}, "crashed"),
    "exits its main thread": (
        "threading.Thread(target=time.sleep, args=[60]).start(); ctypes.CDLL(None).pthread_exit(0)",
        {},
        "crashed",
    ),
    "closes its pipes": ("os.closerange(0, 256); time.sleep(30)", {}, "crashed"),
    "calls exit": ("sys.exit(0)", {}, "raised an exception"),
    "recurses": ("def recurse(): recurse()\nrecurse()", {}, "raised an exception"),
}


def create_study(federation, directory, body, tables=None):
    """Return an approved study whose job runs `body` at site a in rounds with `fault=1`."""
    indented = "".join(f"        {line}\n" for line in body.strip().split("\n"))
    (directory / "job.py").write_text(
        "import ctypes, os, signal, sys, tempfile, threading, time, numpy as np, torch\n"
        "from typing import Annotated\n"
        "from datasite import Contribution, Range\n"
        "def job(data, fault: Annotated[int, Range(0, 1)] = 0):\n"
        "    if fault and data['site'][0] == 0:\n"
        f"{indented}"
        "    return Contribution(sum={'rows': len(data)})\n"
    )
    return federation.approved(f"{directory}/job.py:job", tables, rounds=2)


def get_owner_output(federation, study):
    with Home(federation.homes["a"]) as home, home.read() as db:
        return "".join(attempt.output for attempt in rounds.get_history(db, study.id))


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("case", FAULTY_JOBS)
def test_faulty_job_fails_its_round_and_daemon_keeps_serving(federation, tmp_path, case):
    body, limits, expected = FAULTY_JOBS[case]
    study = create_study(federation, tmp_path, body)
    with (
        federation.settings("a", **limits),
        pytest.raises(researcher.StudyError, match=expected) as raised,
    ):
        study.round(fault=1)
    assert "a" in str(raised.value).replace(":", " ").split()
    assert study.round(fault=0).sum["rows"] == 36


LEAKS = {
    "print": "print(row); 1 / 0",
    "standard error": "os.write(2, row.encode()); 1 / 0",
    "a message": "raise ValueError(row)",
    "a class name": "raise type(row, (Exception,), {})()",
    "a file name": "open('/' + row)",
    "a function's name": "job.__code__ = (lambda: 1 / 0).__code__.replace(co_name=row); job()",
    "a key of the result": "return Contribution(sum={'rows': 1, row: 1})",
    "a type in the result": "return Contribution(sum={'rows': type(row, (), {})()})",
    "a layout error": (
        "from datasite.core.tensor_trees import LayoutMismatchError as E; raise E(row, row)"
    ),
    "output before an abort": "print(row); os.abort()",
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_row_in_a_failure_reaches_the_owner_and_not_the_researcher(
    federation, tmp_path, capfd, case
):
    tables = {site: make_constant_table(site=number) for number, site in enumerate("abc")}
    for table in tables.values():
        table["name"] = [f"Zelda{number}" for number in range(12)]
    study = create_study(federation, tmp_path, f"row = data['name'][7]\n{LEAKS[case]}", tables)
    with pytest.raises(researcher.StudyError) as raised:
        study.round(fault=1)
    researcher_output = [
        traceback.format_exception(raised.value),
        study.status(),
        capfd.readouterr(),
    ]
    assert "Zelda" not in repr(researcher_output)
    assert "Zelda7" in get_owner_output(federation, study)


def test_the_owner_reads_a_printed_row_with_their_own_command(federation, tmp_path):
    study = create_study(federation, tmp_path, "print('row:', data.iloc[0].to_dict())")
    assert "site" not in repr(study.round(fault=1).sum)
    assert "row: {'site': 0}" in federation.owner("a", "requests", "output", study.id).stdout


def test_a_forged_reply_carries_nothing_but_a_fixed_reason(federation):
    body = """
        from datasite_proto.v1.worker_pb2 import Reply
        forged = Reply(failure={"reason": 104, "line": 104, "tensor": "Zelda"}).SerializeToString()
        sys._getframe(3).f_locals["outgoing"].raw.write(len(forged).to_bytes(4, "little") + forged)
        time.sleep(30)
    """
    reply = run_job(get_fork_server(federation), build_job_source(body)).reply
    assert reply.HasField("failure") and reply.failure.SerializeToString() == b""


def test_oversized_reply_length_is_rejected_immediately(federation):
    body = "sys._getframe(3).f_locals['outgoing'].raw.write(b'\\xff' * 4); time.sleep(600)"
    assert (
        get_outcome_name(run_job(get_fork_server(federation), build_job_source(body))) == "CRASHED"
    )


def test_long_output_keeps_its_start_and_its_traceback(federation):
    output = run_job(
        get_fork_server(federation), build_job_source("print('first', 'x' * 10**7); 1 / 0")
    ).output
    assert output.startswith("first") and "ZeroDivisionError" in output[-100:]
    assert len(output) <= MAX_OUTPUT_BYTES


def test_the_owner_sees_where_and_how_a_job_crashed(federation):
    output = run_job(get_fork_server(federation), build_job_source("ctypes.string_at(0)")).output
    assert '"<job>", line 3' in output and "signal 11 (Segmentation fault)" in output


def test_a_job_is_suspended_between_rounds(federation):
    body = """
        import threading
        threading.Thread(target=lambda: [0 for _ in iter(int, 1) if 0]).start()
        print(os.getpid())
    """
    with start_worker(get_fork_server(federation), build_job_source(body)) as run_round:
        worker = psutil.Process(int(run_round().output))
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        assert get_outcome_name(run_round()) == "ok"
    assert has_exited(worker)


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(1500): os.mkdir('deep'); os.chdir('deep')",
        "os.mkdir('unreadable', 0o300); open('unreadable/f', 'wb').write(bytes(2**25))",
        "for n in range(10_001): open(str(n), 'w').close()",
    ],
    ids=["deep", "unreadable", "many files"],
)
def test_unmeasurable_scratch_directory_fails_job_and_is_removed(federation, tmp_path, body):
    outcome = run_job(
        get_fork_server(federation), build_job_source(body), scratch_parent=tmp_path, **SPACE
    )
    assert get_outcome_name(outcome) == "OUT_OF_SPACE"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("state", ["running", "suspended"])
def test_no_worker_outlives_its_daemon(federation, tmp_path, state):
    body = "open('pid.new', 'w').write(str(os.getpid())); os.rename('pid.new', 'pid')"
    study = create_study(federation, tmp_path, body + "\ntime.sleep(600)" * (state == "running"))

    def run_study_round():
        with contextlib.suppress(researcher.StudyError):
            study.round(fault=1, timeout=5)

    (thread := threading.Thread(target=run_study_round, daemon=True)).start()
    [pid_file] = wait_until(lambda: list(federation.homes["a"].glob("scratch/*/pid")))
    worker = psutil.Process(int(pid_file.read_text()))
    if state == "suspended":
        thread.join()
    assert not has_exited(worker)
    federation.cluster.kill("a")
    try:
        wait_until(lambda: has_exited(worker))
        thread.join()
    finally:
        federation.cluster.start("a")
    assert not pid_file.exists()


def test_children_die_with_their_fork_server_and_a_new_one_starts(monkeypatch, tmp_path):
    (tmp_path / "sleep_module.py").write_text(
        "import os, time\ndef main(descriptors): os.write(descriptors[0], b'.'); time.sleep(600)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    parent_end, child_end = socket.socketpair()
    with contextlib.closing(ForkServer("sleep_module")) as server, parent_end, child_end:
        first = server.spawn([child_end.fileno()])
        assert parent_end.recv(1) == b"."
        process = psutil.Process(first.pid)
        os.kill(process.ppid(), signal.SIGKILL)
        wait_until(lambda: has_exited(process))
        assert first.stop() is None
        second = server.spawn([child_end.fileno()])
        assert parent_end.recv(1) == b"."
        assert second.stop() == -signal.SIGKILL
