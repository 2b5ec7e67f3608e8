"""Parses untrusted protobuf messages, and encodes messages as checksummed text codes."""

import base64
import hashlib
import re

from google.protobuf.message import DecodeError, Message

from datasite.core.errors import InvalidMessageError

MAX_CODE_CHARACTERS = 8192
_CHECKSUM_BYTES = 4


def parse_message[M: Message](message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidMessageError(f"That is not a valid {message_type.__name__.lower()}.") from None


def encode_code(message: Message) -> str:
    body = message.SerializeToString()
    text = base64.urlsafe_b64encode(body + _compute_checksum(body)).decode().rstrip("=")
    return _get_prefix(type(message)) + text


def decode_code[M: Message](message_type: type[M], code: str) -> M:
    """Decode the output of `encode_code`, even if an email client has wrapped or quoted it."""
    type_name, prefix = message_type.__name__.lower(), _get_prefix(message_type)
    if len(code) > MAX_CODE_CHARACTERS:
        raise InvalidMessageError(
            f"That is too long to be one {type_name}. Paste the {type_name} alone."
        )
    _, separator, text = "".join(code.split()).partition(prefix)
    if not separator:
        raise InvalidMessageError(
            f"That is no {type_name}: it should start with {prefix!r}. Ask for it again."
        )
    try:
        data = base64.urlsafe_b64decode(re.sub(r"[^A-Za-z0-9_-]", "", text))
    except ValueError:
        data = b""
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(body):
        raise InvalidMessageError(f"That {type_name} is cut short or mistyped. Paste all of it.")
    return parse_message(message_type, body)


def _get_prefix(message_type: type[Message]) -> str:
    return f"datasite-{message_type.__name__.lower()}-"


def _compute_checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:_CHECKSUM_BYTES]
