"""Runs the documentation's code blocks in order, in one shell or one Python session."""

import contextlib
import io
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from datasite.store.home import find_free_address
from support.cluster import run_in_process

# Daemons run as subprocesses. Other commands are forwarded to the test process, which has already
# imported their modules.
_PRELUDE = r"""
set -eo pipefail
forward_command() {
  echo "${@@Q}" >&$LINE
  read -ru $LINE
  cat $PRINTED
}
datasite() {
  case $1 in serve | relay) exec datasite "$@" ;; esac
  forward_command datasite "$@"
}
researcher() { forward_command researcher "$@"; }
wait_until_serving() {
  local ready='is serving on|Connected to the relay|Relaying on'
  until [ $(grep -cE "$ready" $LOG) -ge $(jobs -pr | wc -l) ]; do sleep 0.05; done
}
"""
_CLEANUP = "kill $(jobs -p) 2> /dev/null || true; wait"


def run_shell_blocks(blocks):
    """Run the blocks in the working directory, confirming every prompt. Return their stdout."""
    script = _localize_script("wait_until_serving\n".join(block.text for block in blocks))
    test_socket, shell_socket = socket.socketpair()
    test_socket.settimeout(120)
    with tempfile.TemporaryDirectory() as directory, test_socket:
        output, log, printed = (Path(directory, name) for name in ("output", "log", "printed"))
        with shell_socket, output.open("w") as stdout, log.open("a") as stderr:
            shell = subprocess.Popen(
                ["bash", "-c", f"{_PRELUDE}trap '{_CLEANUP}' EXIT\n{script}"],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[shell_socket.fileno()],
                env=os.environ
                | {"LINE": str(shell_socket.fileno()), "LOG": log, "PRINTED": printed},
                start_new_session=True,
            )
        try:
            with test_socket.makefile() as lines:
                for line in lines:
                    printed.write_text(run_in_process(*shlex.split(line), input="y\n").stdout)
                    test_socket.sendall(b"0\n")
            assert shell.wait(120) == 0
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
            print(log.read_text(), file=sys.stderr)
            raise
        return output.read_text()


def _localize_script(script):
    """Replace the example hosts with free loopback ports, and make backup paths relative."""
    used_addresses = set()
    for address in set(re.findall(r"\w+\.example\.org:\d+", script)):
        used_addresses.add(free_address := find_free_address(used_addresses))
        script = script.replace(address, free_address)
    script = script.replace("/var/backups/datasite/", "")
    assert not re.search(r"example\.org| /(etc|opt|usr|var)/", script), script
    return script


def run_python_blocks(blocks, session):
    """Run the blocks with the session's variables, and add to them. Return what they print."""
    session["__name__"] = "__main__"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for block in blocks:
            descriptor, path = tempfile.mkstemp(".py", Path(block.page).stem, ".")
            with open(descriptor, "w") as file:  # a job's source is read from its file
                file.write(block.text)
            exec(compile(block.text, path, "exec"), session)
    return printed.getvalue()


def find_processes_in(directory):
    processes = psutil.process_iter(["cwd", "status"])
    matches = [
        p for p in processes if p.info["cwd"] == str(directory) and p.info["status"] != "zombie"
    ]
    return [process for process in matches if process.pid != os.getpid()]
