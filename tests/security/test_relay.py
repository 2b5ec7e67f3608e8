"""The relay in isolation, with sites and researchers simulated by plain sockets."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from datasite.core.errors import DatasiteError
from datasite.core.settings import parse_settings, read_settings
from datasite.store.home import find_free_address
from datasite.transport.codec import encode_code
from datasite.transport.relay import protocol, server
from datasite.transport.relay.uplink import Uplink
from datasite_proto.v1.site_pb2 import Card
from researcher.coordinator import event_loop
from support.cluster import wait_until
from support.network import RunningRelay, connect, run_in_background

KEY, OTHER_KEY = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
IDENTITY = KEY.public_key().public_bytes_raw()


class Peer:
    def __init__(self, address):
        self.address, self.socket = address, connect(address)
        self.file = self.socket.makefile("rb")

    def exchange_line(self, data):
        self.socket.sendall(data)
        return self.file.readline()

    def request_nonce(self):
        return bytes.fromhex(self.exchange_line(protocol.HELLO).decode())

    def authenticate(self, key=KEY):
        return self.exchange_line(protocol.sign_claim(key, self.request_nonce(), self.address))

    def send_connect(self):
        self.socket.sendall(
            f"CONNECT {protocol.get_site_hostname(IDENTITY)} HTTP/1.1\r\n\r\n".encode()
        )
        return self

    def acknowledge_call(self):
        assert self.file.readline() == protocol.CALL
        self.socket.sendall(protocol.CALL)

    def read_status(self):
        code = int(self.file.readline().split()[1])
        while self.file.readline().strip():
            pass
        return code

    def is_dropped(self):
        with contextlib.suppress(ConnectionResetError):
            return self.file.read() == b""
        return True

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.fixture
def auto_close():
    with contextlib.ExitStack() as stack:
        yield lambda resource: stack.enter_context(contextlib.closing(resource))


@pytest.fixture
def relay(auto_close):
    return auto_close(RunningRelay())


@pytest.fixture
def make_peer(auto_close, relay):
    return lambda target=relay: auto_close(Peer(target.address))


def open_spliced_pair(make_peer):
    site = make_peer()
    assert site.authenticate() == protocol.ACCEPTED
    caller = make_peer().send_connect()
    site.acknowledge_call()
    assert caller.read_status() == 200
    return site, caller


@contextlib.contextmanager
def run_echo_site(address, directory):
    async def echo(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def run_site():
        with contextlib.closing(await asyncio.start_unix_server(echo, directory / "s")):
            await Uplink(address, KEY, str(directory / "s")).run()

    stop = run_in_background(run_site())
    yield
    stop()


@pytest.fixture
def wait_for_log(caplog):
    caplog.set_level(logging.INFO, "datasite")
    return lambda text: wait_until(lambda: text in caplog.text)


def test_every_byte_arrives_before_the_close(make_peer):
    site, caller = open_spliced_pair(make_peer)
    data = os.urandom(8 * 2**20)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(caller.file.read)
        site.socket.sendall(data)
        site.close()
        assert received.result() == data


def test_only_a_sites_own_key_claims_its_name(make_peer):
    impostor = make_peer()
    _, rest = protocol.sign_claim(OTHER_KEY, impostor.request_nonce(), impostor.address).split(
        b" ", 1
    )
    assert b"not signed" in impostor.exchange_line(IDENTITY.hex().encode() + b" " + rest)
    assert make_peer().authenticate(OTHER_KEY) == protocol.ACCEPTED
    assert make_peer().send_connect().read_status() == 502


def test_a_claim_cannot_be_replayed(make_peer):
    site, replayer = make_peer(), make_peer()
    claim = protocol.sign_claim(KEY, site.request_nonce(), site.address)
    assert site.exchange_line(claim) == protocol.ACCEPTED
    replayer.request_nonce()
    assert b"not signed" in replayer.exchange_line(claim)


def test_claim_cannot_be_forwarded_to_another_relay(make_peer, relay):
    for claimed_address, refusal in (
        (b"other:1", b"its address is"),
        (relay.address.encode(), b"not signed"),
    ):
        forwarder = make_peer()
        claim = protocol.sign_claim(KEY, forwarder.request_nonce(), "other:1")
        assert refusal in forwarder.exchange_line(claim.replace(b"other:1", claimed_address))
    assert make_peer().send_connect().read_status() == 502


def test_relay_is_not_an_open_proxy(make_peer, relay):
    assert b" 502 " in make_peer().exchange_line(
        f"CONNECT {relay.address} HTTP/1.1\r\n\r\n".encode()
    )


@pytest.mark.parametrize(
    "payload",
    [b"x" * 200_000, b"\xff\xfe\n\n", b"GET / HTTP/1.1\n" + b"a: b\n" * 200],
    ids=["oversized line", "not text", "too many headers"],
)
def test_malformed_input_is_dropped_and_relay_keeps_serving(make_peer, payload):
    client = make_peer()
    with contextlib.suppress(ConnectionError):
        client.socket.sendall(payload)
    assert client.is_dropped()
    assert b" 200 " in make_peer().exchange_line(b"GET /health HTTP/1.1\r\n\r\n")


def test_idle_connections_time_out_at_every_stage(make_peer, monkeypatch):
    for name, seconds in {"HANDSHAKE_TIMEOUT": 1, "PING": 0.3, "IDLE": 0.3}.items():
        monkeypatch.setattr(protocol, f"{name}_SECONDS", seconds)
    idle_peers = [
        *open_spliced_pair(make_peer),
        make_peer(),
        greeted := make_peer(),
        waiting := make_peer(),
    ]
    greeted.request_nonce()
    assert waiting.authenticate() == protocol.ACCEPTED
    assert all(client.is_dropped() for client in idle_peers)


def test_unresponsive_site_connection_is_skipped(make_peer, monkeypatch):
    monkeypatch.setattr(server, "_CALL_TIMEOUT_SECONDS", 0.5)
    live, dead = make_peer(), make_peer()
    assert live.authenticate() == dead.authenticate() == protocol.ACCEPTED
    caller = make_peer().send_connect()
    live.acknowledge_call()
    assert caller.read_status() == 200


def test_a_reader_that_stalls_stops_the_sender(make_peer):
    site, _ = open_spliced_pair(make_peer)
    site.socket.settimeout(0.5)
    with pytest.raises(TimeoutError):
        for _ in range(128):  # far more than the kernel's buffers hold
            site.socket.sendall(bytes(2**20))


@pytest.mark.parametrize("limit", ["total", "per address"])
def test_connections_past_a_limit_are_refused_until_one_ends(
    make_peer, auto_close, monkeypatch, limit
):
    if limit == "per address":
        monkeypatch.setattr(server, "_MAX_PER_ADDRESS", 3)
    limited_relay = auto_close(RunningRelay(3 if limit == "total" else 100))
    clients = []
    while len(clients) < 3:
        with contextlib.suppress(ValueError, ConnectionError):  # the probe may still be counted
            (client := make_peer(limited_relay)).request_nonce()
            clients.append(client)
    assert make_peer(limited_relay).read_status() == 503
    clients[0].close()
    wait_until(
        lambda: b" 200 " in make_peer(limited_relay).exchange_line(b"GET /health HTTP/1.1\r\n\r\n")
    )


def test_one_address_cannot_exhaust_site_connections(make_peer, monkeypatch):
    monkeypatch.setattr(server, "_MAX_PER_ADDRESS_AND_SITE", 2)
    open_spliced_pair(make_peer), open_spliced_pair(make_peer)
    assert make_peer().send_connect().read_status() == 503


def test_oldest_idle_connection_is_evicted(make_peer):
    connections = [make_peer() for _ in range(server._MAX_IDLE_PER_SITE + 1)]
    assert {connection.authenticate() for connection in connections} == {protocol.ACCEPTED}
    assert connections[0].is_dropped()
    assert connections[1].exchange_line(protocol.PING) == protocol.PING


def test_more_callers_than_idle_connections_are_all_served(
    make_peer, relay, tmp_path, wait_for_log
):
    with run_echo_site(relay.address, tmp_path):
        wait_for_log("Connected to the relay")
        callers = [make_peer().send_connect() for _ in range(20)]
        assert {caller.read_status() for caller in callers} == {200}
        assert all(c.exchange_line(b"%d\n" % n) == b"%d\n" % n for n, c in enumerate(callers))


def test_site_reconnects_after_ping_timeout(tmp_path, monkeypatch, wait_for_log):
    monkeypatch.setattr(protocol, "PING_SECONDS", 0.1)
    address, connections = find_free_address(), []

    async def accept_then_hang(reader, writer):
        connections.append(writer)
        writer.write(bytes(protocol.NONCE_BYTES).hex().encode() + b"\n" + protocol.ACCEPTED)

    async def stop():
        for resource in (stalled_server, *connections):
            resource.close()

    stalled_server = event_loop.run_blocking(
        asyncio.start_server(accept_then_hang, *address.split(":"))
    )
    with run_echo_site(address, tmp_path):
        assert wait_until(lambda: len(connections) > 6)
    event_loop.run_blocking(stop())


def test_a_refused_site_logs_the_cause_and_the_next_step(relay, tmp_path, wait_for_log):
    with run_echo_site(relay.address.replace("127.0.0.1", "localhost"), tmp_path):
        assert wait_for_log(
            f"refused this site, because its address is {relay.address}. Set `relay` to that"
        )
    with run_echo_site(find_free_address(), tmp_path):
        assert wait_for_log("Connection refused. Trying again.")


def test_a_site_of_another_version_is_told_to_upgrade(make_peer):
    assert b"Upgrade the older" in make_peer().exchange_line(b"DATASITE-RELAY 2\n")


def test_the_command_takes_only_allowed_sites_and_stops_cleanly(auto_close, tmp_path):
    address, card = find_free_address(), tmp_path / "a.card"
    card.write_text(encode_code(Card(name="a", identity=IDENTITY)))
    command = [sys.executable, "-m", "datasite", "relay", "--address", address, "--allow", card]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert f"Relaying on {address}" in process.stderr.readline()
            assert auto_close(Peer(address)).authenticate() == protocol.ACCEPTED
            assert b"only listed sites" in auto_close(Peer(address)).authenticate(OTHER_KEY)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.stderr.read().endswith("The relay has stopped.\n")
    assert process.returncode == 0


def test_settings_from_before_relays_and_devices_still_load(tmp_path):
    (tmp_path / "old.toml").write_text('address = "a:1"\nlisten = "[::]:1"\n')
    settings = read_settings(tmp_path / "old.toml")
    assert (settings.public_address, settings.device, settings.max_workers) == ("a:1", "auto", 4)


@pytest.mark.parametrize(
    "invalid", [{"device": "gpu"}, {"device": 0}, {"max_workers": 0}, {"relay": "https://r"}]
)
def test_invalid_setting_is_rejected(invalid):
    with pytest.raises(DatasiteError, match=r"must be|HOST:PORT"):
        parse_settings({"address": "a:1", "listen": "a:1", **invalid})
