"""Outbound TCP connections, HTTP CONNECT tunnels, and splicing with a bounded buffer."""

import asyncio
import base64
import contextlib
import os
import socket
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator
from dataclasses import dataclass

from datasite.core.settings import is_loopback, split_address
from datasite.transport.relay import protocol

_BLOCK_BYTES = 256 * 2**10  # asyncio's maximum receive size
# Raised by a disconnect, a timeout (an OSError) or malformed input.
CONNECTION_ERRORS = (OSError, EOFError, ValueError, asyncio.LimitOverrunError)


@dataclass(frozen=True)
class Stream:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def read_line(self) -> bytes:
        return await self.reader.readuntil(b"\n")

    async def send(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()

    def close(self) -> None:
        self.writer.transport.abort()  # close() would hang if the peer is not reading


def describe_error(error: OSError) -> str:
    """Return the OS error string, since asyncio's own message only repeats the address."""
    has_errno = error.errno and error.errno > 0
    return os.strerror(error.errno or 0) if has_errno else error.strerror or str(error)


def get_proxy(address: str) -> str:
    """Return the HTTP proxy that the environment names for an address, in gRPC's order."""
    if is_loopback(address) or urllib.request.proxy_bypass(address):
        return ""
    proxies = urllib.request.getproxies()
    return proxies.get("grpc") or proxies.get("https") or proxies.get("http") or ""


@contextlib.asynccontextmanager
async def open_stream(address: str) -> AsyncIterator[Stream]:
    host, port = split_address(address)
    if proxy := get_proxy(address):
        url = urllib.parse.urlsplit(proxy if "//" in proxy else f"//{proxy}")
        host, port = url.hostname or "", url.port or 80
    async with asyncio.timeout(protocol.HANDSHAKE_TIMEOUT_SECONDS):
        stream = Stream(*await asyncio.open_connection(host.strip("[]"), port))
    with contextlib.closing(stream):
        if proxy:
            credentials = url.username and f"{url.username}:{url.password or ''}"
            await open_tunnel(stream, address, urllib.parse.unquote(credentials or ""))
        yield stream


def start_gateway(address: str) -> tuple[str, asyncio.Task[None]]:
    """Forward a loopback port to `address`. Return the local address and the serving task."""
    listener = socket.create_server(("127.0.0.1", 0))

    async def forward_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        local = Stream(reader, writer)
        with contextlib.closing(local), contextlib.suppress(*CONNECTION_ERRORS):
            async with open_stream(address) as remote:
                await splice_streams(local, remote)

    async def serve() -> None:
        with contextlib.closing(await asyncio.start_server(forward_stream, sock=listener)):
            await asyncio.Future()

    return f"127.0.0.1:{listener.getsockname()[1]}", asyncio.create_task(serve())


async def open_tunnel(stream: Stream, target: str, credentials: str = "") -> None:
    """Send HTTP CONNECT for `target` to a proxy or relay, and check the response."""
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if credentials:
        encoded = base64.b64encode(credentials.encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {encoded}")
    async with asyncio.timeout(protocol.HANDSHAKE_TIMEOUT_SECONDS):
        await stream.send("\r\n".join([*lines, "", ""]).encode())
        status = (await stream.reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0]
    if status.split()[1:2] != [b"200"]:
        raise ConnectionError(f"the proxy answered {status[:80].decode(errors='replace')!r}")


async def splice_streams(first: Stream, second: Stream) -> None:
    """Copy in both directions until either stream closes or `IDLE_SECONDS` pass without data."""
    clock = asyncio.get_running_loop().time
    last_activity = clock()

    async def copy_stream(source: Stream, sink: Stream) -> None:
        nonlocal last_activity
        sink.writer.transport.set_write_buffer_limits(0)  # backpressure: one block at a time
        with contextlib.suppress(OSError):
            while block := await source.reader.read(_BLOCK_BYTES):
                await sink.send(block)
                last_activity = clock()

    tasks = [asyncio.create_task(copy_stream(*pair)) for pair in ((first, second), (second, first))]
    try:
        done: set[asyncio.Task[None]] = set()
        while not done and (remaining := last_activity + protocol.IDLE_SECONDS - clock()) > 0:
            done, _ = await asyncio.wait(
                tasks, timeout=remaining, return_when=asyncio.FIRST_COMPLETED
            )
    finally:
        for task in tasks:
            task.cancel()
