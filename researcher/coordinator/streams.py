"""One site's stream for a round attempt. After a success, the next round may reuse it."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

import grpc

from datasite.core.errors import InvalidMessageError
from datasite.core.text import escape_text
from datasite.request import status
from datasite.transport import round_messages
from datasite_crypto import ProtocolError, ShareAccumulator
from datasite_proto.v1 import site_pb2 as pb
from datasite_proto.v1.request_pb2 import Failure
from researcher.coordinator.connection import RESPONSE_TIMEOUT_SECONDS, Connection
from researcher.coordinator.transfer_limiter import TransferLimiter
from researcher.errors import JobFailedError, StudyError, UnreachableError, make_no_answer_error

Chunk = Sequence[memoryview]


def serialize_message(**fields: Any) -> bytes:
    return pb.FromCoordinator(**fields).SerializeToString()


class RoundStream:
    def __init__(self, connection: Connection, source: str) -> None:
        self._connection, self._source = connection, source
        self._call = connection.open_round_stream()
        self.subject = "the round"
        self.is_pending = True
        self.disconnected = False

    async def open(self, open_message: pb.Open) -> pb.Ready | StudyError:
        """Return the site's Ready message, or the error that explains why it is not ready."""
        self.subject, self.is_pending = "the round", True
        try:
            async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
                await self._send(serialize_message(open=open_message))
                response: pb.Ready | StudyError = await self._receive("ready")
        except TimeoutError:
            response = make_no_answer_error(self._connection.name)
        except StudyError as error:
            response = error
        self.is_pending = False
        return response

    async def collect_first_share(
        self,
        go: bytes,
        inputs: Sequence[Chunk],
        accumulator: ShareAccumulator,
        limiter: TransferLimiter,
    ) -> None:
        self.is_pending = True
        async with limiter.semaphore:
            await self._send(go)
            limiter.chunk_count += 1
            for chunk in inputs:
                await self._send(round_messages.encode_payload(pb.FromCoordinator, chunk))
                limiter.chunk_count += 1
        await self._add_share(accumulator)

    async def collect_second_share(
        self, bounds: bytes, accumulator: ShareAccumulator, limiter: TransferLimiter
    ) -> None:
        async with limiter.semaphore:
            self.is_pending = True
            await self._send(bounds)
            await self._add_share(accumulator, limiter)

    async def _add_share(
        self, accumulator: ShareAccumulator, limiter: TransferLimiter | None = None
    ) -> None:
        try:
            while accumulator.expects_chunk(self):
                accumulator.add_chunks(self, await self._receive("share"))
                if limiter:
                    limiter.chunk_count += 1
        except ProtocolError as error:
            raise self._make_protocol_error(error) from None
        except UnreachableError:
            self.disconnected = True
            raise
        self.is_pending = False

    async def _send(self, message: bytes) -> None:
        # If the site has ended the call, the next read reports the cause.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            await self._call.write(message)

    async def _receive(self, expected_field: str) -> Any:
        try:
            data = await self._call.read()
            field_name, value = round_messages.decode_part(pb.FromSite, data or b"")
        except grpc.aio.AioRpcError as error:
            raise await self._connection.translate_error(error, self.subject) from None
        except InvalidMessageError:
            raise self._make_protocol_error("its response cannot be decoded") from None
        if field_name == "failure":
            raise JobFailedError(self._format_failure(value), value.reason)
        if field_name != expected_field:
            raise UnreachableError(
                f"{self._connection.name} disconnected from {self.subject}. Run it again."
            )
        return value

    def _make_protocol_error(self, reason: object) -> StudyError:
        return StudyError(f"{self._connection.name} is faulty: {reason}. Tell its owner.")

    def _format_failure(self, failure: Failure) -> str:
        description = status.describe_failure(failure)
        message = f"{self._connection.name} failed {self.subject}: {description}"
        lines = self._source.split("\n")
        if 0 < failure.line <= len(lines):
            message += f" (`{escape_text(lines[failure.line - 1].strip())}`)"
        return f"{message}. The details stay with the owner: ask for `datasite requests output`."

    def close(self) -> None:
        self._call.cancel()
