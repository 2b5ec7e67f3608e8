"""The optimized codec for round messages is compatible with standard protobuf."""

import pytest

from datasite.core.errors import InvalidMessageError
from datasite.transport import round_messages
from datasite_proto.v1.site_pb2 import FromCoordinator, FromSite, Go


@pytest.mark.parametrize(
    ("message_type", "name"), [(FromCoordinator, "inputs"), (FromSite, "share")]
)
@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
def test_payload_encoding_matches_protobuf(message_type, name, size):
    data = (bytes(range(251)) * (size // 251 + 1))[:size]
    expected = message_type(**{name: data}).SerializeToString()
    assert round_messages.encode_payload(message_type, [data[:5], memoryview(data)[5:]]) == expected
    assert round_messages.decode_part(message_type, expected) == (name, data)


def test_other_messages_are_parsed_by_protobuf():
    inputs, go = (FromCoordinator(**part) for part in ({"inputs": b"ab"}, {"go": Go(number=3)}))
    concatenated = inputs.SerializeToString() + go.SerializeToString()  # the last oneof field wins
    assert round_messages.decode_part(FromCoordinator, concatenated) == ("go", go.go)
    assert round_messages.decode_part(FromCoordinator, b"") == (None, None)
    with pytest.raises(InvalidMessageError):
        round_messages.decode_part(FromCoordinator, inputs.SerializeToString()[:-1])
