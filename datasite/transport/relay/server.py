"""The relay server: splices a researcher's connection to a site's outbound connection.

It stores nothing on disk, has no key and cannot decrypt the traffic. Connection counts are limited,
and every wait has a timeout.
"""

import asyncio
import contextlib
import ipaddress
import resource
import secrets
import signal
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus

from datasite.core.errors import DatasiteError
from datasite.core.logs import RateLimitedLog, log, log_to_stderr
from datasite.core.settings import split_address
from datasite.transport.certificates import format_fingerprint
from datasite.transport.relay import protocol, streams
from datasite.transport.relay.streams import CONNECTION_ERRORS, Stream, describe_error

_MAX_PER_ADDRESS = 500
_MAX_PER_ADDRESS_AND_SITE = 32  # so that one client cannot exhaust a site's connections
_MAX_IDLE_PER_SITE = 8
_CALL_TIMEOUT_SECONDS = 5.0
_RESERVED_DESCRIPTORS = 256  # for connections that are accepted only to be refused
# asyncio would bind both families for "localhost", and fail in a container with no IPv6.
_INTERFACES = {"[::]": None, "localhost": "127.0.0.1"}


@dataclass(eq=False)
class _SiteConnection:
    """A site's outbound connection, idle until a researcher is assigned to it."""

    stream: Stream
    is_assigned: bool = False
    acknowledged: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    released: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Site:
    connection_count: int = 0
    idle: list[_SiteConnection] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class _ConnectionLimitError(Exception):
    """A connection limit was reached."""


class Relay:
    def __init__(
        self, addresses: Collection[str], max_connections: int, allowed: Collection[bytes] = ()
    ) -> None:
        """Sites connect to `addresses`. If `allowed` is empty, any site identity is accepted."""
        for address in addresses:
            split_address(address)
        self._addresses = [address.lower() for address in addresses]
        self._max_connections, self._allowed = max_connections, allowed
        self._sites: dict[str, _Site] = {}
        self._counts = Counter[Hashable]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._warnings = RateLimitedLog()

    async def serve(self, listen: str) -> None:
        """Relay until cancelled."""
        host, port = split_address(listen)
        interface = _INTERFACES.get(host, host.strip("[]"))
        try:
            server = await asyncio.start_server(self._accept, interface, port)
        except OSError as error:
            raise DatasiteError(
                f"Cannot listen on {listen}: {describe_error(error)}. Stop the program that "
                "uses that port, or choose another with --listen."
            ) from None
        log.info("Relaying on %s, as %s. Ctrl-C stops it.", listen, ", ".join(self._addresses))
        try:
            await asyncio.Future()
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        task = asyncio.create_task(self._handle_connection(stream))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stream.close())

    async def _handle_connection(self, stream: Stream) -> None:
        with contextlib.suppress(*CONNECTION_ERRORS):
            source = _get_peer_network(stream)
            try:
                with (
                    self._reserve("all", self._max_connections, "--max-connections is reached"),
                    self._reserve(source, _MAX_PER_ADDRESS, "per-address limit reached"),
                ):
                    await self._dispatch_request(stream, source)
            except _ConnectionLimitError as error:
                self._warnings.warn(f"Refusing connections: {error}.")
                await stream.send(_encode_response(HTTPStatus.SERVICE_UNAVAILABLE))

    @contextlib.contextmanager
    def _reserve(self, key: Hashable, limit: int, refusal: str) -> Iterator[None]:
        if self._counts[key] >= limit:
            raise _ConnectionLimitError(refusal)
        self._counts[key] += 1
        try:
            yield
        finally:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]

    async def _dispatch_request(self, stream: Stream, source: str) -> None:
        identity = None
        async with asyncio.timeout(protocol.HANDSHAKE_TIMEOUT_SECONDS):
            first_line = await stream.read_line()
            if first_line.split()[:1] == protocol.HELLO.split()[:1]:
                if not (identity := await self._authenticate(stream, first_line)):
                    return
            else:
                await _skip_headers(stream)
        if identity:
            await self._hold_connection(stream, identity)
            return
        match first_line.decode().split():
            case ["CONNECT", name, _]:
                with self._reserve(
                    (source, name), _MAX_PER_ADDRESS_AND_SITE, "per-site limit reached"
                ):
                    await self._connect_to_site(stream, name)
            case ["GET", "/health", _]:
                await stream.send(_encode_response(HTTPStatus.OK))
            case _:
                await stream.send(_encode_response(HTTPStatus.NOT_FOUND))

    async def _authenticate(self, stream: Stream, hello: bytes) -> bytes | None:
        """Return the site's authenticated identity, or send it a refusal and return None."""
        refusal = "it runs another version of Datasite. Upgrade the older of the two."
        if hello == protocol.HELLO:
            nonce = secrets.token_bytes(protocol.NONCE_BYTES)
            await stream.send(nonce.hex().encode() + b"\n")
            try:
                identity, signed_address = protocol.verify_claim(await stream.read_line(), nonce)
            except ValueError:
                refusal = "the claim is not signed by the site that it names."
            else:
                if signed_address not in self._addresses:
                    refusal = (
                        f"its address is {' or '.join(self._addresses)}. Set `relay` to that, "
                        "or ask its operator to add the address that you use with --address."
                    )
                elif self._allowed and identity not in self._allowed:
                    refusal = "it accepts only listed sites. Send `datasite card` to its operator."
                else:
                    await stream.send(protocol.ACCEPTED)
                    return identity
        self._warnings.warn(f"Refused a site: {refusal}")
        await stream.send(protocol.REFUSED + refusal.encode() + b"\n")
        return None

    async def _hold_connection(self, stream: Stream, identity: bytes) -> None:
        """Keep a site's connection open until it times out or a researcher releases it."""
        name, connection = protocol.get_site_hostname(identity), _SiteConnection(stream)
        site = self._sites.setdefault(name, _Site())
        if not site.connection_count:
            log.info("Site %s has connected.", format_fingerprint(identity))
        site.connection_count += 1
        site.idle.append(connection)
        site.changed.set()
        if len(site.idle) > _MAX_IDLE_PER_SITE:
            site.idle.pop(0).stream.close()  # the oldest is most likely to be dead
        try:
            while True:
                async with asyncio.timeout(3 * protocol.PING_SECONDS):
                    if (message := await stream.read_line()) != protocol.PING:
                        break
                    if not connection.is_assigned:
                        await stream.send(protocol.PING)
            if connection.is_assigned and message == protocol.CALL:
                connection.acknowledged.set_result(True)
                await connection.released.wait()
        finally:
            if not connection.acknowledged.done():
                connection.acknowledged.set_result(False)
            if connection in site.idle:
                site.idle.remove(connection)
            site.connection_count -= 1
            site.changed.set()
            if not site.connection_count:
                del self._sites[name]
                log.info("Site %s has disconnected.", format_fingerprint(identity))

    async def _connect_to_site(self, researcher: Stream, name: str) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + 2 * _CALL_TIMEOUT_SECONDS
        while (site := self._sites.get(name)) and clock() < deadline:
            if not site.idle:  # the site opens a replacement for each connection in use
                site.changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await site.changed.wait()
                continue
            connection = site.idle.pop()
            try:
                connection.is_assigned = True
                connection.stream.writer.write(protocol.CALL)
                await asyncio.wait([connection.acknowledged], timeout=_CALL_TIMEOUT_SECONDS)
                if connection.acknowledged.done() and connection.acknowledged.result():
                    await researcher.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    await streams.splice_streams(researcher, connection.stream)
                    return
            finally:
                connection.stream.close()
                connection.released.set()
        await researcher.send(_encode_response(HTTPStatus.BAD_GATEWAY))


def run_relay(relay: Relay, listen: str, max_connections: int) -> None:
    """Relay until SIGINT or SIGTERM."""
    log_to_stderr()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, max_connections + _RESERVED_DESCRIPTORS)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    except ValueError, OverflowError:
        raise DatasiteError(
            f"This process may open only {hard_limit:,} files. Raise `ulimit -n`, or pass "
            f"--max-connections {max(hard_limit - _RESERVED_DESCRIPTORS, 1)}."
        ) from None

    async def serve_until_signal() -> None:
        task = asyncio.create_task(relay.serve(listen))
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(serve_until_signal())
    log.info("The relay has stopped.")


async def _skip_headers(stream: Stream) -> None:
    for _ in range(100):
        if not (await stream.read_line()).strip():
            return
    raise ValueError("too many headers")


def _get_peer_network(stream: Stream) -> str:
    """Return the peer's network for connection limits: /32 for IPv4, /64 for IPv6."""
    host = (stream.writer.get_extra_info("peername") or [""])[0]
    return str(ipaddress.ip_network((host, 64 if ":" in host else 32), strict=False))


def _encode_response(status: HTTPStatus) -> bytes:
    status_line = f"HTTP/1.1 {status.value} {status.phrase}"
    return f"{status_line}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
