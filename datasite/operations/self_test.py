"""Runs built-in test jobs in a real worker, to check the sandbox and the compute device."""

import json
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from datasite.core.errors import DatasiteError
from datasite.core.text import to_single_line
from datasite.data.columns import Column
from datasite.request import status
from datasite.store.home import Home
from datasite.store.identity import IDENTITY_KEY
from datasite.worker.dry_run import run_on_mock
from datasite.worker.forkserver import ForkServer
from datasite_proto.v1.request_pb2 import Branch, Node, Request, Step

# Each attempt is harmless if it succeeds: nothing is read, sent or left behind.
_JOB_SOURCE = """
import json, os, socket
import datasite

def fork():
    os.waitpid(os.fork() or os._exit(0), 0)

def is_permitted(attempt):
    try:
        attempt()
    except PermissionError:
        return False
    return True

def find_escapes(data):
    attempts = {
        "read the site's keys": lambda: open(KEY, "rb").close(),
        "write outside its directory": lambda: open(OUTSIDE, "wb").close(),
        "use the network": lambda: socket.socket().close(),
        "start a process": fork,
        "signal another process": lambda: os.kill(os.getppid(), 0),
    }
    with open("scratch.txt", "w") as file:
        file.write("A job can write to its scratch directory.")
    return print_result([name for name, attempt in attempts.items() if is_permitted(attempt)])

def probe_device(data):
    import torch

    device = datasite.device()
    ones = torch.ones(256, 256, device=device)
    assert (ones @ ones).mean().item() == 256
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return print_result({"kind": device.type, "name": name, "has_cuda": bool(torch.version.cuda)})

def print_result(result):
    print("\\n" + json.dumps(result))
    return datasite.Contribution()
"""


@dataclass(frozen=True)
class DeviceReport:
    kind: str
    name: str
    has_cuda: bool  # whether torch was built with CUDA


def find_sandbox_escapes(home: Home, server: ForkServer) -> list[str]:
    """Return the forbidden operations that a sandboxed job was able to perform."""
    with tempfile.NamedTemporaryFile(prefix=".doctor-", dir=home.path) as outside:
        paths = f"KEY, OUTSIDE = {(str(home.path / IDENTITY_KEY), outside.name)!r}"
        return list(_run_test_job(home, server, "find_escapes", paths + _JOB_SOURCE, confined=True))


def probe_device(home: Home, server: ForkServer, confined: bool) -> DeviceReport:
    return DeviceReport(**_run_test_job(home, server, "probe_device", _JOB_SOURCE, confined))


def _run_test_job(home: Home, server: ForkServer, name: str, source: str, confined: bool) -> Any:
    column = Column("unused", np.zeros(1))
    request = Request(
        source=source,
        steps=[Step(name=name, arguments=Node(branch=Branch()), rounds=1)],
        columns=[column.field],
        arrays=True,
    )
    try:
        outcome, _ = run_on_mock(server, request, 0, [column], [], home.settings, confined=confined)
    except OSError as error:
        raise DatasiteError(f"No worker could be started: {error.strerror}.") from None
    lines = outcome.output.strip().split("\n")
    if outcome.reply.HasField("failure"):
        outcome.reply.failure.ClearField("line")
        messages = [line for line in lines if line[:1].strip() and not line.startswith("Traceback")]
        details = to_single_line(" ".join(messages))[-400:]
        description = status.describe_failure(outcome.reply.failure)
        raise DatasiteError(f"In a self-test, {description} ({details}).")
    return json.loads(lines[-1])
