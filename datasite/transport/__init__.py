"""Wire constants and gRPC options shared by clients and servers. Import this before grpc."""

import os

from datasite.core.settings import is_loopback
from datasite.transport.relay.protocol import get_site_hostname

# gRPC would log each failed handshake. Datasite reports the relevant failures itself.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

TLS_NAME = "datasite"  # the invite pins the certificate, so it needs no real host name
TOKEN_BYTES = 32

# Increment when an older peer would misinterpret a call. Adding a method does not require it.
WIRE_VERSION = 4
WIRE_HEADER = "datasite-wire"
# Distinguishes an UNAVAILABLE status sent by a running site from a network failure.
UNAVAILABLE_PREFIX = "Unavailable: "

Options = list[tuple[str, int | str]]
CHANNEL_OPTIONS: Options = [
    ("grpc.max_receive_message_length", 16 * 2**20),
    ("grpc.enable_channelz", 0),  # unused statistics
    # A fixed flow-control window (1.3 Gbit/s at 50 ms) avoids bandwidth-probing pings.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 * 2**20),
    ("grpc.http2.max_frame_size", 2 * 2**20),
    # Keepalives stop firewalls from dropping idle connections, and detect dead ones.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]
SERVER_OPTIONS: Options = [
    *CHANNEL_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),  # or a relay times out between rounds
    ("grpc.so_reuseport", 0),  # or a second site on this port would get half the connections
]
CLIENT_OPTIONS: Options = [
    *CHANNEL_OPTIONS,
    ("grpc.ssl_target_name_override", TLS_NAME),
    ("grpc.enable_retries", 0),  # retries would buffer a copy of every sent message
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.experimental.tcp_max_read_buffer_size", 2**16),  # or it grows to megabytes per site
]


def get_direct_target(address: str) -> tuple[str, Options]:
    """Return the gRPC target and options for a site that listens on `address`."""
    proxy_option = ("grpc.enable_http_proxy", int(not is_loopback(address)))
    return f"dns:///{address}", [*CLIENT_OPTIONS, proxy_option]


def get_relayed_target(relay: str, identity: bytes) -> tuple[str, Options]:
    """Return the gRPC target and options for a site that is connected to `relay`."""
    proxy = ("grpc.http_proxy", f"http://{relay}")
    return f"dns:///{get_site_hostname(identity)}", [*CLIENT_OPTIONS, proxy]
