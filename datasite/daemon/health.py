"""The standard gRPC health service, which needs no authentication, and its client."""

import contextlib
import os
import sys
from collections.abc import Iterator

from datasite import transport  # isort: split

import grpc
from cryptography.hazmat.primitives.serialization import Encoding
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from datasite.core.errors import DatasiteError
from datasite.core.settings import split_address
from datasite.store.home import Home
from datasite.store.identity import read_tls
from datasite_proto.v1 import site_pb2

SOCKET = "daemon.sock"
SITE_SERVICE: str = site_pb2.DESCRIPTOR.services_by_name["Site"].full_name
_SERVING = health_pb2.HealthCheckResponse.SERVING
_PROBE_TIMEOUT_SECONDS = 15
_WILDCARD_HOSTS = ("[::]", "0.0.0.0")


async def add_health_service(server: grpc.aio.Server) -> None:
    service = health.aio.HealthServicer()
    await service.set(SITE_SERVICE, _SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(service, server)


@contextlib.contextmanager
def open_socket_path(home: Home) -> Iterator[str]:
    """Yield the path of the socket on which a relayed site's daemon listens."""
    descriptor = os.open(home.path, os.O_RDONLY)
    try:  # a socket path is limited to about 100 bytes, which a home's path can exceed
        directory = f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else home.path
        yield f"{directory}/{SOCKET}"
    finally:
        os.close(descriptor)


def probe_daemon(home: Home, via_relay: bool = False) -> str:
    """Health-check the daemon over TLS. Return the problem, or "" if it is serving."""
    settings = home.settings
    try:
        _, certificate = read_tls(home.path)
    except DatasiteError as error:
        return str(error)
    credentials = grpc.ssl_channel_credentials(certificate.public_bytes(Encoding.PEM))
    with open_socket_path(home) as path:
        options = [*transport.CLIENT_OPTIONS, ("grpc.enable_http_proxy", 0)]
        if settings.relay and via_relay:
            location = f"through the relay at {settings.relay}"
            target, options = transport.get_relayed_target(settings.relay, home.card.identity)
        elif settings.relay:
            location, target = f"on {home.path / SOCKET}", f"unix:{path}"
        else:
            host, port = split_address(settings.listen)
            location = f"on {settings.listen}"
            target = f"dns:///{'127.0.0.1' if host in _WILDCARD_HOSTS else host}:{port}"
        with grpc.secure_channel(target, credentials, options) as channel:
            try:
                check = health_pb2_grpc.HealthStub(channel).Check
                reply = check(health_pb2.HealthCheckRequest(), timeout=_PROBE_TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                if (error.details() or "").startswith(transport.UNAVAILABLE_PREFIX):
                    return ""  # the daemon itself answered that its call limit is reached
                if "CERTIFICATE_VERIFY_FAILED" in (error.details() or ""):
                    return f"The certificate {location} has expired, or is another site's."
                return f"No daemon answers {location}."
    return "" if reply.status == _SERVING else f"The daemon {location} is not serving."
