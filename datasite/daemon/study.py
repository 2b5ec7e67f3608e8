"""An active study at one site: its keys, its worker and the computation of its shares."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasite_crypto as crypto
from datasite.core.errors import RefusalError
from datasite.policy import allowance, per_site
from datasite.request import status
from datasite.request.document import Request
from datasite.request.steps import count_bytes
from datasite.store import datasets, requests, rounds
from datasite.store.home import Home
from datasite.worker import shared_memory
from datasite.worker.forkserver import ForkServer
from datasite.worker.handle import Outcome, Worker
from datasite_proto.v1.request_pb2 import Failure

SCRATCH = "scratch"
_MAX_LOCAL_VALUES = 256  # values per round that are stored for the owner


@dataclass(frozen=True)
class RoundAttempt:
    """One attempt at a round, as requested by the coordinator."""

    step: int
    round: int
    number: int
    ranged: Sequence[float]
    inputs_hash: bytes  # the tensors are in the study's tensor file


class ActiveStudy:
    def __init__(
        self, home: Home, workers: ForkServer, request: Request, researcher: str, confined: bool
    ) -> None:
        self._home, self._workers, self._confined = home, workers, confined
        self.request, self.researcher = request, researcher
        roster = [member.identity for member in request.message.roster]
        request_id = bytes.fromhex(request.id)
        self.keys = crypto.StudyKeys(
            home.identity, request_id, roster, min_sites=request.min_site_count
        )
        self.approval = b""  # signed approval; partners need it only to run without this site
        if request.message.min_sites:
            self.approval = crypto.sign_approval(home.identity, request_id)
        sizes = [count_bytes(part) for s in request.steps for part in (s.inputs, s.outputs)]
        self.tensor_file = shared_memory.create_shared_file(max(sizes))
        self._result_buffers: dict[int, list[crypto.Array]] = {}
        self._worker: Worker | None = None
        self.is_cancelled = False
        # State for RoundHandler, which runs one round of a study at a time.
        self.lock = asyncio.Lock()
        self.claimed_number = 0
        self.deadline: asyncio.Timeout | None = None
        self.caller_count = 0
        self.last_used = time.monotonic()

    def compute_shares(self, attempt: RoundAttempt, slot: int) -> crypto.Shares | Failure:
        """Record the round, run the job and store its outcome, all before returning any result."""
        home, step = self._home, self.request.steps[attempt.step]
        with home.write() as db:
            record = requests.get_request(db, self.request.id, self.researcher)
            allowance.start_round(
                db, record, attempt.step, step.name, attempt.round, attempt.number
            )
        keys = self.keys.derive_round_keys(attempt.step, attempt.number, attempt.inputs_hash)
        outcome = self._run_job(attempt, slot)
        result: crypto.Shares | Failure = outcome.reply.failure
        statistics: dict[str, Any] = {}
        if not outcome.reply.HasField("failure"):
            result, statistics = self._build_shares(attempt, keys, outcome.reply.weight)
        summary = (
            rounds.ANSWERED
            if isinstance(result, crypto.Shares)
            else status.describe_failure(result)
        )
        refusal = RefusalError("the round was abandoned.") if self.is_cancelled else None
        with home.write(durable=False) as db:  # the round count is already durable
            record = requests.get_request(db, self.request.id, self.researcher)
            try:
                allowance.check_approved(record)  # the owner may have revoked it meanwhile
            except RefusalError as error:
                refusal = error
            if refusal:
                summary = f"stopped: {refusal}"
            elif isinstance(result, crypto.Shares):
                allow_skips = bool(self.request.message.min_sites)
                rounds.mark_answered(db, record, attempt.step, attempt.round, allow_skips)
            rounds.record_outcome(db, record, attempt.number, summary, outcome.output, statistics)
        if refusal:
            raise refusal
        return result

    def _run_job(self, attempt: RoundAttempt, slot: int) -> Outcome:
        if self._worker is None or not self._worker.is_ready():
            self._start_worker(slot)
        assert self._worker is not None
        if self.is_cancelled:
            self._worker.interrupt()
        return self._worker.run_step(attempt.step, self.request.steps[attempt.step], attempt.ranged)

    def _start_worker(self, slot: int) -> None:
        home, message = self._home, self.request.message
        self.release_worker()
        with home.read() as db:
            # Check in the same transaction, so that the rows belong to the approved version.
            allowance.check_approved(requests.get_request(db, self.request.id, self.researcher))
            self._dataset = datasets.get_dataset(db, message.dataset)
            names = [field.name for field in message.columns]
            self._worker = Worker(
                self._workers,
                message,
                datasets.read_packed_columns(db, message.dataset, names, mock=False),
                self.tensor_file,
                home.settings,
                confined=self._confined,
                scratch_parent=home.path / SCRATCH,
                slot=slot,
            )

    def _build_shares(
        self, attempt: RoundAttempt, keys: crypto.RoundKeys, weight: float
    ) -> tuple[crypto.Shares | Failure, dict[str, Any]]:
        """Mask the job's results. Also return the local statistics to store for the owner."""
        step, sites = self.request.steps[attempt.step], self.keys.sites
        layout = step.get_layout(len(sites))
        if attempt.step not in self._result_buffers:
            self._result_buffers[attempt.step] = shared_memory.allocate_arrays(step.outputs)
        results = shared_memory.read_arrays(self.tensor_file, self._result_buffers[attempt.step])
        statistics: dict[str, Any] = {"weight": weight}
        remaining = _MAX_LOCAL_VALUES
        for index, (tensor, values) in enumerate(zip(step.outputs, results, strict=True)):
            is_model = tensor.averaged and tensor.size > 1
            if index in step.per_site.values() or (not is_model and tensor.size <= remaining):
                statistics[tensor.name], remaining = values.tolist(), remaining - tensor.size
        if step.per_site:
            min_rows = self._dataset.get_min_rows_for_people(self._home.settings.small_count)
            site_index = sites.index(self.keys.signed_key.identity)
            results, statistics["withheld"] = per_site.append_table(
                step, results, site_index, len(sites), self._dataset.rows, min_rows
            )
        try:
            return crypto.Shares(layout, keys, results, weight), statistics
        except crypto.UnrepresentableError as error:
            return Failure(reason=Failure.NOT_FINITE, tensor=error.name), statistics
        except crypto.InvalidWeightError:
            return Failure(reason=Failure.BAD_WEIGHT), statistics

    def cancel_job(self) -> None:
        """Interrupt the job that `compute_shares` is running in another thread."""
        self.is_cancelled = True
        if worker := self._worker:
            worker.interrupt()

    def release_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def close(self) -> None:
        self.release_worker()
        os.close(self.tensor_file)
