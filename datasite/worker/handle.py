"""The daemon's handle on a worker process. All worker output is untrusted and size-limited."""

import contextlib
import os
import re
import select
import selectors
import signal
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from datasite.core.errors import InvalidMessageError
from datasite.core.settings import Settings, gigabytes_to_bytes
from datasite.plans.registry import decode_spec, get_entry
from datasite.request.document import MAX_DOCUMENT_BYTES
from datasite.request.steps import Step
from datasite.transport.codec import parse_message
from datasite.worker import shared_memory
from datasite.worker.forkserver import ForkServer
from datasite.worker.usage import UsageMonitor, remove_scratch
from datasite_proto.v1.request_pb2 import Failure, Request
from datasite_proto.v1.worker_pb2 import Call, Reply, Setup

MAX_OUTPUT_BYTES = 32 * 1024
_POLL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    output: str  # the job's stdout and stderr, shown only to the owner


class Worker:
    """A long-lived process for one request, suspended between rounds to enforce its time limit."""

    def __init__(
        self,
        server: ForkServer,
        request: Request,
        packed_columns: Iterable[bytes | memoryview],
        tensor_file: int,
        settings: Settings,
        *,
        confined: bool,
        scratch_parent: Path | None = None,
        slot: int = 0,
    ) -> None:
        self._request, self._settings = request, settings
        self.alive = True
        with contextlib.ExitStack() as parent_resources, contextlib.ExitStack() as child_resources:
            scratch = Path(tempfile.mkdtemp(prefix="datasite-", dir=scratch_parent))
            parent_resources.callback(remove_scratch, scratch)
            data_file = shared_memory.create_shared_file()
            child_resources.callback(os.close, data_file)
            shared_memory.write_buffers(data_file, packed_columns)
            (calls, self._calls), (self._replies, replies), (self._output, output) = (
                os.pipe() for _ in range(3)
            )
            for descriptor in (calls, replies, output):
                child_resources.callback(os.close, descriptor)
            for descriptor in (self._calls, self._replies, self._output):
                parent_resources.callback(os.close, descriptor)
                os.set_blocking(descriptor, False)
            descriptors = [calls, replies, output, data_file, tensor_file]
            self._child = server.spawn(descriptors, _list_preload_modules(request))
            parent_resources.callback(self._child.stop)
            self._usage = UsageMonitor(self._child.pid, scratch, settings)
            self._cleanup = parent_resources.pop_all()
        self._unchecked_seconds = 0.0  # run time since the last usage check
        scratch_bytes = gigabytes_to_bytes(settings.job_scratch_gb)
        setup = Setup(
            request=request,
            scratch=str(scratch),
            confined=confined,
            device=settings.device,
            slot=slot,
            threads=settings.job_threads,
            memory_bytes=gigabytes_to_bytes(settings.job_memory_gb),
            file_bytes=max(scratch_bytes, os.fstat(tensor_file).st_size),
        )
        self._unsent = shared_memory.frame_message(setup.SerializeToString())

    def run_step(self, index: int, step: Step, ranged: Sequence[float]) -> Outcome:
        """Run a step on the inputs in the tensor file, which the results then overwrite."""
        call = Call(step=index, ranged=ranged)
        self._unsent += shared_memory.frame_message(call.SerializeToString())
        captured = bytearray()
        self._child.signal(signal.SIGCONT)
        received = self._exchange_messages(captured)
        self._child.signal(signal.SIGSTOP)
        self._read_output(captured)
        # Report a full scratch directory, however the job handled the failed write.
        if self._usage.is_scratch_full():
            received = Failure(reason=Failure.OUT_OF_SPACE)
        if isinstance(received, bytes):
            reply = read_reply(received, step, self._request.source)
        else:
            reply = Reply(failure=received)
            # A killed process releases its memory, which looks like a crash, before its pipes.
            has_crashed = received.reason == Failure.CRASHED
            has_exited = has_crashed and self._wait_for_exit(_EXIT_TIMEOUT_SECONDS)
            has_exited = has_exited and self._usage.has_exited()  # not just closed pipes
            exit_code = self._child.stop()
            if has_crashed:
                captured += f"\nThe worker ended: {_describe_exit(exit_code)}.\n".encode()
                if exit_code in (None, -signal.SIGKILL) and has_exited:
                    reply.failure.reason = Failure.KILLED
        if reply.HasField("failure"):
            self.close()  # its state is undefined after a failure
        return Outcome(reply, captured.decode(errors="backslashreplace"))

    def _exchange_messages(self, captured: bytearray) -> bytes | Failure:
        selector = selectors.PollSelector()
        selector.register(self._calls, selectors.EVENT_WRITE)
        selector.register(self._replies, selectors.EVENT_READ)
        selector.register(self._output, selectors.EVENT_READ)
        received = bytearray()
        started = now = time.monotonic()
        while len(received) < 4 or len(received) < 4 + _get_frame_length(received):
            for event, _ in selector.select(_POLL_SECONDS):
                if event.fd == self._output:
                    if not self._read_output(captured):
                        selector.unregister(self._output)
                elif event.fd == self._calls:
                    if not self._write_pending():
                        selector.unregister(self._calls)
                else:
                    received += (data := os.read(self._replies, 1 << 16))
                    if not data or _get_frame_length(received) > MAX_DOCUMENT_BYTES:
                        return Failure(reason=Failure.CRASHED)
            previous, now = now, time.monotonic()
            self._unchecked_seconds += now - previous
            if now - started > self._settings.job_seconds:
                return Failure(reason=Failure.OUT_OF_TIME)
            if self._unchecked_seconds > _POLL_SECONDS:
                self._unchecked_seconds = 0
                if (failure := self._usage.find_exceeded_limit()) is not None:
                    return failure
        return bytes(received[4 : 4 + _get_frame_length(received)])

    def _write_pending(self) -> bool:
        """Write as much as the pipe accepts. Return whether unsent data remains."""
        try:
            self._unsent = self._unsent[os.write(self._calls, self._unsent) :]
        except BrokenPipeError:
            self._unsent = b""
        return bool(self._unsent)

    def _read_output(self, captured: bytearray) -> bool:
        """Keep the start and the end of the output. Return whether the pipe is still open."""
        try:
            captured += (data := os.read(self._output, 1 << 20))
        except BlockingIOError:
            return True
        if len(captured) > MAX_OUTPUT_BYTES:
            captured[MAX_OUTPUT_BYTES // 4 : -MAX_OUTPUT_BYTES // 2] = b"\n[...]\n"
        return bool(data)

    def is_ready(self) -> bool:
        """Whether the worker can run a round: it has not failed or been killed while idle."""
        return self.alive and not self._wait_for_exit()

    def _wait_for_exit(self, timeout: float = 0) -> bool:
        replies = select.poll()
        replies.register(self._replies, select.POLLHUP)
        return bool(replies.poll(1000 * timeout))

    def interrupt(self) -> None:
        """Abort a `run_step` call that is in progress in another thread."""
        self.alive = False
        self._child.signal(signal.SIGKILL)

    def close(self) -> None:
        self.alive = False
        self._cleanup.close()


def _list_preload_modules(request: Request) -> list[str]:
    """Return the modules to preload, which would each take a worker a second to import."""
    modules = ["sklearn.metrics"] * ("sklearn" in request.source)
    if request.plan:
        modules.append(get_entry(decode_spec(request.plan, request.plan_version)).site_module)
    return modules


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "the fork server has exited"
    return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"


def _get_frame_length(received: bytearray) -> int:
    return int.from_bytes(received[:4], "little")


def read_reply(data: bytes, step: Step, source: str) -> Reply:
    """Parse a worker's reply. A failure is rebuilt from approved values, so it leaks no data."""
    try:
        reply = parse_message(Reply, data)
    except InvalidMessageError:
        return Reply(failure=Failure(reason=Failure.CRASHED))
    if not reply.HasField("failure"):
        return reply
    reported, failure = reply.failure, Failure()
    if reported.reason in Failure.Reason.values():
        failure.reason = reported.reason
    if reported.tensor in {"weight", "mean", "sum", *(tensor.name for tensor in step.outputs)}:
        failure.tensor = reported.tensor
    elif reported.line <= len(re.split(r"\r\n|\r|\n", source)):
        failure.line = reported.line
    return Reply(failure=failure)
