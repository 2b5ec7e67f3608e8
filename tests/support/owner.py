"""Helpers that run the owner's commands, and build and submit requests over raw gRPC."""

import contextlib
import json
import secrets
import time

import grpc
import pytest

from datasite.data.columns import unpack_columns
from datasite.store import datasets
from datasite.store.home import Home
from datasite.transport.codec import decode_code
from datasite_proto.v1 import request_pb2, site_pb2
from datasite_proto.v1.request_pb2 import Branch, Node, Scalar, Tensor
from support.cluster import run_in_process

SOURCE = """from datasite import Contribution

def tally(data):
    return Contribution(sum={"n": len(data)})
"""


def run_owner_command(home, *arguments, ok=True, stdin=""):
    """Run a command in this process, and return what it printed to both streams."""
    result = run_in_process("datasite", *arguments, "--home", home, ok=ok, input=stdin)
    return result.stdout + result.stderr


def run_owner_json(home, *arguments):
    return json.loads(run_owner_command(home, *arguments, "--json"))


def read_column(home, dataset, name):
    with Home(home) as site, site.read() as db:
        [column] = unpack_columns(
            b"".join(datasets.read_packed_columns(db, dataset, [name], mock=False))
        )
    return column.values.tolist()


def find_files_containing(directory, content):
    """A file that a daemon erases during the search counts as not containing it."""
    paths = []
    for path in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            paths += [path] * (path.is_file() and content in path.read_bytes())
    return paths


def collapse_whitespace(text):
    return " ".join(text.split())


def make_branch(**children):
    keys = [Scalar(text=name) for name in children]
    return Node(branch=Branch(keys=keys, children=children.values()))


def make_step(rounds=1, shape=(), **fields):
    tensor = Tensor(dtype="int64", shape=shape, kind=Tensor.NUMPY if shape else Tensor.NUMBER)
    output = request_pb2.Output(
        mean=make_branch(), sum=make_branch(n=Node(tensor=tensor)), whole_weight=True
    )
    fields = {"name": "tally", "arguments": make_branch(), **fields}
    return request_pb2.Step(output=output, rounds=rounds, **fields)


def make_request(federation, dataset, sites="abc", researcher="researcher", **changes):
    """Return a request that site a would accept."""
    roster = [
        request_pb2.Member(
            name=name,
            identity=federation.sites[name].connection.invite.site.identity,
            dataset_version=1,
            researcher=researcher,
        )
        for name in sites
    ]
    with Home(federation.homes["a"]) as home, home.read() as db:
        columns = [column.field for column in datasets.get_dataset(db, dataset).description.columns]
    fields = {
        "protocol": 1,
        "nonce": secrets.token_bytes(16),
        "purpose": "Count the rows",
        "dataset": dataset,
        "columns": columns,
        "roster": roster,
        "expires": int(time.time()) + 86400,
        "source": SOURCE,
        "steps": [make_step()],
        "retries": 3,
    }
    return request_pb2.Request(**fields | changes)


def submit_raw(federation, request, metadata=None):
    """Submit to site a over raw gRPC, and return the status in its response."""
    document = site_pb2.Document(data=request.SerializeToString())
    return federation.call("a", "Submit", document, metadata)[0]


def get_raw_status(federation, submitted):
    return federation.call("a", "GetStatus", site_pb2.RequestId(id=submitted.id))[0]


def join_new_researcher(federation, name):
    """Invite a researcher to site a, and return the metadata that identifies them."""
    invite = decode_code(
        site_pb2.Invite, run_owner_command(federation.homes["a"], "invite", name).split()[0]
    )
    token = secrets.token_bytes(32)
    federation.call("a", "Join", site_pb2.JoinRequest(secret=invite.secret, token=token))
    return (("authorization", f"Bearer {token.hex()}"),)


def expect_refusal(pattern):
    return pytest.raises(grpc.RpcError, match=pattern)
