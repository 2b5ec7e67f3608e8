"""Routes, certificate renewal and version checks. Sites a and b use a relay; c is direct."""

import asyncio
import contextlib
import itertools
import json
import shutil
import ssl
from datetime import UTC, datetime, timedelta

from datasite import transport  # isort: split

import grpc
import numpy as np
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

import researcher
from datasite import Contribution
from datasite.cli.operations import renew
from datasite.core import files
from datasite.core.errors import DatasiteError
from datasite.daemon import health
from datasite.store import identity
from datasite.store.home import Home, find_free_address
from datasite.store.identity import TLS_CERTIFICATE, TLS_KEY
from datasite.transport import certificates
from datasite.transport.codec import decode_code, encode_code
from datasite.transport.relay import streams
from datasite_proto.v1.site_pb2 import Invite, Nothing
from researcher import StudyError
from researcher.client import credentials
from researcher.coordinator import event_loop
from researcher.coordinator.connection import Connection
from researcher.errors import UnreachableError
from support.cluster import wait_until
from support.network import StandaloneSites

parametrize_route = pytest.mark.parametrize("name", ["a", "c"], ids=["relayed", "direct"])


def double_values(data, values):
    return Contribution(mean=values * 2, sum=len(data))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sites") / ("longer than a socket's path " * 5).strip()
    with contextlib.closing(StandaloneSites(directory, relayed="ab")) as running:
        yield running


def list_datasets(directory):
    """List the only joined site's datasets over a new connection."""
    with researcher.connect(directory) as sites:
        [site] = sites.values()
        return list(site.datasets)


def load_pinned_certificate(directory):
    return x509.load_der_x509_certificate(
        credentials.load_connections(directory)[0].invite.certificate
    )


def create_self_signed_certificate(key, days, names=()):
    """Return a certificate that no identity has endorsed, as in the oldest home format."""
    name, now = x509.Name.from_rfc4514_string("CN=datasite"), datetime.now(UTC)
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=9))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(names or [x509.DNSName("datasite")]), False)
        .add_extension(x509.KeyUsage(True, *[False] * 8), critical=True)
        .sign(key, hashes.SHA256())
    )


def install_certificate(home, days=3650, names=()):
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = create_self_signed_certificate(key, days, names).public_bytes(
        serialization.Encoding.PEM
    )
    (home / TLS_KEY).write_bytes(identity._encode_pem(key))
    (home / TLS_CERTIFICATE).write_bytes(certificate)


def test_study_over_relayed_and_direct_sites_survives_renewal(deployment, tmp_path):
    values = np.arange(1_000_000, dtype=np.float64)
    with deployment.join(tmp_path) as sites:
        study = deployment.approved(sites, double_values, rounds=2, example={"values": values})
        for _ in range(2):
            total = study.round(values=values)
            assert total.sum == 36
            np.testing.assert_allclose(total.mean, values * 2, atol=1e-6)
            for home in deployment.homes.values():
                renew(home)


def test_relayed_site_listens_on_no_port(deployment):
    def get_listening_sockets(name):
        sockets = psutil.Process(deployment.daemons.running[name].pid).net_connections()
        return [socket for socket in sockets if socket.status == psutil.CONN_LISTEN]

    assert get_listening_sockets("c") and not get_listening_sockets("a")


def test_relay_sees_only_tls(deployment, tmp_path, monkeypatch):
    traffic, send = bytearray(), streams.Stream.send
    monkeypatch.setattr(
        streams.Stream, "send", lambda s, data: traffic.extend(data) or send(s, data)
    )
    with deployment.join(tmp_path, "a") as sites:
        assert list(sites["a"].datasets) == ["rows"]
        token = sites["a"].connection.metadata[0][1].encode()
    assert b"\x16\x03" in traffic
    assert not any(secret in traffic for secret in (token, b"rows", b"ListDatasets"))


def test_site_reconnects_after_relay_or_daemon_restart(deployment, tmp_path):
    deployment.join(tmp_path, "a").close()
    before = {name: deployment.log(name).count("Connected to") for name in "ab"}
    deployment.relay.close()
    with pytest.raises(
        StudyError, match=r"a cannot be reached through the relay .* that the relay"
    ):
        list_datasets(tmp_path)
    wait_until(lambda: all("Cannot use the relay" in deployment.log(name) for name in "ab"))
    deployment.relay.start()
    wait_until(lambda: all(deployment.log(n).count("Connected to") > before[n] for n in "ab"))
    assert list_datasets(tmp_path) == ["rows"]
    deployment.daemons.kill("a")
    with pytest.raises(StudyError, match="The relay is up, but the site is not connected"):
        list_datasets(tmp_path)
    deployment.restart("a")
    assert list_datasets(tmp_path) == ["rows"]


def test_round_is_retried_when_relay_drops_upload(deployment, tmp_path, monkeypatch):
    values, send, blocks = np.ones(4_000_000), streams.Stream.send, itertools.count()

    async def send_and_disconnect(stream, data):
        if len(data) > 10_000 and next(blocks) == 50:
            stream.close()
        await send(stream, data)

    with deployment.join(tmp_path) as sites:
        study = deployment.approved(sites, double_values, rounds=1, example={"values": values})
        monkeypatch.setattr(streams.Stream, "send", send_and_disconnect)
        assert study.round(values=values).sum == 36
    assert next(blocks) > 50


def test_failed_write_is_a_lost_connection_not_a_refusal(deployment):
    async def raise_translated_error(details):
        error = grpc.aio.AioRpcError(grpc.StatusCode.INTERNAL, None, None, details)
        raise await Connection(decode_code(Invite, deployment.invite("a")), b"").translate_error(
            error, ""
        )

    with pytest.raises(UnreachableError):
        event_loop.run_blocking(raise_translated_error("Internal error from Core"))
    with pytest.raises(StudyError, match="a refused: it has a fault"):
        event_loop.run_blocking(raise_translated_error("it has a fault of its own."))


def test_relay_is_reached_through_https_proxy(deployment, tmp_path, monkeypatch):
    request_headers = []

    async def handle_proxy_request(reader, writer):
        request_headers.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        async with streams.open_stream(deployment.relay.address) as upstream:
            await streams.splice_streams(streams.Stream(reader, writer), upstream)
        writer.close()

    listener = event_loop.run_blocking(asyncio.start_server(handle_proxy_request, "127.0.0.1", 0))
    monkeypatch.setenv(
        "https_proxy", f"http://u:p%40@127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    )
    invite = decode_code(Invite, deployment.invite("a"))
    invite.address = find_free_address()  # unused, so only the proxy can reach the relay
    monkeypatch.setattr(streams, "is_loopback", lambda address: address != invite.address)
    monkeypatch.setenv("no_proxy", "")
    renew(deployment.homes["a"])
    researcher.join(encode_code(invite), tmp_path)
    assert list_datasets(tmp_path) == ["rows"]
    assert (
        request_headers[0].startswith(f"CONNECT {invite.address} ".encode())
        and b"Basic dTpwQA==" in request_headers[0]
    )
    listener.get_loop().call_soon_threadsafe(listener.close)


@pytest.mark.parametrize("bypass", ["*", "localhost,127.0.0.0/8,"])
def test_no_proxy_does_not_disable_relay(deployment, tmp_path, monkeypatch, bypass):
    monkeypatch.setenv("no_proxy", bypass)
    assert researcher.join(deployment.invite("a"), tmp_path) == "a"


@parametrize_route
def test_client_accepts_certificate_after_missed_renewals(deployment, tmp_path, name):
    home = deployment.homes[name]
    install_certificate(home)
    deployment.join(tmp_path / "offline", name).close()
    unused_invite, first_certificate = (
        deployment.invite(name, "bob"),
        load_pinned_certificate(tmp_path / "offline"),
    )
    with Home(home) as site:
        card = site.card
    renew(home), renew(home)
    assert list_datasets(tmp_path / "offline") == ["rows"]
    assert load_pinned_certificate(tmp_path / "offline") == identity.read_tls(home)[1]
    assert (
        load_pinned_certificate(tmp_path / "offline").public_key() != first_certificate.public_key()
    )
    researcher.join(unused_invite, tmp_path / "late")
    assert list_datasets(tmp_path / "late") == ["rows"]
    with Home(home) as site:
        assert site.card == card


@parametrize_route
def test_expired_certificate_is_reported_and_fixed_by_renewal(deployment, tmp_path, name):
    home = deployment.homes[name]
    deployment.join(tmp_path, name).close()
    install_certificate(home, days=-1)
    path = tmp_path / "sites" / f"{name}.json"
    saved = json.loads(path.read_text())
    invite = decode_code(Invite, saved["site"])
    invite.certificate = ssl.PEM_cert_to_DER_cert((home / TLS_CERTIFICATE).read_text())
    path.write_text(json.dumps(saved | {"site": encode_code(invite)}))
    deployment.restart(name)
    assert "Run `datasite renew`" in deployment.log(name)
    with pytest.raises(StudyError, match=r"certificate expired on .* `datasite renew`"):
        list_datasets(tmp_path)
    renew(home)
    assert list_datasets(tmp_path) == ["rows"]


@parametrize_route
def test_only_newer_endorsed_certificate_is_accepted(deployment, tmp_path, name):
    home, file_names = deployment.homes[name], (TLS_KEY, TLS_CERTIFICATE)
    renew(home)
    for file in file_names:
        shutil.copy(home / file, tmp_path)
    renew(home)
    deployment.join(tmp_path, name).close()
    trusted = load_pinned_certificate(tmp_path)
    renew(home)
    endorsed = identity.read_tls(home)[1].extensions[0].value
    with Home(deployment.homes["b"]) as other:
        key = ec.generate_private_key(ec.SECP256R1())
        assert not certificates.get_edition(
            certificates.issue_certificate(key, other.identity),
            credentials.load_connections(tmp_path)[0].invite.site.identity,
        )
    for names in ((), list(endorsed)):
        install_certificate(home, names=names)
        with pytest.raises(StudyError, match="which this site has not signed"):
            list_datasets(tmp_path)
    for file in file_names:
        shutil.copy(tmp_path / file, home)
    with pytest.raises(StudyError, match="that the site has since replaced"):
        list_datasets(tmp_path)
    assert load_pinned_certificate(tmp_path) == trusted
    renew(home)
    assert list_datasets(tmp_path) == ["rows"]


@pytest.mark.parametrize("write_count", range(3))
def test_interrupted_renewal_leaves_valid_key_and_certificate(deployment, monkeypatch, write_count):
    write, remaining_writes = files.write_private_file, iter(range(write_count))

    def write_until_full(path, data):
        if next(remaining_writes, None) is None:
            raise OSError("No space left on device")
        write(path, data)

    monkeypatch.setattr(identity, "write_private_file", write_until_full)
    with Home(deployment.homes["c"]) as home:
        with pytest.raises(OSError, match="No space"):
            identity.renew_certificate(home)
        assert health.probe_daemon(home) == ""


def test_renewal_repairs_damaged_files_while_daemon_serves(deployment, tmp_path):
    home = deployment.homes["c"]
    deployment.join(tmp_path, "c").close()
    (home / TLS_KEY).write_text("damaged")
    assert list_datasets(tmp_path) == ["rows"]
    with pytest.raises(DatasiteError, match=r"damaged\. Run `datasite renew`"):
        deployment.invite("c")
    renew(home)
    assert list_datasets(tmp_path) == ["rows"]


def test_unauthenticated_health_check_reveals_only_status(deployment):
    with Home(deployment.homes["c"]) as home:
        target, options = transport.get_direct_target(home.settings.address)
    trusted = grpc.ssl_channel_credentials((home.path / TLS_CERTIFICATE).read_bytes())
    with grpc.secure_channel(target, trusted, options) as channel:
        stub, request_type = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        for service in ("", "datasite.v1.Site"):
            assert (
                str(stub.Check(request_type(service=service), timeout=30)).strip()
                == "status: SERVING"
            )
        with pytest.raises(grpc.RpcError) as caught:
            stub.Check(request_type(service="rows"), timeout=30)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


@parametrize_route
def test_probe_daemon_reports_health(deployment, name):
    with Home(deployment.homes[name]) as home:
        assert health.probe_daemon(home) == health.probe_daemon(home, via_relay=True) == ""
        deployment.daemons.kill(name)
        assert "No daemon answers" in health.probe_daemon(home)
    deployment.restart(name)


@pytest.mark.parametrize(
    ("version_offset", "researcher_message", "owner_message"),
    [
        (1, "older than yours .* Ask its owner to upgrade", "Upgrade Datasite here"),
        (-1, "newer than yours .* Upgrade your Datasite", "They need to upgrade"),
    ],
)
def test_version_mismatch_tells_both_sides_which_to_upgrade(
    deployment, tmp_path, monkeypatch, version_offset, researcher_message, owner_message
):
    deployment.join(tmp_path, "c").close()
    invite = deployment.invite("c")
    monkeypatch.setattr(transport, "WIRE_VERSION", transport.WIRE_VERSION + version_offset)
    with pytest.raises(StudyError, match=f"c refused: its Datasite is {researcher_message}"):
        list_datasets(tmp_path)
    with pytest.raises(StudyError, match=researcher_message):
        researcher.join(invite, tmp_path)
    assert deployment.log("c").count(owner_message) == 1
    monkeypatch.undo()
    assert researcher.join(invite, tmp_path) == "c"


def test_unknown_method_reports_that_site_is_older(deployment, tmp_path):
    async def call_unknown_method(connection):
        stub = connection.stub
        stub.Later = connection._channel.unary_unary(
            "/datasite.v1.Site/Later", Nothing.SerializeToString
        )
        await connection.call_unary("Later", Nothing())

    with (
        deployment.join(tmp_path, "b") as sites,
        pytest.raises(StudyError, match="owner to upgrade"),
    ):
        event_loop.run_blocking(call_unknown_method(sites["b"].connection))
    assert "called Later, which this one lacks. Upgrade Datasite here." in deployment.log("b")
