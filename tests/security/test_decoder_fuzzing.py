"""Whatever bytes arrive from outside, a decoder gives a usable value or our own error."""

import contextlib
import ssl
import textwrap

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from datasite.core import tensor_trees
from datasite.core.errors import DatasiteError, InvalidMessageError
from datasite.data import frames, mock, summary, validation
from datasite.data.columns import STORAGE, Column, get_raw_bytes, unpack_columns
from datasite.request import status
from datasite.request.document import Request
from datasite.request.steps import Step, count_bytes
from datasite.store import identity
from datasite.transport.certificates import check_card
from datasite.transport.codec import decode_code, encode_code, parse_message
from datasite.worker import shared_memory
from datasite.worker.handle import read_reply
from datasite_crypto import DTYPES
from datasite_proto.v1 import request_pb2 as pb
from datasite_proto.v1.data_pb2 import ColumnHeader, Description
from datasite_proto.v1.site_pb2 import Card, Invite
from datasite_proto.v1.worker_pb2 import Reply
from researcher.client.credentials import read_invite
from support import decoder_inputs
from support.decoder_inputs import altered_messages, any_bytes_like, damaged_bytes

many = settings(max_examples=300)
CARD = Card(name="zurich", identity=bytes(32))
INVITE = Invite(
    site=CARD,
    address="localhost:7443",
    certificate=ssl.PEM_cert_to_DER_cert(
        identity.generate_key_files()[identity.TLS_CERTIFICATE].decode()
    ),
    researcher="ada",
    secret=bytes(32),
)
REPLY = Reply(failure=pb.Failure(reason=pb.Failure.RAISED, line=2), weight=1)


def read_card(code):
    check_card(card := decode_code(Card, code))
    return card


def test_the_valid_inputs_are_accepted():
    assert Request(decoder_inputs.make_request().SerializeToString()).sites == ["a", "b", "c"]
    assert read_card(encode_code(CARD)) == CARD and read_invite(encode_code(INVITE)) == INVITE
    for holds_arrays in (False, True):
        validation.check_description(decoder_inputs.make_description(holds_arrays))
    validation.check_mock(
        unpack_columns(decoder_inputs.pack_columns(decoder_inputs.COLUMNS)),
        decoder_inputs.make_description(),
    )


def check_usable(step):
    """Arguments in the step's layout can be built, and taken apart again."""
    if count_bytes(step.inputs) < 2**20:
        tensors = [np.ones(tensor.shape, tensor.dtype) for tensor in step.inputs]
        ranged = [allowed.example for _, allowed in step.ranges]
        built = tensor_trees.build_tree(step.message.arguments, iter(tensors), iter(ranged))
        actual, numbers = [], []
        tensor_trees.flatten_tree(step.message.arguments, built, "", actual, numbers)
        assert [bytes(get_raw_bytes(t)) for t in actual] == [
            bytes(get_raw_bytes(t)) for t in tensors
        ]
        assert numbers == ranged
    names = [tensor.name for tensor in step.outputs]
    assert len(set(names)) == len(names)


@many
@given(any_bytes_like(decoder_inputs.make_request()))
def test_any_request_is_read_or_refused(document):
    try:
        request = Request(document)
    except InvalidMessageError:
        return
    assert len({member.identity for member in request.message.roster}) >= 3
    for step in request.steps:
        check_usable(step)


@many
@given(altered_messages(decoder_inputs.make_step()))
def test_any_layout_is_refused_or_can_be_built(message):
    try:
        step = Step(message)
    except InvalidMessageError:
        return
    check_usable(step)


@given(st.lists(st.floats(), max_size=2))
def test_a_ranged_argument_is_accepted_only_in_its_range(numbers):
    fits = len(numbers) == 1 and 0 <= numbers[0] <= 1
    with contextlib.nullcontext() if fits else pytest.raises(InvalidMessageError):
        Step(decoder_inputs.make_step()).check_ranged(numbers)


def test_an_integer_in_a_range_is_never_rounded():
    seeds = pb.Range(low=0, high=2**63, whole=True)
    assert tensor_trees.check_range(seeds, 2**53, "seed") == 2**53
    with pytest.raises(tensor_trees.LayoutMismatchError, match="lose digits"):
        tensor_trees.check_range(seeds, 2**53 + 1, "seed")


@given(st.sampled_from(sorted(DTYPES)), arrays.array_shapes(min_dims=0, min_side=0), st.data())
def test_any_bytes_of_the_right_length_are_a_tensor(dtype, shape, data):
    message = decoder_inputs.make_step()
    message.output.mean.tensor.CopyFrom(pb.Tensor(dtype=dtype, shape=shape))
    tensors = Step(message).outputs[:1]
    sent = data.draw(st.binary(min_size=count_bytes(tensors), max_size=count_bytes(tensors)))
    with open(shared_memory.create_shared_file(len(sent)), "rb") as file:
        shared_memory.write_buffers(file.fileno(), [sent])
        [tensor] = shared_memory.read_arrays(file.fileno(), shared_memory.allocate_arrays(tensors))
    assert (tensor.shape, tensor.dtype.name, tensor.tobytes()) == (shape, dtype, sent)


_SCALARS = st.none() | st.integers() | st.floats() | st.text(st.characters(), max_size=3)
_TENSORS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_side=2))
_VALUES = st.recursive(
    _SCALARS | _TENSORS | st.sampled_from([b"a", {1}, 1j, "\ud800", 10**400, object()]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_SCALARS, inner, max_size=3),
    max_leaves=4,
)


@many
@given(_VALUES, _VALUES, st.booleans())
@example({np.nan: 1}, None, False)
@example("\ud800", None, True)
@example(None, 10**400, True)
def test_any_python_value_fits_a_layout_or_is_named_as_a_mismatch(value, other, arguments):
    try:
        layout = tensor_trees.infer_layout(value, "it", arguments=arguments)
    except tensor_trees.LayoutMismatchError as error:
        assert "it" in error.name
        return
    tensors = []
    tensor_trees.flatten_tree(layout, value, "it", tensors, [])
    decoded = tensor_trees.build_tree(layout, iter(tensors), iter(()))
    assert tensor_trees.infer_layout(decoded, "it", arguments=arguments) == layout
    assert len(list(tensor_trees.iter_leaves(layout, "it"))) >= len(tensors)
    for node in (layout, pb.Node(range=pb.Range(low=0, high=np.inf))):
        with contextlib.suppress(tensor_trees.LayoutMismatchError):
            tensor_trees.flatten_tree(node, other, "it", [], [])


@many
@pytest.mark.parametrize(("message", "read"), [(CARD, read_card), (INVITE, read_invite)])
@given(data=st.data())
@pytest.mark.filterwarnings("error")
def test_any_card_or_invite_is_read_or_refused(message, read, data):
    corrupted = damaged_bytes(encode_code(message).encode()).map(
        lambda b: b.decode(errors="surrogateescape")
    )
    mistyped = data.draw(corrupted | st.text())
    with contextlib.suppress(InvalidMessageError):
        assert read(mistyped) == message
    forged = data.draw(altered_messages(message))
    with contextlib.suppress(DatasiteError):
        assert read(encode_code(forged)) == forged


@given(damaged_bytes(INVITE.certificate))
def test_an_invite_with_any_certificate_is_read_or_refused(certificate):
    invite = Invite(site=CARD, address="localhost:1", researcher="ada", certificate=certificate)
    with contextlib.suppress(InvalidMessageError):
        assert read_invite(encode_code(invite)) == invite


@pytest.mark.parametrize("form", ["{}\r\n", '"{}"', "\ufeff{}", "`{}`", "Invite: <{}>."])
def test_a_code_is_read_as_people_paste_it(form):
    code = encode_code(INVITE)
    for text in (code, "\r\n> ".join(textwrap.wrap(code, 72))):
        assert read_invite(form.format(text)) == INVITE


@many
@given(any_bytes_like(REPLY))
def test_any_reply_from_a_worker_leaves_only_what_was_approved(data):
    step = Step(decoder_inputs.make_step())
    failure = read_reply(data, step, decoder_inputs.SOURCE).failure
    assert failure.reason in pb.Failure.Reason.values() and failure.line <= 3
    assert failure.tensor in ("", "weight", "mean", "sum", "mean[0]", "mean[1]", "sum['counts']")
    known = pb.Failure(reason=failure.reason, line=failure.line, tensor=failure.tensor)
    assert failure.SerializeToString() == known.SerializeToString()
    assert status.describe_failure(failure).startswith("the job")


@st.composite
def tables(draw):
    if draw(st.booleans()):
        return draw(
            damaged_bytes(decoder_inputs.pack_columns(decoder_inputs.COLUMNS)) | st.binary()
        )
    columns = list(decoder_inputs.COLUMNS)
    column = columns.pop(draw(st.integers(0, len(columns) - 1)))
    header = ColumnHeader(field=column.field, rows=40, labels=column.labels)
    data = draw(altered_messages(header)).SerializeToString()
    corrupted = len(data).to_bytes(8, "little") + data + column.values.tobytes()
    return decoder_inputs.pack_columns(columns) + corrupted


@many
@given(tables(), st.booleans())
def test_any_stored_table_or_mock_is_read_or_refused(data, holds_arrays):
    description = decoder_inputs.make_description()
    description.arrays = holds_arrays
    with contextlib.suppress(DatasiteError):
        columns = unpack_columns(data)
        assert len({len(column.values) for column in columns}) == 1
        validation.check_mock(columns, description)
        fields = [column.field for column in description.columns]
        assert list(frames.columns_to_data(columns, fields, holds_arrays)) == [
            f.name for f in fields
        ]


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("dtype", STORAGE)
def test_a_mock_of_any_type_is_shown_as_described_or_refused(dtype):
    kinds = [*decoder_inputs.COLUMNS, decoder_inputs.IMAGES, Column("empty", np.full(40, np.nan))]
    description = Description(name="heart", columns=[{"field": {"name": "x", "dtype": dtype}}])
    shown = 0
    for kind in kinds:
        columns = [Column("X", kind.values, kind.labels)]
        with contextlib.suppress(InvalidMessageError):
            validation.check_mock(columns, description)
            shown += (
                len(frames.columns_to_data(columns, [description.columns[0].field], False)) == 40
            )
    assert 0 < shown < len(kinds)


@settings(max_examples=500)
@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@given(
    any_bytes_like(decoder_inputs.make_description())
    | altered_messages(decoder_inputs.make_description(arrays=True))
)
def test_any_description_is_refused_or_can_be_shown_and_drawn(sent):
    with contextlib.suppress(DatasiteError):
        description = parse_message(Description, sent) if isinstance(sent, bytes) else sent
        validation.check_description(description)
        texts = [
            summary.format_headline(description),
            *[*row for row in summary.format_rows(description)],
        ]
        assert "".join(texts).isprintable()
        fields = [column.field for column in description.columns]
        drawn = frames.columns_to_data(mock.generate_mock(description), fields, description.arrays)
        assert list(drawn) == [field.name for field in fields]
