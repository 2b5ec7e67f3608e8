"""The worker's entry point: preloads libraries, enters the sandbox, then serves calls.

Importing this module must not start torch's thread pools or CUDA: neither survives a fork.
"""

import contextlib
import faulthandler
import gc
import importlib
import mimetypes
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import threadpoolctl
import torch
import torch._dynamo
from torch.utils.data import DataLoader

from datasite.plans.describe import site as _describe  # noqa: F401
from datasite.plans.regression import site as _regression  # noqa: F401
from datasite.plans.training import site as _training  # noqa: F401
from datasite.worker import gpu, sandbox
from datasite.worker.job import Job
from datasite.worker.shared_memory import frame_message
from datasite_proto.v1.request_pb2 import Failure
from datasite_proto.v1.worker_pb2 import Call, Reply, Setup

sandbox.get_unavailable_reason()  # loads the bindings, which requires a subprocess
mimetypes.init()  # reads system files that a job cannot
_THREAD_POOLS = [threadpoolctl.ThreadpoolController()]
# Serialised in advance, since allocation may fail when it is needed.
_OUT_OF_MEMORY_REPLY = frame_message(
    Reply(failure=Failure(reason=Failure.OUT_OF_MEMORY)).SerializeToString()
)


def preload(module: str) -> None:
    """Import a slow module once for all workers, when the first of them needs it."""
    if module in sys.modules:
        return
    importlib.import_module(module)
    gc.freeze()
    _THREAD_POOLS.append(threadpoolctl.ThreadpoolController())


def main(descriptors: list[int]) -> None:
    calls, replies, output, data_file, tensor_file = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(2)
    # The pipes stay open until exit, so the daemon receives the final output and exit code.
    with (
        open(calls, "rb", closefd=False) as incoming,
        open(replies, "wb", closefd=False) as outgoing,
    ):
        messages = _iter_messages(incoming)
        setup = Setup.FromString(next(messages))
        _initialise_worker(setup)
        job = Job(setup.request, data_file, tensor_file)
        for message in messages:
            try:
                with _redirect_output(output):
                    result = job.handle_call(Call.FromString(message))
                    reply = frame_message(result.SerializeToString())
            except MemoryError:
                reply = _OUT_OF_MEMORY_REPLY
            outgoing.write(reply)
            outgoing.flush()


@contextlib.contextmanager
def _redirect_output(output: int) -> Iterator[None]:
    """Redirect stdout and stderr to a new stream, in case the last round closed its own."""
    stream = open(output, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = stream
    yield
    for target in (stream, sys.__stdout__):  # not closed: a log handler may reuse it later
        if target and not target.closed:
            target.flush()


def _iter_messages(pipe: BinaryIO) -> Iterator[bytes]:
    while length := pipe.read(4):
        yield pipe.read(int.from_bytes(length, "little"))


def _initialise_worker(setup: Setup) -> None:
    os.chdir(setup.scratch)
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = setup.scratch
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = setup.scratch
    os.environ["USER"] = "job"  # otherwise `getpass` reads the system's user database
    with_gpu = gpu.select_device(setup.device, setup.slot)
    sandbox.limit_resources(setup.memory_bytes, setup.file_bytes, with_gpu)
    if setup.confined:
        sandbox.enter_sandbox(Path(setup.scratch), gpu.start_cuda if with_gpu else None)
    elif with_gpu:
        gpu.start_cuda()
    if setup.threads:
        _THREAD_POOLS[-1].limit(limits=setup.threads)
        torch.set_num_threads(setup.threads)
    # Otherwise scikit-learn asks joblib, which counts one core when it may start no process.
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    # Every worker inherits the same random state.
    np.random.seed()
    torch.seed()
    _load_batches_in_process()
    # With `fork`, a process pool fails with a permission error, not a pickling error.
    multiprocessing.set_start_method("fork", force=True)
    # ThreadPool gets its locks from this context, and the default ones need /dev/shm.
    vars(multiprocessing.get_context())["Lock"] = threading.Lock
    # Landlock cannot restrict chmod and utime to one directory, so copies skip them.
    shutil.copymode = shutil.copystat = lambda *_, **__: None


def _load_batches_in_process() -> None:
    original_iter = DataLoader.__iter__

    def iterate_in_process(loader: DataLoader[Any]) -> Any:
        original = loader.num_workers, loader.timeout
        loader.num_workers = loader.timeout = 0
        try:
            return original_iter(loader)
        finally:
            loader.num_workers, loader.timeout = original

    DataLoader.__iter__ = iterate_in_process  # type: ignore[method-assign, assignment, unused-ignore]
