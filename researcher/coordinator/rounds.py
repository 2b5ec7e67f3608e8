"""Runs rounds across the roster: readiness check, key exchange, inputs and aggregation."""

import asyncio
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import datasite_crypto as crypto
from datasite.core.text import format_count, format_list
from datasite.data.columns import get_raw_bytes
from datasite.request.document import Request
from datasite_proto.v1 import site_pb2 as pb
from datasite_proto.v1.request_pb2 import Failure
from researcher.coordinator.approvals import Approvals
from researcher.coordinator.connection import Connection
from researcher.coordinator.event_loop import gather_sites, merge_errors
from researcher.coordinator.readiness import ReadinessCheck
from researcher.coordinator.streams import RoundStream, serialize_message
from researcher.coordinator.totals import decode_total, explain_aggregation_error
from researcher.coordinator.transfer_limiter import TransferLimiter
from researcher.errors import JobFailedError, StudyError, UnreachableError
from researcher.plans.run import Total

_MAX_CONSECUTIVE_KILLS = 3  # beyond this, the site is probably out of memory
_MAX_DISCONNECTS = 2  # per round, after which the site is omitted if min_sites allows
_EXPLAINED_ERRORS = (crypto.ZeroWeightError, crypto.DtypeOverflowError, crypto.MaskMismatchError)


@dataclass(frozen=True)
class RoundCall:
    """A round's step index and arguments. If `sites` is None, any quorum may take part."""

    step: int
    tensors: Sequence[crypto.Array]
    ranged_values: Sequence[float]
    sites: Sequence[str] | None = None


class Coordinator:
    def __init__(
        self, request: Request, connections: Mapping[str, Connection], approvals: Approvals
    ) -> None:
        self._request, self._approvals = request, approvals
        self._aggregators: dict[int, crypto.Aggregator] = {}
        self._lock = asyncio.Lock()
        self._last_number = 0
        self._reported_absent: set[str] = set()  # sites last reported as absent
        self._reported_repeats: dict[int, int] = {}  # per step, the last round reported as repeated
        self.readiness = ReadinessCheck(request, connections, approvals)
        self.next_rounds: dict[int, int] = {}  # each step's next round, once it is known
        self.notices: deque[str] = deque()  # messages to print for the researcher

    async def run_round(self, call: RoundCall, timeout: float | None) -> Total:
        """Retry until the round succeeds. An attempt that reached the job costs a retry."""
        try:
            async with asyncio.timeout(timeout), self._lock:
                return await self._run_with_retries(call)
        except TimeoutError:
            readiness, details = self.readiness, ""
            if readiness.is_stalled:
                details = f" {merge_errors(readiness.absent)}{readiness.quorum_explanation}"
            pending = readiness.format_pending_sites() or "a concurrent round"
            raise UnreachableError(
                f"After {timeout:g} s the round still waits for {pending}.{details} "
                "Completed rounds are not lost: run it again to resume."
            ) from None

    async def _run_with_retries(self, call: RoundCall) -> Total:
        open_message = pb.Open(id=self._request.id, step=call.step, ranged=call.ranged_values)
        kill_count, attempt_count, disconnect_counts = 0, 0, Counter[str]()
        while True:
            flaky = {
                name: UnreachableError(
                    f"{name} disconnected from this round {count} times. Tell its owner."
                )
                for name, count in disconnect_counts.items()
                if count >= _MAX_DISCONNECTS
            }
            attempt_count += 1
            try:
                ready = await self.readiness.wait_until_ready(open_message, call.sites, flaky)
                return await self._attempt_round(call, ready)
            except UnreachableError:
                disconnected = [n for n, s in self.readiness.streams.items() if s.disconnected]
                disconnect_counts.update(disconnected)
                failure = f"The connection to {format_list(disconnected)} was lost"
            except JobFailedError as error:
                kill_count += 1
                if error.reason != Failure.KILLED or kill_count == _MAX_CONSECUTIVE_KILLS:
                    raise
                failure = "A site's worker was killed"
            except _EXPLAINED_ERRORS as error:
                raise explain_aggregation_error(error, self.next_rounds[call.step]) from None
            except crypto.ProtocolError as error:
                raise StudyError(
                    f"A site violated the protocol: {error}. Contact the owners."
                ) from None
            finally:
                self.readiness.close_streams()
            failure += f" in round {self.next_rounds.get(call.step, 1)}"
            # Otherwise a connection that always fails would exhaust the approved rounds.
            if attempt_count > max(self._request.message.retries, _MAX_CONSECUTIVE_KILLS):
                raise UnreachableError(
                    f"{failure}, which has now failed {attempt_count} times. Completed rounds are "
                    "not lost: ask the owner to check the site, then run it again to resume."
                )
            self.notices.append(f"{failure}. Running that round again costs a retry.")
            await asyncio.sleep(0.1 * attempt_count)

    async def _attempt_round(self, call: RoundCall, ready: Mapping[str, pb.Ready]) -> Total:
        streams = self.readiness.streams
        keys = [site.key for site in ready.values()]
        signed_keys = [crypto.SignedKey(k.identity, k.key, k.signature) for k in keys]
        key_set_hash = crypto.hash_key_set(signed_keys)
        # The previous number may still be in transit to a site, on an abandoned connection.
        number = max(self._last_number, *(site.last_number for site in ready.values())) + 1
        self._last_number = number
        finished = self.get_last_finished_round([site.answered for site in ready.values()])
        round_number = self.next_rounds.setdefault(call.step, finished + 1)
        if finished > max(round_number, self._reported_repeats.get(call.step, 0)):
            self._reported_repeats[call.step] = finished
            self.notices.append(
                f"Rounds {round_number} to {finished} ran after the last checkpoint. Running them "
                f"again costs {format_count(finished + 1 - round_number, 'retry', 'retries')}."
            )
        layout = self._request.steps[call.step].get_layout(len(streams))
        aggregator = self._aggregators.get(call.step)
        if aggregator is None or aggregator.layout is not layout:
            aggregator = self._aggregators[call.step] = crypto.Aggregator(layout)
        aggregator.begin_round()
        for stream in streams.values():
            stream.subject = f"round {round_number}"
        go = pb.Go(number=number, round=round_number)
        if any(site.agreed != key_set_hash for site in ready.values()):
            go.keys.extend(keys)
            go.approvals.extend(self._approvals.get_for_omitted(ready))
        await _collect_first_shares(streams, go, call.tensors, aggregator.first)
        if bounds := aggregator.compute_bounds():
            await _collect_second_shares(streams, bounds, aggregator.second)
        self.readiness.keep_streams_open()
        total = decode_total(self._request.steps[call.step], list(streams), aggregator)
        self.next_rounds[call.step] = round_number + 1
        self._report_participation(round_number, list(streams))
        return total

    def _report_participation(self, round_number: int, present: list[str]) -> None:
        absent = self.readiness.absent
        newly_absent = {n: e for n, e in absent.items() if n not in self._reported_absent}
        if newly_absent:
            self.notices.append(
                f"Round {round_number} continued without {format_list(newly_absent, None)}, "
                f"as min_sites allows. {merge_errors(newly_absent)}"
            )
        if rejoined := [name for name in present if name in self._reported_absent]:
            self.notices.append(
                f"{format_list(rejoined, None)} took part again in round {round_number}."
            )
        self._reported_absent = self._reported_absent - {*rejoined} | newly_absent.keys()

    def get_last_finished_round(self, answered: Sequence[int]) -> int:
        """Return the last round that a quorum answered, or that a later round followed."""
        return max(min(sorted(answered)[-self._request.min_site_count :]), max(answered) - 1)


async def _collect_first_shares(
    streams: Mapping[str, RoundStream],
    go: pb.Go,
    tensors: Sequence[crypto.Array],
    accumulator: crypto.ShareAccumulator,
) -> None:
    byte_count = sum(tensor.nbytes for tensor in tensors)
    inputs = list(_iter_chunks(tensors, crypto.choose_chunk_size(byte_count)))
    go.inputs = b"".join(inputs.pop(0)) if inputs else b""
    message = serialize_message(go=go)
    with TransferLimiter(byte_count, len(streams)) as limiter:
        arguments = message, inputs, accumulator, limiter
        await gather_sites({n: s.collect_first_share(*arguments) for n, s in streams.items()})


async def _collect_second_shares(
    streams: Mapping[str, RoundStream], bounds: crypto.Bounds, accumulator: crypto.ShareAccumulator
) -> None:
    wire_bounds = pb.Bounds(weight=bounds.weight, magnitudes=bounds.magnitudes)
    message = serialize_message(bounds=wire_bounds)
    with TransferLimiter(accumulator.share_bytes, len(streams)) as limiter:
        arguments = message, accumulator, limiter
        await gather_sites({n: s.collect_second_share(*arguments) for n, s in streams.items()})


def _iter_chunks(tensors: Sequence[crypto.Array], chunk_size: int) -> Iterator[list[memoryview]]:
    """Yield the tensors' concatenated bytes, in chunks of `chunk_size` except for the last."""
    pieces: list[memoryview] = []
    free_bytes = chunk_size
    for tensor in tensors:
        remaining = get_raw_bytes(tensor)
        while remaining:
            pieces.append(remaining[:free_bytes])
            remaining, free_bytes = remaining[free_bytes:], free_bytes - len(pieces[-1])
            if not free_bytes:
                yield pieces
                pieces, free_bytes = [], chunk_size
    if pieces:
        yield pieces
