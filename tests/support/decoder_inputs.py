"""Valid inputs for each decoder, and strategies that corrupt them."""

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Kind
from hypothesis import strategies as st

from datasite.core import tensor_trees
from datasite.data.columns import STORAGE, Column, Table, pack_column
from datasite.data.describe import describe_table
from datasite_proto.v1 import request_pb2 as pb

COLUMNS = [
    Column("age", np.arange(40) + 20),
    Column("dose", np.append(np.linspace(0, 2, 39), np.nan)),
    Column("smokes", np.arange(40) % 2 == 0),
    Column("ward", np.arange(40, dtype=np.int32) % 3 - 1, ["east", "west"]),
    Column("seen", np.arange(40).astype("M8[Y]").astype("M8[us]")),
]
IMAGES = Column("image", np.linspace(0, 1, 240, dtype=np.float32).reshape(40, 2, 3))
SOURCE = "def job(data, params, epochs, rate):\n    pass\n"


def pack_columns(columns):
    return b"".join(part for column in columns for part in pack_column(column))


def make_description(arrays=False):
    described = describe_table(Table([*COLUMNS, *[IMAGES] * arrays], arrays), "", 10)
    described.name = "heart"
    return described


def make_step():
    example = {"params": {"w": np.ones((2, 3), "f4"), 1: (None, "a")}, "epochs": 5, "rate": 0.1}
    arguments = tensor_trees.infer_layout(example, "", arguments=True)
    arguments.branch.children[2].range.CopyFrom(pb.Range(low=0, high=1, example=0.1))
    output = pb.Output(
        mean=tensor_trees.infer_layout([np.ones(3), 1.0], "mean", arguments=False),
        sum=tensor_trees.infer_layout({"counts": np.ones(2, int)}, "sum", arguments=False),
    )
    return pb.Step(name="job", arguments=arguments, output=output, rounds=3, per_site=["counts"])


def make_request():
    return pb.Request(
        protocol=1,
        purpose="A test",
        dataset="heart",
        columns=[column.field for column in COLUMNS[:2]],
        roster=[pb.Member(name=name, identity=name.encode() * 32) for name in "abc"],
        expires=2_000_000_000,
        source=SOURCE,
        steps=[make_step()],
    )


_UNSIGNED = st.sampled_from([0, 1, 2, 17, 2**31 - 1, 2**32 - 1])
_SIGNED = st.integers(-(2**63), 2**63 - 1)
_EXTREMES = st.sampled_from([np.nan, np.inf, -np.inf, 1e300, -1e300, 1e19, 1e5, -1.0, 0.0, 1.0])
_EDGE_VALUES = {
    Kind.CPPTYPE_BOOL: st.booleans(),
    Kind.CPPTYPE_ENUM: st.integers(-1, 12),
    Kind.CPPTYPE_UINT32: _UNSIGNED,
    Kind.CPPTYPE_UINT64: _UNSIGNED | st.sampled_from([2**36, 2**64 - 1]),
    Kind.CPPTYPE_INT64: _SIGNED,
    Kind.CPPTYPE_DOUBLE: _EXTREMES | st.floats(),
    Kind.CPPTYPE_STRING: st.sampled_from([*STORAGE, "bfloat16", "object", "", "age", "x" * 2000])
    | st.text(max_size=8),
}


def _iter_fields(message):
    for field in message.DESCRIPTOR.fields:
        yield message, field
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _iter_fields(child)


@st.composite
def altered_messages(draw, original):
    """The message with a few fields changed, so that it gets past the parser to the checks."""
    message = type(original).FromString(original.SerializeToString())
    for _ in range(draw(st.integers(1, 3))):
        fields = list(_iter_fields(message))
        owner, field = fields[draw(st.integers(0, len(fields) - 1))]
        value = getattr(owner, field.name)
        strategy = (
            st.binary(max_size=40)
            if field.type == Kind.TYPE_BYTES
            else _EDGE_VALUES.get(field.cpp_type)
        )
        if draw(st.integers(0, 4)) == 4:
            owner.ClearField(field.name)
        elif field.message_type and field.is_repeated:
            value.extend(value[:1] or [type(value.add())()])
        elif field.message_type:
            value.SetInParent()
        elif field.is_repeated:
            value.append(draw(strategy))
        else:
            setattr(owner, field.name, draw(strategy))
    return message


@st.composite
def damaged_bytes(draw, data):
    """The bytes with a few runs overwritten, added or cut out."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([1, 1, 0, 2, 10**6]))] = draw(
            st.binary(max_size=2)
        )
    return bytes(data)


def any_bytes_like(message):
    fields = altered_messages(message).map(lambda changed: changed.SerializeToString())
    return st.integers(0, 3).flatmap(
        lambda n: [fields, fields, damaged_bytes(message.SerializeToString()), st.binary()][n]
    )
