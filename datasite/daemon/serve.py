"""Starts and stops a site's daemon: one for each home, and always over TLS."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from datasite import transport  # isort: split

import filelock
import grpc
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from datasite.core.allocator import tune_allocator
from datasite.core.errors import DatasiteError
from datasite.core.files import make_private_directory
from datasite.core.logs import log, log_to_stderr
from datasite.core.text import format_time
from datasite.daemon import health
from datasite.daemon.call_limit import CallLimit
from datasite.daemon.rounds import RoundHandler
from datasite.daemon.service import SiteService
from datasite.daemon.study import SCRATCH
from datasite.daemon.versions import VersionCheck
from datasite.store.home import DAEMON_LOCK, SETTINGS, Home, get_bind_error
from datasite.store.identity import read_tls
from datasite.transport.relay.uplink import Uplink
from datasite.worker import WORKER_MODULE, sandbox
from datasite.worker.forkserver import ForkServer
from datasite.worker.usage import remove_scratch

_THREAD_COUNT = 256  # each running job blocks one thread
_EXPIRY_WARNING_SECONDS = 30 * 86400


def serve_site(
    home: Home,
    cluster_workers: ForkServer | None = None,
    on_ready: Callable[[], object] = lambda: None,
) -> None:
    """Serve `home` until SIGINT or SIGTERM, calling `on_ready` once the server is listening.

    A local cluster passes its shared fork server as `cluster_workers`.
    """
    log_to_stderr()
    tune_allocator(single_arena=True)
    for directory in sandbox.get_readable_paths():
        if home.path.is_relative_to(directory):
            raise DatasiteError(
                f"Jobs can read everything under {directory}. Move the home elsewhere."
            )
    with _lock_home(home), health.open_socket_path(home) as local_socket:
        if not home.settings.relay and (problem := get_bind_error(home.settings.listen)):
            raise _make_listen_error(home, problem)
        remove_scratch(home.path / SCRATCH)
        make_private_directory(home.path / SCRATCH)
        sandbox_error = sandbox.get_unavailable_reason()
        refusal = ""
        if sandbox_error and not cluster_workers:  # a local cluster runs only its user's own code
            refusal = (
                f"it runs no researchers' code, because it cannot confine it: {sandbox_error}."
            )
            log.warning("On this machine, %s", refusal)
        with contextlib.closing(cluster_workers or ForkServer(WORKER_MODULE)) as workers:
            rounds = RoundHandler(home, workers, confined=not sandbox_error)
            service = SiteService(home, rounds, refusal)
            uvloop.run(_run_server(home, service, rounds, local_socket, on_ready))


@contextlib.contextmanager
def _lock_home(home: Home) -> Iterator[None]:
    lock = filelock.FileLock(home.path / DAEMON_LOCK, mode=0o600)
    try:
        lock.acquire(timeout=0.2)  # `datasite status` holds the lock briefly
    except filelock.Timeout:
        raise DatasiteError(
            f"A daemon is already serving {home.path}. Leave it running, or stop it first."
        ) from None
    try:
        yield
    finally:
        lock.release()


async def _run_server(
    home: Home,
    service: SiteService,
    rounds: RoundHandler,
    local_socket: str,
    on_ready: Callable[[], object],
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREAD_COUNT))
    settings = home.settings
    interceptors = [VersionCheck(), CallLimit(home)]
    server = grpc.aio.server(options=transport.SERVER_OPTIONS, interceptors=interceptors)
    service.add_to(server)
    await health.add_health_service(server)
    address = f"unix:{local_socket}" if settings.relay else settings.listen
    try:
        server.add_secure_port(address, _make_credentials(home))
    except RuntimeError:
        if settings.relay:
            raise DatasiteError(
                f"Cannot make the socket {home.path / health.SOCKET}. Move the home to a local "
                "disk, with a short path."
            ) from None
        raise _make_listen_error(home, "the port is taken") from None
    tasks = [asyncio.create_task(rounds.sweep_forever())]
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, tasks[0].cancel)
    await server.start()
    if settings.relay:
        tasks.append(asyncio.create_task(Uplink(settings.relay, home.identity, local_socket).run()))
    route = f"through the relay at {settings.relay}" if settings.relay else f"on {settings.listen}"
    log.info("%s is serving %s. Ctrl-C stops it.", home.name, route)
    on_ready()
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with contextlib.suppress(asyncio.CancelledError):
            done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await server.stop(grace=None)
        rounds.close()
    log.info("%s has stopped.", home.name)


def _make_credentials(home: Home) -> grpc.ServerCredentials:
    """Return credentials that reload the certificate from disk for each new connection."""
    key, current_certificate = read_tls(home.path)
    expiry = current_certificate.not_valid_after_utc.timestamp()
    if expiry < time.time() + _EXPIRY_WARNING_SECONDS:
        log.warning(
            "Nobody can connect after %s, when the certificate expires. Run `datasite renew`.",
            format_time(expiry),
        )

    def make_configuration(key: bytes, certificate: x509.Certificate) -> Any:
        pair = key, certificate.public_bytes(Encoding.PEM)
        return grpc.ssl_server_certificate_configuration([pair])

    def reload_configuration() -> Any:
        nonlocal current_certificate
        with contextlib.suppress(DatasiteError, OSError):  # keep the current key and certificate
            key, certificate = read_tls(home.path)
            if certificate != current_certificate:
                current_certificate = certificate
                log.info("Serving the renewed certificate.")
                return make_configuration(key, certificate)
        return None

    initial_configuration = make_configuration(key, current_certificate)
    return grpc.dynamic_ssl_server_credentials(initial_configuration, reload_configuration)


def _make_listen_error(home: Home, problem: str) -> DatasiteError:
    return DatasiteError(
        f"Cannot listen on {home.settings.listen}: {problem}. Stop the program that uses that "
        f"port, or change `listen` and `address` in {home.path / SETTINGS}."
    )
