"""What the coordinator receives, when it is honest and when it is not."""

import struct

import numpy as np
import pytest
from scipy import stats

from datasite import Contribution
from datasite_crypto import Aggregator, MaskMismatchError
from datasite_proto.v1 import site_pb2 as pb
from researcher.coordinator.streams import RoundStream
from support.cluster import make_constant_table

TABLES = {
    "a": make_constant_table(7919, x=1),
    "b": make_constant_table(12, x=2),
    "c": make_constant_table(13, x=3),
}


def zeros_and_a_count(data, params):
    return Contribution(mean=params, weight=len(data), sum={"count": len(data)})


@pytest.fixture
def received(monkeypatch):
    """Every message that reaches the coordinator in a round, by site."""
    actual, create = {}, RoundStream.__init__

    def recording_stream(stream, connection, *arguments):
        create(stream, connection, *arguments)
        read = stream._call.read

        async def recording():
            actual.setdefault(connection.name, []).append(
                pb.FromSite.FromString(data := await read())
            )
            return data

        stream._call.read = recording

    monkeypatch.setattr(RoundStream, "__init__", recording_stream)
    return actual


def test_an_upload_is_uniform_fresh_and_holds_no_count(federation, received):
    params = {"small": np.zeros(2000, np.float32), "large": np.zeros(100_000, np.float32)}
    study = federation.approved(zeros_and_a_count, TABLES, rounds=2, example={"params": params})
    uploads = []
    for _ in range(2):
        received.clear()
        assert study.round(params=params).sum["count"] == 7919 + 12 + 13
        ready, *rest = received["a"]
        assert {field.name for field, _ in ready.ready.ListFields()} <= {
            "key", "agreed", "last_number", "answered",
        }  # fmt: skip
        assert {message.WhichOneof("part") for message in rest} == {"share"}
        for message in rest:
            if len(message.share) > 5000:
                counts = np.bincount(np.frombuffer(message.share, np.uint8), minlength=256)
                assert stats.chisquare(counts).pvalue > 1e-9
        everything = b"".join(message.SerializeToString() for message in received["a"])
        for form in ("<q", ">q", "<d", ">d"):
            assert struct.pack(form, 7919) not in everything
        assert bytes(6) not in everything  # as any unmasked fixed-point number would have
        uploads.append(np.frombuffer(b"".join(message.share for message in rest), np.uint8))
    assert (uploads[0] == uploads[1]).mean() < 0.006  # 1 in 256 by chance


def test_a_site_that_is_given_other_inputs_turns_the_sum_into_noise(federation):
    def scaled(data, factor):
        return Contribution(sum=factor * len(data))

    study = federation.approved(scaled, TABLES, rounds=2, example={"factor": np.ones(1)})
    aggregator = Aggregator(study.request.steps[0].get_layout(3))

    def run_round(number, factors):
        streams = [federation.open_round(site, study) for site in "abc"]
        keys = [stream.ready.key for stream in streams]
        aggregator.begin_round()
        shares = []
        for stream, factor in zip(streams, factors, strict=True):
            stream.send(go=pb.Go(number=number, round=number, keys=keys))
            stream.send(inputs=struct.pack("<d", factor))
            shares.append(stream.receive().share)
            aggregator.first.add_chunks(stream, shares[-1])
            stream.close()
        return sum(int.from_bytes(share[-32:], "little") for share in shares) % 2**256 >> 128

    assert run_round(1, [1, 1, 1]) == 7919 + 12 + 13
    aggregator.compute_bounds()
    assert run_round(2, [1, 0, 0]) > 2**80  # were the masks to cancel, this would be a's 7919
    with pytest.raises(MaskMismatchError):
        aggregator.compute_bounds()
