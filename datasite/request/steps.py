"""One step of a request: its input and output tensors, validated against fixed limits."""

from collections.abc import Iterable, Sequence
from itertools import islice

from datasite.core import tensor_trees
from datasite.core.errors import InvalidMessageError
from datasite.core.tensor_trees import LayoutMismatchError
from datasite_crypto import DTYPES, Layout, Tensor
from datasite_proto.v1 import request_pb2 as pb

MAX_LEAVES = 50_000
MAX_ROUNDS = 1_000_000
MAX_PER_SITE_COUNTS = 4096


class Step:
    def __init__(self, message: pb.Step) -> None:
        self.message = message
        self.name, self.rounds = message.name, message.rounds
        if not (self.name.isidentifier() and len(self.name) <= 200):
            raise InvalidMessageError("A step must be named after a function.")
        if not 1 <= self.rounds <= MAX_ROUNDS:
            raise InvalidMessageError(f"rounds must be between 1 and {MAX_ROUNDS:,}.")
        names = message.arguments.branch
        if names.kind != pb.Branch.DICT or not all(key.text.isidentifier() for key in names.keys):
            raise InvalidMessageError("Arguments must be named like a function's parameters.")
        self.arguments = _list_leaves(message.arguments, "")
        self.inputs = _list_tensors(self.arguments)
        self.ranges = [(n, leaf.range) for n, leaf in self.arguments if leaf.HasField("range")]
        self.outputs: list[Tensor] = []
        if message.HasField("output"):  # absent until the dry run on the mock
            for part in ("mean", "sum"):
                leaves = _list_leaves(getattr(message.output, part), part)
                if not all(leaf.HasField("tensor") for _, leaf in leaves):
                    raise InvalidMessageError("An output holds only tensors.")
                self.outputs += _list_tensors(leaves, averaged=part == "mean")
        self.per_site = self._find_per_site_indices()
        self._layout: Layout | None = None

    def get_layout(self, site_count: int) -> Layout:
        """Return the aggregation layout: the outputs, then the table of per-site counts."""
        if self._layout is None or self._layout.sites != site_count:
            tensors = list(self.outputs)
            if self.per_site:
                width = sum(self.outputs[index].size for index in self.per_site.values())
                tensors.append(Tensor("per_site", (site_count, width), DTYPES["int64"]))
            self._layout = Layout(tensors, site_count)
        return self._layout

    def _find_per_site_indices(self) -> dict[str, int]:
        """Return the index in `outputs` of each per-site count, by name."""
        positions = {tensor.name: index for index, tensor in enumerate(self.outputs)}
        indices = {}
        for name in self.message.per_site:
            index = positions.get(f"sum[{name!r}]")
            if index is None or self.outputs[index].dtype.kind not in "iu":
                raise InvalidMessageError(
                    f"per_site names {name[:80]!r}, which is not an integer entry of the job's "
                    "sum. Only counts can be reported per site."
                )
            indices[name] = index
        if sum(self.outputs[index].size for index in indices.values()) > MAX_PER_SITE_COUNTS:
            raise InvalidMessageError(f"per_site may name at most {MAX_PER_SITE_COUNTS:,} counts.")
        return indices

    def check_ranged(self, values: Sequence[float]) -> None:
        """Raise InvalidMessageError unless each ranged argument is within its approved range."""
        if len(values) != len(self.ranges):
            raise InvalidMessageError("The round's arguments do not fit the request.")
        try:
            for (name, allowed), value in zip(self.ranges, values, strict=True):
                tensor_trees.check_range(allowed, value, name)
        except LayoutMismatchError as error:
            raise InvalidMessageError(str(error)) from None


def count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)


def _list_leaves(node: pb.Node, name: str) -> list[tuple[str, pb.Node]]:
    leaves = list(islice(tensor_trees.iter_leaves(node, name), MAX_LEAVES + 1))
    if len(leaves) > MAX_LEAVES:
        raise InvalidMessageError(
            f"A layout has over {MAX_LEAVES:,} entries. Stack them into arrays."
        )
    return leaves


def _list_tensors(leaves: Iterable[tuple[str, pb.Node]], averaged: bool = False) -> list[Tensor]:
    return [
        Tensor(name, tuple(leaf.tensor.shape), DTYPES[leaf.tensor.dtype], averaged)
        for name, leaf in leaves
        if leaf.HasField("tensor")
    ]
