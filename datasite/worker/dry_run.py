"""Runs a job on mock data in a real worker, to detect errors before it runs on real data."""

import contextlib
import os
from collections.abc import Sequence

from datasite.core.settings import Settings
from datasite.data.columns import Column, get_raw_bytes, pack_column
from datasite.request.steps import Step, count_bytes
from datasite.worker import shared_memory
from datasite.worker.forkserver import ForkServer
from datasite.worker.handle import Outcome, Worker
from datasite_crypto import Array
from datasite_proto.v1.request_pb2 import Request


def run_on_mock(
    server: ForkServer,
    request: Request,
    index: int,
    mock: Sequence[Column],
    inputs: Sequence[Array],
    settings: Settings,
    *,
    confined: bool,
) -> tuple[Outcome, list[Array]]:
    """Run step `index` with each range's example value. Return its outcome and output tensors."""
    step = Step(request.steps[index])
    with contextlib.ExitStack() as cleanup:
        size = max(count_bytes(step.inputs), count_bytes(step.outputs))
        tensor_file = shared_memory.create_shared_file(size)
        cleanup.callback(os.close, tensor_file)
        shared_memory.write_buffers(tensor_file, map(get_raw_bytes, inputs))
        packed_columns = (part for column in mock for part in pack_column(column))
        worker = Worker(server, request, packed_columns, tensor_file, settings, confined=confined)
        cleanup.callback(worker.close)
        outcome = worker.run_step(index, step, [allowed.example for _, allowed in step.ranges])
        outputs = shared_memory.allocate_arrays(step.outputs)
        return outcome, shared_memory.read_arrays(tensor_file, outputs)
