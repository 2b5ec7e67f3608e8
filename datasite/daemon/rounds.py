"""The site's side of the round protocol, and the cache of studies that are active."""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc
import numpy as np

from datasite.core.errors import DatasiteError, InvalidMessageError, RefusalError
from datasite.core.logs import log
from datasite.daemon.readiness import Readiness
from datasite.daemon.slots import WorkerSlots
from datasite.daemon.study import ActiveStudy, RoundAttempt
from datasite.policy import allowance
from datasite.request import status
from datasite.request.document import Request
from datasite.request.steps import count_bytes
from datasite.store import dataset_files, requests
from datasite.store.home import Home
from datasite.store.requests import RequestRecord
from datasite.transport import round_messages
from datasite.worker import shared_memory
from datasite.worker.forkserver import ForkServer
from datasite_crypto import Bounds, Shares, SignedKey
from datasite_proto.v1 import site_pb2 as pb
from datasite_proto.v1.request_pb2 import Failure

IDLE_SECONDS = 300
_FINISHED_IDLE_SECONDS = 1
_SWEEP_INTERVAL_SECONDS = 1
_SWEEPS_PER_ORPHAN_SCAN = 10
_SMALL_CHUNK_BYTES = 2**16

Stream = grpc.aio.ServicerContext[Any, Any]


class RoundHandler:
    def __init__(self, home: Home, workers: ForkServer, confined: bool) -> None:
        self._home, self._workers, self._confined = home, workers, confined
        self._studies: dict[str, ActiveStudy] = {}
        self._slots = WorkerSlots(lambda: home.settings.max_workers)
        self.readiness = Readiness(home)

    async def handle_round(
        self,
        stream: Stream,
        record: RequestRecord,
        open_message: pb.Open,
        check_can_run: Callable[[Request], None],
    ) -> None:
        """Serve one round on `stream`: report readiness, run the job and send the shares."""
        allowance.check_allowance(record, open_message.step)
        await self.readiness.check_site()
        study = self._get_study(record)
        check_can_run(study.request)
        study.request.steps[open_message.step].check_ranged(open_message.ranged)
        study.caller_count += 1
        try:
            ready = pb.Ready(
                key=pb.SignedKey(**vars(study.keys.signed_key)),
                agreed=study.keys.key_set_hash,
                last_number=max(record.last_number, study.claimed_number),
                answered=record.answered[open_message.step],
                approval=study.approval,
            )
            await stream.write(pb.FromSite(ready=ready).SerializeToString())
            go = await _receive_part(stream, "go")
            allowance.check_allowance(record, open_message.step, go.round)
            async with _lock_study(study, go.number):
                await self._run_round(stream, study, open_message, go)
        finally:
            study.caller_count -= 1
            study.last_used = time.monotonic()

    def _get_study(self, record: RequestRecord) -> ActiveStudy:
        """Return the cached study for `record`, creating it on first use."""
        if record.id not in self._studies:
            with self._home.read() as db:
                request = requests.load_document(db, record.id)
                data_path = dataset_files.get_referenced_paths(db).get(record.dataset)
            if not (data_path and data_path.exists()):
                raise RefusalError("its data is missing. Ask its owner to run `datasite doctor`.")
            self._studies[record.id] = ActiveStudy(
                self._home, self._workers, request, record.researcher, self._confined
            )
        return self._studies[record.id]

    async def _run_round(
        self, stream: Stream, study: ActiveStudy, open_message: pb.Open, go: pb.Go
    ) -> None:
        if go.keys or not study.keys.key_set_hash:
            keys = [SignedKey(k.identity, k.key, k.signature) for k in go.keys]
            study.keys.agree_keys(keys, go.approvals)
        inputs = await _receive_inputs(stream, study, open_message, go.inputs)
        attempt = RoundAttempt(open_message.step, go.round, go.number, open_message.ranged, inputs)
        async with self._slots.acquire_slot(study) as slot:
            result = await _compute_shares(study, attempt, slot)
        if isinstance(result, Failure):
            description = status.describe_failure(result)
            log.info("Request %s, round %d: %s", study.request.short_id, go.round, description)
            await stream.write(pb.FromSite(failure=result).SerializeToString())
            return
        await _send_share(stream, result.iter_first_share())
        if result.layout.large:
            message = await _receive_part(stream, "bounds")
            bounds = Bounds(message.weight, tuple(message.magnitudes))
            await _send_share(stream, result.iter_second_share(bounds))

    async def sweep_forever(self) -> None:
        """Periodically cancel unapproved jobs, close idle studies and erase orphaned files."""
        for sweep_count in itertools.count(1):
            await asyncio.sleep(_SWEEP_INTERVAL_SECONDS)
            if sweep_count % _SWEEPS_PER_ORPHAN_SCAN == 0:
                await asyncio.to_thread(self._home.erase_orphans)
            for study in list(self._studies.values()):
                with contextlib.suppress(DatasiteError):  # the next sweep tries again
                    self._sweep_study(study)

    def _sweep_study(self, study: ActiveStudy) -> None:
        """Cancel the job of `study` if its approval has ended, and close it if it is idle."""
        with self._home.read() as db:
            record = requests.get_request(db, study.request.id, study.researcher)
        idle_timeout = _FINISHED_IDLE_SECONDS if record.all_answered else IDLE_SECONDS
        try:
            allowance.check_approved(record)
        except RefusalError:
            study.cancel_job()
            idle_timeout = 0
        if not study.caller_count and time.monotonic() - study.last_used >= idle_timeout:
            self._slots.release_slot(study)
            self._studies.pop(record.id).close()

    def close(self) -> None:
        for study in self._studies.values():
            study.cancel_job()
            if not study.caller_count:
                study.close()


async def _send_share(stream: Stream, share: Iterable[bytes]) -> None:
    """Send `share`, batching each small chunk with the next to save per-message overhead."""
    batch: list[bytes] = []
    for chunk in share:
        batch.append(chunk)
        if len(chunk) > _SMALL_CHUNK_BYTES:
            await stream.write(round_messages.encode_payload(pb.FromSite, batch))
            batch = []
    if batch:
        await stream.write(round_messages.encode_payload(pb.FromSite, batch))


async def _receive_part(stream: Stream, part: str) -> Any:
    return expect_part(await stream.read(), part)


def expect_part(data: bytes, part: str) -> Any:
    actual_part, value = round_messages.decode_part(pb.FromCoordinator, data or b"")
    if actual_part != part:
        raise InvalidMessageError(f"the round broke off: expected a {part!r} message.")
    return value


@contextlib.asynccontextmanager
async def _lock_study(study: ActiveStudy, number: int) -> AsyncIterator[None]:
    """Run one round of `study` at a time.

    A higher `number` cancels the round in progress, whose connection may be dead.
    """
    if number <= study.claimed_number:
        raise RefusalError(f"round number {number} has been used. Run the round again.")
    study.claimed_number = number
    if study.deadline and not study.deadline.expired():
        study.deadline.reschedule(0)
    deadline = asyncio.timeout(None)
    try:
        async with deadline:
            study.deadline = deadline
            async with study.lock:
                yield
    except TimeoutError:
        raise RefusalError("a later round of this study took over. Run one at a time.") from None
    finally:
        if study.deadline is deadline:
            study.deadline = None


async def _receive_inputs(
    stream: Stream, study: ActiveStudy, open_message: pb.Open, first_chunk: bytes
) -> bytes:
    """Write the round's inputs to the study's shared tensor file, and return their hash."""
    size, offset = count_bytes(study.request.steps[open_message.step].inputs), 0
    hasher = hashlib.sha256(np.array(open_message.ranged, "<f8").tobytes())
    while first_chunk or offset < size:
        chunk, first_chunk = first_chunk or await _receive_part(stream, "inputs"), b""
        if not 0 < len(chunk) <= size - offset:
            raise InvalidMessageError("the round's inputs do not have the approved layout.")
        hasher.update(chunk)
        shared_memory.write_buffers(study.tensor_file, [chunk], offset)
        offset += len(chunk)
    return hasher.digest()


async def _compute_shares(study: ActiveStudy, attempt: RoundAttempt, slot: int) -> Shares | Failure:
    study.is_cancelled = False
    job = asyncio.get_running_loop().run_in_executor(None, study.compute_shares, attempt, slot)
    try:
        return await asyncio.shield(job)
    except asyncio.CancelledError:
        study.cancel_job()
        while not job.done():  # the study stays locked until the job returns
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([job])
        job.exception()
        raise
