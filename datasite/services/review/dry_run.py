"""The owner's dry run of a request: its steps run in the sandbox, on the mock and no real row."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from datasite.core.errors import DatasiteError
from datasite.data import mock
from datasite.data.columns import unpack_columns
from datasite.request.status import Status, describe_failure
from datasite.store import datasets, requests
from datasite.store.home import Home
from datasite.worker import WORKER_MODULE, sandbox
from datasite.worker.dry_run import run_on_mock
from datasite.worker.forkserver import ForkServer
from datasite_crypto import Array, Tensor


@dataclass(frozen=True)
class StepOutcome:
    """One step's dry run. `weight` and `tensors` are set only if `failure` is None."""

    step: str
    output: str  # what the job printed, not escaped
    failure: str | None = None
    weight: float = 0
    tensors: dict[str, Array] = field(default_factory=dict)


def dry_run_request(home: Home, prefix: str) -> Iterator[StepOutcome]:
    """Run each step of the request once, and yield its outcome as soon as it ends."""
    with home.read() as db:
        record = requests.find_by_prefix(db, prefix)
        if record.status is not Status.PENDING and not record.is_runnable:
            raise DatasiteError(f"Request {record.short_id} is {record.status}, so it cannot run.")
        request = requests.load_document(db, record.id)
        description = datasets.get_dataset(db, record.dataset).description
        names = [column.name for column in request.message.columns]
        owner_mock = b"".join(datasets.read_packed_columns(db, record.dataset, names, mock=True))
    if request.plan:
        request.plan.check_supported()
    if (reason := sandbox.get_unavailable_reason()) and request.message.source:
        raise DatasiteError(f"This machine cannot confine a researcher's code: {reason}.")
    columns = unpack_columns(owner_mock) if owner_mock else mock.generate_mock(description)
    with contextlib.closing(ForkServer(WORKER_MODULE)) as server:
        for index, step in enumerate(request.steps):
            inputs = [*map(_generate_input, step.inputs)]
            outcome, results = run_on_mock(
                server, request.message, index, columns, inputs, home.settings, confined=not reason
            )
            if outcome.reply.HasField("failure"):
                failure = describe_failure(outcome.reply.failure)
                yield StepOutcome(step.name, outcome.output, failure)
            else:
                tensors = {t.name: array for t, array in zip(step.outputs, results, strict=True)}
                yield StepOutcome(step.name, outcome.output, None, outcome.reply.weight, tensors)


def _generate_input(tensor: Tensor) -> Array:
    """Return small positive values, which are valid as model weights and as scales."""
    if tensor.dtype.kind in "iu" and not tensor.shape:  # a count or a round number
        return np.ones((), tensor.dtype)
    values = np.random.default_rng(0).uniform(0.05, 0.15, tensor.shape)
    return np.asarray(values).astype(tensor.dtype)
