"""The readiness check before a round. It costs no retry, so it repeats until a quorum is ready."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from datasite.core.text import format_list
from datasite.request.document import Request
from datasite_proto.v1 import site_pb2 as pb
from researcher.coordinator.approvals import Approvals
from researcher.coordinator.connection import Connection
from researcher.coordinator.event_loop import merge_errors
from researcher.coordinator.streams import RoundStream
from researcher.errors import StudyError, UnreachableError, make_no_answer_error

READY_TIMEOUT_SECONDS = 10  # wait for an optional site that took part in the previous round
_GRACE_SECONDS = 1  # wait for any optional site, once a quorum is ready
_MAX_READY_AGE_SECONDS = 2  # an older Ready is stale: the site may have gone down since
_POLL_SECONDS = 0.1
_IDLE_SECONDS = 1
_MAX_BACKOFF_SECONDS = 5
_SAME_SITES_EXPLANATION = (
    " This step depends on earlier rounds, so it needs the same sites, whatever min_sites allows. "
    "If a site is permanently unavailable, submit the study again."
)
_APPROVAL_EXPLANATION = (
    " min_sites omits a site only after it has confirmed its owner's approval, because an "
    "aggregate without it can reveal its contribution."
)


class ReadinessCheck:
    def __init__(
        self, request: Request, connections: Mapping[str, Connection], approvals: Approvals
    ) -> None:
        self._request, self._connections, self._approvals = request, connections, approvals
        self.streams: dict[str, RoundStream] = {}
        self.absent: dict[str, StudyError] = {}  # each non-ready site's error in the last check
        self.is_stalled = False  # whether absent sites block the round
        self.quorum_explanation = ""  # why min_sites does not allow omitting them
        self._idle_streams: dict[str, RoundStream] = {}
        self._idle_timer: asyncio.TimerHandle | None = None
        self._omitted_sites: set[str] = set()  # omitted from the last round that requested them

    def format_pending_sites(self) -> str:
        """Return the sites that the round is waiting for. Any thread may call this."""
        if self.is_stalled:
            errors = self.absent.items()
            labels = (f"{n} ({e.cause})" for n, e in errors if isinstance(e, UnreachableError))
            return format_list(labels, 4)
        return format_list((name for name, stream in self.streams.items() if stream.is_pending), 4)

    async def wait_until_ready(
        self,
        open_message: pb.Open,
        required_sites: Sequence[str] | None,
        flaky: Mapping[str, StudyError],
    ) -> dict[str, pb.Ready]:
        """Return the Ready message of each site that will take part.

        All `required_sites` must be ready; if that is None, the request's minimum count suffices.
        Sites in `flaky` are omitted if the others form a quorum.
        """
        names = required_sites or list(self._connections)
        min_count = len(names) if required_sites else self._request.min_site_count
        start_time, was_stale = time.monotonic(), False
        deadline = start_time + READY_TIMEOUT_SECONDS
        self.absent, self.is_stalled = {}, False
        while True:
            poll_time = time.monotonic()
            responses = await self._poll_sites(names, open_message, min_count, deadline)
            ready = {n: r for n, r in responses.items() if isinstance(r, pb.Ready)}
            absent = {n: r for n, r in responses.items() if isinstance(r, StudyError)}
            refusals = {n: e for n, e in absent.items() if not isinstance(e, UnreachableError)}
            self._approvals.add({name: response.approval for name, response in ready.items()})
            has_run = not ready or any(response.last_number for response in ready.values())
            blocked = any(self._approvals.is_required(name, has_run) for name in refusals)
            unconfirmed = any(name not in self._approvals for name in absent)
            needs_same_sites = min_count > self._request.min_site_count
            self.quorum_explanation = _SAME_SITES_EXPLANATION if needs_same_sites else ""
            if self._request.message.min_sites and (blocked or unconfirmed):
                self.quorum_explanation = _APPROVAL_EXPLANATION
            if blocked or len(names) - len(refusals) < min_count:
                error = merge_errors(refusals)
                explanation = self.quorum_explanation
                raise StudyError(f"{error}{explanation}") if explanation else error
            if flaky and len(ready.keys() - flaky.keys()) >= min_count:
                ready = {name: response for name, response in ready.items() if name not in flaky}
                absent |= flaky
            now = time.monotonic()
            expected = absent.keys() - refusals.keys() - flaky.keys() - self._omitted_sites
            has_quorum = len(ready) >= min_count and not unconfirmed
            has_quorum = has_quorum and (not expected or now - start_time >= READY_TIMEOUT_SECONDS)
            self.absent, self.is_stalled = absent, not has_quorum
            is_stale = now - poll_time > _MAX_READY_AGE_SECONDS
            if has_quorum and (was_stale or not is_stale):
                self._omitted_sites = self._omitted_sites - ready.keys() | absent.keys()
                for name in absent:
                    self.streams[name].close()
                self.streams = {name: self.streams[name] for name in ready}
                return ready
            was_stale = is_stale and has_quorum
            self.close_streams()
            if not has_quorum:
                await asyncio.sleep(min(0.1 + (now - start_time) / 10, _MAX_BACKOFF_SECONDS))

    async def _poll_sites(
        self, names: Sequence[str], open_message: pb.Open, min_count: int, deadline: float
    ) -> dict[str, pb.Ready | StudyError]:
        source = self._request.message.source
        self.streams = {
            name: self._idle_streams.pop(name)
            if name in self._idle_streams
            else RoundStream(self._connections[name], source)
            for name in names
        }
        tasks = {n: asyncio.create_task(s.open(open_message)) for n, s in self.streams.items()}
        last_no_quorum_time = time.monotonic()
        try:
            while (await asyncio.wait(tasks.values(), timeout=_POLL_SECONDS))[1]:
                now = time.monotonic()
                results = [task.result() for task in tasks.values() if task.done()]
                if sum(isinstance(result, pb.Ready) for result in results) < min_count:
                    last_no_quorum_time = now
                expected = {n for n, task in tasks.items() if not task.done()} - self._omitted_sites
                if now - last_no_quorum_time > _GRACE_SECONDS and (not expected or now > deadline):
                    break
            return {
                n: task.result() if task.done() else make_no_answer_error(n)
                for n, task in tasks.items()
            }
        finally:
            for task in tasks.values():
                task.cancel()

    def close_streams(self) -> None:
        for name, stream in self.streams.items():
            if stream is not self._idle_streams.get(name):
                stream.close()

    def keep_streams_open(self) -> None:
        """Keep a finished round's streams open for `_IDLE_SECONDS`, for reuse by the next round."""
        self._idle_streams |= self.streams
        if self._idle_timer:
            self._idle_timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(_IDLE_SECONDS, self._close_idle_streams)

    def _close_idle_streams(self) -> None:
        while self._idle_streams:
            self._idle_streams.popitem()[1].close()
