"""A local cluster that persists between commands, supervised by one background process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock

from datasite.cluster.daemons import LOG, DaemonGroup
from datasite.core.errors import DatasiteError
from datasite.core.files import is_locked

_LOCK_FILE, _PID_FILE = ".lock", ".pid"
_STOP_TIMEOUT_SECONDS = 30


def is_running(directory: Path) -> bool:
    return is_locked(directory / _LOCK_FILE)


def start_cluster(directory: Path, names: list[str]) -> None:
    """Start a supervisor for the sites in `names`, and return once all daemons listen."""
    with (directory / f".{LOG}").open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(directory), *names],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    assert supervisor.stdout is not None
    with supervisor.stdout:
        reply = supervisor.stdout.readline().decode().strip()
    if reply != "ready":
        supervisor.wait()
        raise DatasiteError(reply or f"The cluster did not start. See {log.name}.")


def stop_cluster(directory: Path) -> None:
    """Terminate the supervisor and wait for it to exit. The cluster must be running."""
    # The supervisor still holds the lock, so its PID has not been reused.
    os.kill(int((directory / _PID_FILE).read_text()), signal.SIGTERM)
    try:
        with filelock.FileLock(directory / _LOCK_FILE, timeout=_STOP_TIMEOUT_SECONDS):
            return
    except filelock.Timeout:
        raise DatasiteError("The cluster is still stopping. Try again shortly.") from None


def _supervise_daemons(directory: Path, names: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with filelock.FileLock(directory / _LOCK_FILE, timeout=1):
        (directory / _PID_FILE).write_text(str(os.getpid()))
        daemons = DaemonGroup()
        try:
            daemons.start({name: directory / name for name in names})
            print("ready", flush=True)
            while True:
                signal.pause()
        except DatasiteError as error:
            print(error, flush=True)
        finally:
            daemons.close()


if __name__ == "__main__":
    _supervise_daemons(Path(sys.argv[1]), sys.argv[2:])
