"""A script that passes each decoder inputs at and over its limits, under a memory limit."""

import json
import resource

import psutil

from datasite.core.errors import DatasiteError
from datasite.data import mock, validation
from datasite.data.columns import unpack_columns
from datasite.request.document import Request
from datasite.transport.codec import decode_code, parse_message
from datasite_proto.v1 import request_pb2 as pb
from datasite_proto.v1.data_pb2 import ColumnHeader, Description
from datasite_proto.v1.site_pb2 import Card, Invite
from support import decoder_inputs

MEMORY_HEADROOM_BYTES = 400 * 2**20
NUMBER = {"tensor": {"dtype": "int8"}}
NONE = {"constant": {}}


def encode_field(number, data):
    """Encode a length-delimited protobuf field, for messages that the library refuses to build."""
    size, length = len(data), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + data


def encode_list(node, count):
    return encode_field(2, b"\x08\x01" + encode_field(3, node) * count)


def encode_dict(name, node):
    return encode_field(
        2, encode_field(2, pb.Scalar(text=name).SerializeToString()) + encode_field(3, node)
    )


def encode_leaf(kind):
    return pb.Node(**kind).SerializeToString()


def encode_nested_lists(depth):
    node = encode_leaf(NUMBER)
    for _ in range(depth):
        node = encode_list(node, 1)
    return node


def parse_request(extra=b"", **changes):
    changed = pb.Request(**changes).SerializeToString()
    return Request(decoder_inputs.make_request().SerializeToString() + changed + extra)


def parse_with_argument(node, name="x", steps=1):
    step = pb.Step(
        name="job", rounds=1, output=decoder_inputs.make_step().output
    ).SerializeToString()
    return parse_request(encode_field(10, step + encode_field(2, encode_dict(name, node))) * steps)


def parse_with_shape(shape):
    return parse_with_argument(encode_leaf({"tensor": {"dtype": "int8", "shape": shape}}))


def unpack_table(rows, shape=(), count=1):
    header = ColumnHeader(field={"name": "x", "dtype": "int8", "shape": shape}, rows=rows)
    data = header.SerializeToString()
    return unpack_columns((len(data).to_bytes(8, "little") + data + b"\0") * count)


def parse_description(extra=b"", arrays=True, levels=(), **field_options):
    column = {"field": {"name": "x", **field_options}, "levels": levels}
    data = Description(name="d", arrays=arrays, columns=[column]).SerializeToString()
    validation.check_description(parsed := parse_message(Description, data + extra))
    return mock.generate_mock(parsed)


def check_mock_with_long_label():
    ward = decoder_inputs.COLUMNS[3]
    columns = [type(ward)("ward", ward.values, ["x" * 2**20, *map(str, range(10**4))])]
    description = Description(arrays=True, columns=[{"field": ward.field}])
    validation.check_mock(unpack_columns(decoder_inputs.pack_columns(columns)), description)


OVER_LIMIT = {
    "a request's size": lambda: parse_request(nonce=bytes(4 * 2**20)),
    "the source": lambda: parse_request(source="#" * 500_001),
    "the purpose": lambda: parse_request(purpose="x" * 2001),
    "the roster": lambda: parse_request(encode_field(7, b"") * 2_000_000),
    "a request's columns": lambda: parse_request(encode_field(6, b"") * 2_000_000),
    "steps": lambda: parse_request(encode_field(10, b"") * 2_000_000),
    "nesting": lambda: parse_with_argument(encode_nested_lists(12)),
    "nesting over the parser's limit": lambda: parse_with_argument(encode_nested_lists(20_000)),
    "leaves": lambda: parse_with_argument(encode_list(encode_leaf(NONE), 50_001)),
    "a million leaves": lambda: parse_with_argument(encode_list(encode_leaf(NONE), 1_000_000)),
    "empty branches": lambda: parse_with_argument(
        encode_list(encode_list(encode_list(b"", 0), 800), 800)
    ),
    "keys": lambda: parse_with_argument(encode_field(2, encode_field(2, b"") * 2_000_000)),
    "one name": lambda: parse_with_argument(encode_leaf(NONE), "x" * 1001),
    "all names": lambda: parse_with_argument(
        encode_list(encode_leaf(NONE), 49_000), "\U00020000" * 990
    ),
    "all steps' leaves": lambda: parse_with_argument(
        encode_list(encode_leaf(NONE), 32_000), steps=31
    ),
    "all steps' names": lambda: parse_with_argument(
        encode_list(encode_leaf(NONE), 3900), "\U00020000" * 990, 31
    ),
    "dimensions": lambda: parse_with_shape([1] * 17),
    "a million dimensions": lambda: parse_with_shape([2**20] * 1_000_000),
    "a tensor's size": lambda: parse_with_shape([2**18, 2**18 + 1]),
    "an empty tensor's shape": lambda: parse_with_shape([0, 2**63]),
    "a card's length": lambda: decode_code(Card, "datasite-card-" + "A" * 10**8),
    "an invite's length": lambda: decode_code(Invite, "datasite-invite-" + "A" * 8192),
    "a table's header": lambda: unpack_columns(
        b"\xff" * 8 + decoder_inputs.pack_columns(decoder_inputs.COLUMNS[:1])[8:-320]
    ),
    "a table's rows": lambda: unpack_table(2**35),
    "a table's dimensions": lambda: unpack_table(1, [1] * 16),
    "a table's columns": lambda: unpack_table(1, count=1_000_000),
    "a description's columns": lambda: parse_description(
        encode_field(6, b"") * 2_000_000, dtype="int8"
    ),
    "a description's levels": lambda: parse_description(levels=["a"] * 1001, dtype="text"),
    "a level's length": lambda: parse_description(levels=["a" * 2**23], dtype="text"),
    "a generated mock's size": lambda: parse_description(dtype="int8", shape=[50_000_000]),
    "a mock's text": check_mock_with_long_label,
}
AT_LIMIT = {
    "nesting": lambda: parse_with_argument(encode_nested_lists(11)),
    "leaves": lambda: parse_with_argument(encode_list(encode_leaf(NUMBER), 50_000), "x" * 60),
    "dimensions": lambda: parse_with_shape([1] * 16),
    "a tensor's size": lambda: parse_with_shape([2**18, 2**18]),
    "the source": lambda: parse_request(source="#" * 500_000),
    "a table's dimensions": lambda: unpack_table(1, [1] * 15),
    "a description's levels": lambda: parse_description(levels=["a"] * 1000, dtype="text"),
}


def run_case(case):
    try:
        case()
    except DatasiteError as error:
        return f"rejected: {error}"
    except Exception as error:
        return repr(error)
    return "accepted"


if __name__ == "__main__":
    limit = psutil.Process().memory_info().data + MEMORY_HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    print(
        json.dumps(
            [{name: run_case(run) for name, run in c.items()} for c in (OVER_LIMIT, AT_LIMIT)]
        )
    )
