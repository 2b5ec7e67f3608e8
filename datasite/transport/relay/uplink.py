"""A site's relay client: keeps idle connections open and forwards each call to the daemon."""

import asyncio
import contextlib
import random

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from datasite.core.errors import DatasiteError
from datasite.core.logs import log
from datasite.core.text import to_single_line
from datasite.transport.relay import protocol, streams
from datasite.transport.relay.streams import CONNECTION_ERRORS, Stream, describe_error, open_stream

IDLE_CONNECTION_COUNT = 3
_MAX_CONNECTIONS = 128  # each uses three of the daemon's file descriptors
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.2, 5.0


class Uplink:
    def __init__(self, relay: str, identity: Ed25519PrivateKey, daemon_socket: str) -> None:
        self._relay, self._identity, self._daemon_socket = relay, identity, daemon_socket
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._idle_count = 0  # authenticated connections that are idle at the relay
        self._logged_state = ""

    async def run(self) -> None:
        """Keep the site reachable until cancelled, reconnecting after any failure."""
        async with asyncio.TaskGroup() as self._tasks:
            for _ in range(IDLE_CONNECTION_COUNT):
                self._tasks.create_task(self._maintain_connection())

    async def _maintain_connection(self) -> None:
        backoff = _MIN_BACKOFF_SECONDS
        while True:
            try:
                async with contextlib.AsyncExitStack() as resources:
                    await resources.enter_async_context(self._slots)
                    stream = await resources.enter_async_context(open_stream(self._relay))
                    await self._authenticate(stream)
                    backoff = _MIN_BACKOFF_SECONDS
                    await self._wait_for_call(stream)
                    self._tasks.create_task(self._forward_call(stream, resources.pop_all()))
            except (*CONNECTION_ERRORS, DatasiteError) as error:
                if not self._idle_count:
                    cause = _describe_failure(error)
                    self._log_state(f"Cannot use the relay at {self._relay}: {cause} Trying again.")
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    async def _authenticate(self, stream: Stream) -> None:
        async with asyncio.timeout(protocol.HANDSHAKE_TIMEOUT_SECONDS):
            await stream.send(protocol.HELLO)
            nonce = bytes.fromhex((await _read_reply(stream)).decode())
            if len(nonce) != protocol.NONCE_BYTES:
                raise ValueError("invalid nonce length")
            await stream.send(protocol.sign_claim(self._identity, nonce, self._relay))
            if await _read_reply(stream) != protocol.ACCEPTED:
                raise ValueError("expected ACCEPTED")
        self._log_state(f"Connected to the relay at {self._relay}.")

    async def _wait_for_call(self, stream: Stream) -> None:
        self._idle_count += 1
        try:
            message, awaiting_reply = protocol.PING, False
            while message == protocol.PING:
                try:
                    async with asyncio.timeout(protocol.PING_SECONDS):
                        message, awaiting_reply = await stream.read_line(), False
                except TimeoutError:
                    if awaiting_reply:
                        raise
                    stream.writer.write(protocol.PING)
                    awaiting_reply = True
            if message != protocol.CALL:
                raise ValueError("expected CALL")
        finally:
            self._idle_count -= 1

    async def _forward_call(self, stream: Stream, resources: contextlib.AsyncExitStack) -> None:
        async with resources:
            with contextlib.suppress(OSError):
                await stream.send(protocol.CALL)
                daemon = Stream(*await asyncio.open_unix_connection(self._daemon_socket))
                with contextlib.closing(daemon):
                    await streams.splice_streams(stream, daemon)

    def _log_state(self, state: str) -> None:
        if state != self._logged_state:
            self._logged_state = state
            log.info("%s", state)


async def _read_reply(stream: Stream) -> bytes:
    message = await stream.read_line()
    if message.startswith(protocol.REFUSED):
        reason = message.removeprefix(protocol.REFUSED)[:500].decode(errors="replace")
        raise DatasiteError(f"it refused this site, because {to_single_line(reason)}")
    if message.startswith(b"HTTP/1.1 503"):
        raise DatasiteError("it is at its connection limit. Contact its operator.")
    return message


def _describe_failure(error: Exception) -> str:
    if isinstance(error, DatasiteError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "it does not answer."
    if isinstance(error, OSError):
        return f"{describe_error(error)}."
    if isinstance(error, EOFError):
        return "it closed the connection."
    return "the server is not a Datasite relay. Check `relay` in the settings."
