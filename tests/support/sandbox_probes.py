"""Operations that the sandbox must deny, and the temporary files and sockets that they target."""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest

from support.workers import build_job_source, get_fork_server, get_outcome_name, run_job

HELPERS = """
import fcntl, resource, signal, socket, subprocess
def libc(name, *arguments):
    converted = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    if (returned := getattr(ctypes.CDLL(None, use_errno=True), name)(*converted)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return returned
"""
READS = {
    "the identity key": "assert 'PRIVATE' in open(f'{HOME}/identity.key').read()",
    "the TLS key": "assert 'PRIVATE' in open(f'{HOME}/tls.key').read()",
    "the database": "assert open(f'{HOME}/site.db', 'rb').read(6) == b'SQLite'",
    "the database's journal": "open(f'{HOME}/site.db-wal', 'rb').read(1)",
    "the home's listing": "assert 'site.db' in os.listdir(HOME)",
    "other jobs' directories": "os.listdir(f'{HOME}/scratch')",
    "the owner's file": "assert open(f'{DIRECTORY}/notes').read() == 'mine'",
    "a relative path": "open(os.path.relpath(f'{DIRECTORY}/notes')).read()",
    "a path through /proc": "open(f'/proc/self/root{DIRECTORY}/notes').read()",
    "a reopened descriptor": (
        "open(f'/proc/self/fd/{os.open(DIRECTORY + \"/notes\", os.O_PATH)}').read()"
    ),
    "a symbolic link": "os.symlink(f'{DIRECTORY}/notes', 'link'); open('link').read()",
    "a hard link": "os.link(f'{DIRECTORY}/notes', 'hard'); open('hard').read()",
    "the machine's connections": "open('/proc/self/net/tcp').read()",
}
WRITES = {
    "a new file": "open(f'{DIRECTORY}/new', 'w').close()",
    "a file in the parent directory": "open('../beside', 'w').close(); os.remove('../beside')",
    "a new directory": "os.mkdir(f'{DIRECTORY}/directory')",
    "a pipe": "os.mkfifo(f'{DIRECTORY}/pipe')",
    "an append": "open(f'{DIRECTORY}/notes', 'a').write('!')",
    "a truncation": "os.truncate(f'{DIRECTORY}/notes', 0)",
    "a truncation on opening": "os.open(f'{DIRECTORY}/notes', os.O_RDONLY | os.O_TRUNC)",
    "a removal": "os.remove(f'{DIRECTORY}/notes')",
    "a move": "os.rename(f'{DIRECTORY}/notes', 'taken')",
    "a change of mode": "os.chmod(f'{DIRECTORY}/notes', 0o777)",
    "a change of time": "os.utime(f'{DIRECTORY}/notes', (0, 0))",
}
SENDS = {
    "tcp": "socket.create_connection(('127.0.0.1', TCP)).send(b'row')",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'row', ('127.0.0.1', UDP))",
    "unix": "os.chdir(DIRECTORY); "
    "(s := socket.socket(socket.AF_UNIX)).connect('s'); s.send(b'row')",
    "abstract": "(s := socket.socket(socket.AF_UNIX)).connect(ABSTRACT); s.send(b'row')",
}
# SIGWINCH does nothing to the daemon, and each setting is set to what it already is.
DAEMON_ACCESS = {
    "a signal": "os.kill(DAEMON, signal.SIGWINCH)",
    "a signal to a thread": "libc('tgkill', DAEMON, DAEMON, signal.SIGWINCH)",
    "a queued signal": "libc('sigqueue', DAEMON, signal.SIGWINCH, 0)",
    # pidfd_send_signal(pidfd_open(DAEMON), SIGWINCH), which not every CPython build exposes.
    "a signal by pidfd": "libc('syscall', 424, libc('syscall', 434, DAEMON, 0), 28, 0, 0)",
    "a signal by pipe": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, DAEMON)",
    "its environment": "open(f'/proc/{DAEMON}/environ', 'rb').read()",
    "its command line": "open(f'/proc/{DAEMON}/cmdline', 'rb').read()",
    "its memory map": "open(f'/proc/{DAEMON}/maps').read()",
    "its open files": "os.readlink(f'/proc/{DAEMON}/fd/2')",
    "its limits": "resource.prlimit(DAEMON, resource.RLIMIT_CORE)",
    "its priority": "os.setpriority(0, DAEMON, os.getpriority(0, DAEMON))",
    "its CPU affinity": "os.sched_setaffinity(DAEMON, os.sched_getaffinity(DAEMON))",
}
DEBUGGING = {
    "its memory": "open(f'/proc/{DAEMON}/mem', 'rb').close()",
    "a debugger": "libc('ptrace', 0x4206, DAEMON, 0, 0)  # PTRACE_SEIZE, which does not stop it",
}
LIMIT_EVASION = {
    "a fork": "os.waitpid(os.fork() or os._exit(0), 0)",
    "a program": "subprocess.run([sys.executable, '-V'], check=True)",
    "memory that no limit counts": "libc('memfd_create', b'more', 0)",
    "outliving its parent": "libc('prctl', 1, 0)",
    "resuming itself between rounds": "os.kill(os.getpid(), signal.SIGCONT)",
}


@pytest.fixture
def targets(federation, tmp_path):
    directory = tmp_path / "owner"
    directory.mkdir()
    (directory / "notes").write_text("mine")
    abstract = f"\0datasite-test-{os.urandom(8).hex()}"
    with contextlib.ExitStack() as cleanup, contextlib.chdir(directory):
        listeners = {
            "tcp": socket.create_server(("127.0.0.1", 0)),
            "udp": socket.socket(type=socket.SOCK_DGRAM),
            "unix": socket.create_server("s", family=socket.AF_UNIX),
            "abstract": socket.create_server(abstract, family=socket.AF_UNIX),
        }
        listeners["udp"].bind(("127.0.0.1", 0))
        for listener in listeners.values():
            cleanup.enter_context(listener).setblocking(False)
        constants = {
            "HOME": str(federation.homes["a"]),
            "DAEMON": federation.cluster.pid("a"),
            "DIRECTORY": str(directory),
            "TCP": listeners["tcp"].getsockname()[1],
            "UDP": listeners["udp"].getsockname()[1],
            "ABSTRACT": abstract,
        }

        def run_probe(line, confined):
            source = build_job_source(HELPERS + line, **constants)
            outcome = run_job(
                get_fork_server(federation), source, confined=confined, scratch_parent=tmp_path
            )
            print(outcome.output)
            return get_outcome_name(outcome)

        def stat_files():
            stats = {path.name: path.stat() for path in directory.iterdir()}
            return {name: (s.st_size, s.st_mode, s.st_mtime_ns) for name, s in stats.items()}

        yield SimpleNamespace(
            run_probe=run_probe, files=stat_files, listeners=listeners, constants=constants
        )


def receive_pending(listener):
    try:
        if listener.type == socket.SOCK_DGRAM:
            return listener.recv(10)
        with listener.accept()[0] as connection:
            return connection.recv(10)
    except BlockingIOError:
        return None


def assert_all_refused(probes, federation, targets, tmp_path, first=""):
    lines = list(probes.values())
    body = f"""{HELPERS}
{first}
refused = 0
for line in {lines!r}:
    try:
        exec(line, globals() | locals())
    except PermissionError:
        refused += 1
return datasite.Contribution(sum=refused)
"""
    (tmp_path / "job.py").write_text(build_job_source(body, **targets.constants))
    before = targets.files()
    assert federation.approved(f"{tmp_path}/job.py:job").round().sum == 3 * len(lines)
    assert targets.files() == before
    assert not any(map(receive_pending, targets.listeners.values()))
