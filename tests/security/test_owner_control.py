"""A site serves only the researchers and rounds that its owner approved, for any client."""

import base64
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import researcher
from datasite import Contribution
from datasite.store.identity import IDENTITY_KEY, TLS_KEY
from datasite.transport.codec import decode_code
from datasite_proto.v1 import site_pb2 as pb
from researcher import StudyError
from support.cluster import make_constant_table


def count_rows(data):
    return Contribution(sum=len(data))


def fail_on_demand(data, fail):
    assert not fail[0]
    return Contribution(sum=len(data))


def test_modified_client_cannot_exceed_approved_rounds(federation):
    study = federation.approved(
        fail_on_demand, rounds=3, retries=2, example={"fail": np.zeros(1, bool)}
    )
    partners = [federation.open_round(site, study) for site in "bc"]

    def request_round(number, fail=False):
        try:
            stream = federation.open_round("a", study)
            keys = [site.ready.key for site in (stream, *partners)]
            stream.send(go=pb.Go(number=number, round=1, keys=keys))
            stream.send(inputs=bytes([fail]))
            return stream.receive().WhichOneof("part")
        except grpc.RpcError:
            return "refused"

    responses = [request_round(1), request_round(1), request_round(2, fail=True)]
    assert responses == ["share", "refused", "failure"]
    federation.cluster.kill("a")
    federation.cluster.start("a")
    assert len(study.status()) == 3  # reconnects
    assert request_round(2) == "refused"
    with ThreadPoolExecutor(8) as pool:
        responses += pool.map(request_round, range(3, 19))
    responses += [request_round(number) for number in range(20, 26)]
    federation.cluster.kill("a")
    federation.cluster.start("a")
    study.status()
    responses += [request_round(number) for number in range(30, 33)]
    assert responses[-6:] == ["refused"] * 6
    assert (
        len(responses) - responses.count("refused") <= len(federation.history("a", study)) == 3 + 2
    )


def test_round_beyond_approval_raises_study_error(federation):
    study = federation.approved(count_rows, rounds=2)
    assert [study.round().sum, study.round().sum] == [36, 36]
    assert {site.status for site in study.status().values()} == {"finished"}
    with pytest.raises(StudyError, match=r"a, b and c refused round 3: .* approved for 2 rounds"):
        study.round()


def test_one_denial_blocks_the_study_and_reports_the_reason(federation):
    study = federation.submit(count_rows, {site: make_constant_table(x=1) for site in "abcd"})
    federation.cluster.approve(study, "abc")
    with pytest.raises(StudyError, match=r"d refused the round: .* still pending"):
        study.round()
    federation.owner("d", "requests", "deny", study.id, "--reason", "No ethics approval")
    for attempt in (study.wait_for_approval, study.round):
        with pytest.raises(StudyError, match=r"\bd\b.*denied.*No ethics approval"):
            attempt()
    assert study.status()["d"].reason == "No ethics approval"
    assert federation.history("a", study) == []


def get_error_code(federation, method, message, metadata):
    with pytest.raises(grpc.RpcError) as error:
        federation.call("a", method, message, metadata)
    for file in (IDENTITY_KEY, TLS_KEY):
        assert (federation.homes["a"] / file).read_text().split("\n")[1] not in str(error.value)
    assert federation.sites["a"].connection.metadata[0][1][-64:] not in str(error.value)
    return error.value.code()


def test_every_call_requires_a_token_and_accesses_only_own_requests(federation, tmp_path):
    study = federation.approved(count_rows)
    invite = federation.owner("a", "invite", "outsider").stdout.strip()
    researcher.join(invite, tmp_path)
    request_calls = {
        "GetDocument": pb.RequestId(id=study.id),
        "GetStatus": pb.RequestId(id=study.id),
        "Withdraw": pb.RequestId(id=study.id),
        "Finish": pb.RequestId(id=study.id),
        "Submit": pb.Document(data=study.request.document),
        "Round": pb.FromCoordinator(open=pb.Open(id=study.id)),
    }
    used_secret = decode_code(pb.Invite, invite).secret
    calls = request_calls | {
        "Join": pb.JoinRequest(secret=used_secret, token=bytes(32)),
        "ListDatasets": pb.Nothing(),
        "ListRequests": pb.Nothing(),
        "GetMock": pb.DatasetName(name="unused"),
    }
    assert {*calls} == {*pb.DESCRIPTOR.services_by_name["Site"].methods_by_name}
    for token in (None, "", "nonsense", bytes(32).hex(), used_secret.hex()):
        metadata = () if token is None else (("authorization", f"Bearer {token}"),)
        for method, message in calls.items():
            assert (
                get_error_code(federation, method, message, metadata)
                == grpc.StatusCode.UNAUTHENTICATED
            )
    with researcher.connect(tmp_path) as outsider_sites:
        metadata = outsider_sites["a"].connection.metadata
    for method, message in request_calls.items():
        assert get_error_code(federation, method, message, metadata) != grpc.StatusCode.INTERNAL
    assert federation.call("a", "ListRequests", pb.Nothing(), metadata) == []
    assert study.round().sum == 36


def test_the_home_is_private_and_holds_no_token(federation):
    token = bytes.fromhex(federation.sites["a"].connection.metadata[0][1].removeprefix("Bearer "))
    assert federation.homes["a"].stat().st_mode & 0o077 == 0
    for path in filter(lambda path: path.is_file(), federation.homes["a"].iterdir()):
        assert path.stat().st_mode & 0o077 == 0, path
        contents = path.read_bytes()
        assert all(
            t not in contents for t in (token, token.hex().encode(), base64.b64encode(token))
        )


def test_site_rejects_plaintext_connections(federation):
    with grpc.insecure_channel(
        federation.sites["a"].address, [("grpc.enable_http_proxy", 0)]
    ) as channel:
        call = channel.unary_stream("/datasite.v1.Site/ListDatasets")
        with pytest.raises(grpc.RpcError) as error:
            list(call(b"", metadata=federation.sites["a"].connection.metadata, timeout=10))
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE


def test_second_daemon_on_one_home_exits_and_first_keeps_serving(federation):
    assert "already serving" in federation.owner("a", "serve", ok=False).stderr
    assert federation.approved(count_rows).round().sum == 36
