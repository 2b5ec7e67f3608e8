"""Runs source text in a real worker, with or without the sandbox."""

import contextlib
import os
import textwrap

import numpy as np

from datasite.core.settings import Settings
from datasite.data.columns import Column, pack_column
from datasite.request.steps import Step
from datasite.worker import shared_memory
from datasite.worker.handle import Worker
from datasite_proto.v1 import request_pb2 as pb

COLUMNS = [
    Column("x", np.linspace(-1, 1, 40)),
    Column("y", np.arange(40) // 20),
    Column("ward", np.arange(40, dtype=np.int32) % 2, ["east", "west"]),
]
STEP = pb.Step(name="job", rounds=1, arguments=pb.Node(branch=pb.Branch()))


def build_job_source(body, **constants):
    """Return the source of a job with the given `body`, which starts at line 3."""
    assignments = "".join(f"; {name} = {value!r}" for name, value in constants.items())
    return (
        f"import ctypes, datasite, os, sys, time, numpy as np, pandas as pd, torch{assignments}\n"
        "def job(data):\n"
        f"{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
        "    return datasite.Contribution(sum={'rows': len(data)})\n"
    )


@contextlib.contextmanager
def start_worker(server, source, *, confined=True, scratch_parent=None, **limits):
    """Yield a function that runs one round and returns its outcome."""
    request = pb.Request(source=source, columns=[c.field for c in COLUMNS], steps=[STEP])
    packed = [part for column in COLUMNS for part in pack_column(column)]
    settings = Settings("localhost:1", "localhost:1", **{"job_seconds": 100, **limits})
    tensor_file = shared_memory.create_shared_file(0)
    worker = Worker(
        server,
        request,
        packed,
        tensor_file,
        settings,
        confined=confined,
        scratch_parent=scratch_parent,
    )
    try:
        yield lambda: worker.run_step(0, Step(STEP), [])
    finally:
        worker.close()
        os.close(tensor_file)


def run_job(server, source, **options):
    with start_worker(server, source, **options) as run_round:
        return run_round()


def get_outcome_name(outcome):
    """Return "ok", or the name of the reason for the failure."""
    reply = outcome.reply
    return pb.Failure.Reason.Name(reply.failure.reason) if reply.HasField("failure") else "ok"


def get_fork_server(federation):
    """Return the cluster's fork server, so that torch is loaded only once."""
    return federation.sites.workers()
