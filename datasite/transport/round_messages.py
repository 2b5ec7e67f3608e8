"""Encodes and decodes round messages. Tensor payloads bypass protobuf to avoid four copies."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from datasite.transport.codec import parse_message
from datasite_proto.v1.site_pb2 import FromCoordinator, FromSite

MessageType = type[FromCoordinator] | type[FromSite]
Part = tuple[str | None, Any]  # the name and value of the message's `part` oneof

_PAYLOAD_FIELDS: dict[type[Message], tuple[str, int]] = {
    FromCoordinator: ("inputs", FromCoordinator.INPUTS_FIELD_NUMBER),
    FromSite: ("share", FromSite.SHARE_FIELD_NUMBER),
}
_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes


def encode_payload(message_type: MessageType, buffers: Sequence[bytes | memoryview]) -> bytes:
    """Return the serialised message whose `inputs` or `share` field is the joined `buffers`."""
    return b"".join([_encode_header(message_type, sum(map(len, buffers))), *buffers])


def decode_part(message_type: MessageType, data: bytes) -> Part:
    for header_size in range(2, 6):
        length = len(data) - header_size
        if length >= 0 and data[:header_size] == _encode_header(message_type, length):
            return _PAYLOAD_FIELDS[message_type][0], memoryview(data)[header_size:]
    message = parse_message(message_type, data)
    name = message.WhichOneof("part")
    return name, name and getattr(message, name)


def _encode_header(message_type: MessageType, length: int) -> bytes:
    header = [_PAYLOAD_FIELDS[message_type][1] << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
