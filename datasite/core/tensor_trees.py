"""Converts nested values to and from a layout, which owners approve, and a flat tensor list.

Used for both arguments and results. torch is imported only when a layout has a torch tensor.
"""

import functools
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
lazy import torch

from datasite.core.errors import DatasiteError, InvalidMessageError
from datasite.core.text import escape_text, format_list
from datasite_crypto import DTYPES, Array
from datasite_proto.v1.request_pb2 import Branch, Node, Range, Scalar, Tensor

MAX_DEPTH = 12
MAX_DIMENSIONS = 16
MAX_SIZE = 2**36
MAX_NODES = 100_000
MAX_NAME_CHARACTERS = 1000
MAX_ALL_NAMES_CHARACTERS = 4_000_000

PlainValue = None | bool | int | float | str
_SCALAR_FIELDS = {bool: "flag", int: "whole", float: "real", str: "text"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class LayoutMismatchError(DatasiteError):
    """A value has an unsupported type, or does not match the approved layout."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name


def infer_layout(value: Any, name: str, *, arguments: bool, depth: int = 0) -> Node:
    """Return the layout of `value`. Scalars become constants if `arguments`, otherwise tensors."""
    if depth > MAX_DEPTH:
        raise LayoutMismatchError(name, f"is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping | list | tuple):
        if isinstance(value, Mapping):
            keys = [_encode_scalar(key, f"A key of {name}") for key in value]
            if any(math.isnan(key.real) for key in keys):
                raise LayoutMismatchError(name, "has NaN as a key. Rename or remove that entry.")
            branch, items = Branch(kind=Branch.DICT, keys=keys), list(value.values())
        else:
            kind = Branch.LIST if isinstance(value, list) else Branch.TUPLE
            branch, items = Branch(kind=kind), list(value)
        for key, item in zip(_get_keys(branch, len(items)), items, strict=True):
            path = _format_child_name(name, key)
            branch.children.append(infer_layout(item, path, arguments=arguments, depth=depth + 1))
        return Node(branch=branch)
    if arguments and (value is None or np.isscalar(value)):
        return Node(constant=_encode_scalar(value, name))
    array, tensor_kind = _to_array(value, name)
    return Node(tensor=Tensor(dtype=array.dtype.name, shape=array.shape, kind=tensor_kind))


def flatten_tree(
    node: Node, value: Any, name: str, tensors: list[Array], ranged: list[float]
) -> None:
    """Append the leaves of `value` to `tensors` and `ranged`, in the order of the layout `node`.

    Raises:
        LayoutMismatchError: `value` does not match `node`.
    """
    match node.WhichOneof("kind"):
        case "tensor":
            tensors.append(_cast_to_layout(node.tensor, value, name))
        case "range":
            ranged.append(check_range(node.range, value, name))
        case "constant":
            approved = decode_scalar(node.constant)
            actual = decode_scalar(_encode_scalar(value, name))
            if actual != approved and repr(actual) != repr(approved):  # NaN differs from itself
                raise LayoutMismatchError(
                    name,
                    f"is {actual!r}, but the request fixes it at {approved!r}. To vary a number, "
                    "annotate it with datasite.Range and submit again.",
                )
        case _:
            children = get_children(node)
            _check_keys(node.branch.kind, [key for key, _ in children], value, name)
            for key, child in children:
                flatten_tree(child, value[key], _format_child_name(name, key), tensors, ranged)


def build_tree(node: Node, tensors: Iterator[Array], ranged: Iterator[float]) -> Any:
    """Invert `flatten_tree`, restoring the type that each leaf had in the example."""
    match node.WhichOneof("kind"):
        case "tensor":
            return _from_array(next(tensors), node.tensor.kind)
        case "range":
            return int(next(ranged)) if node.range.whole else next(ranged)
        case "constant":
            return decode_scalar(node.constant)
    items = {key: build_tree(child, tensors, ranged) for key, child in get_children(node)}
    if node.branch.kind == Branch.DICT:
        return items
    return list(items.values()) if node.branch.kind == Branch.LIST else tuple(items.values())


def get_children(node: Node) -> list[tuple[PlainValue, Node]]:
    branch = node.branch
    return list(zip(_get_keys(branch, len(branch.children)), branch.children, strict=True))


def iter_leaves(node: Node, name: str) -> Iterator[tuple[str, Node]]:
    """Yield the name and node of each leaf. Reject layouts that `infer_layout` cannot produce."""
    character_count = 0
    for index, (path, descendant) in enumerate(_iter_nodes(node, name, 0)):
        character_count += len(path)
        if index >= MAX_NODES or character_count > MAX_ALL_NAMES_CHARACTERS:
            raise _make_size_error()
        if len(path) > MAX_NAME_CHARACTERS:
            raise InvalidMessageError(
                f"A name in a layout is over {MAX_NAME_CHARACTERS:,} characters."
            )
        if not descendant.HasField("branch"):
            _check_leaf(descendant, path)
            yield path, descendant


def _iter_nodes(node: Node, name: str, depth: int) -> Iterator[tuple[str, Node]]:
    if depth > MAX_DEPTH:
        raise InvalidMessageError(f"A layout is nested more than {MAX_DEPTH} deep. Flatten it.")
    yield name, node
    if not node.HasField("branch"):
        return
    branch, length = node.branch, len(node.branch.children)
    if length > MAX_NODES:
        raise _make_size_error()
    if (
        branch.kind not in (Branch.DICT, Branch.LIST, Branch.TUPLE)
        or len(branch.keys) != (length if branch.kind == Branch.DICT else 0)
        or len({key for key in _get_keys(branch, length) if key == key}) != length  # excludes NaN
    ):
        raise InvalidMessageError("A layout's keys do not match its values.")
    for key, child in get_children(node):
        yield from _iter_nodes(child, _format_child_name(name, key), depth + 1)


def _make_size_error() -> InvalidMessageError:
    return InvalidMessageError(
        "A layout has too many entries, or its names are too long. Stack the entries into arrays."
    )


def _check_leaf(leaf: Node, name: str) -> None:
    match leaf.WhichOneof("kind"):
        case None:
            raise InvalidMessageError("A layout is incomplete.")
        case "tensor":
            check_shape(leaf.tensor.shape)
            kinds = [Tensor.NUMPY, Tensor.TORCH]
            kinds += [] if leaf.tensor.shape else [Tensor.NUMPY_SCALAR, Tensor.NUMBER]
            if leaf.tensor.dtype not in DTYPES or leaf.tensor.kind not in kinds:
                raise InvalidMessageError("A layout holds a kind of tensor that is not supported.")
        case "range":
            try:
                check_range(leaf.range, leaf.range.example, f"The example of {escape_text(name)}")
            except LayoutMismatchError as error:
                raise InvalidMessageError(str(error)) from None


def check_shape(shape: Any) -> None:
    if len(shape) > MAX_DIMENSIONS or math.prod(max(length, 1) for length in shape) > MAX_SIZE:
        raise InvalidMessageError(f"A shape has over {MAX_DIMENSIONS} dimensions or 2^36 values.")


def check_range(allowed: Range, value: Any, name: str) -> float:
    if isinstance(value, int | np.integer) and abs(int(value)) > 2**53:  # sent as a float64
        raise LayoutMismatchError(
            name, "is an integer above 2^53, and would lose digits. Use a smaller value."
        )
    if not (
        isinstance(value, int | float | np.integer | np.floating)
        and allowed.low <= value <= allowed.high
        and (not allowed.whole or float(value).is_integer())
    ):
        raise LayoutMismatchError(
            name, f"is {value!r}, but the request allows {format_range(allowed)}."
        )
    return float(value)


def format_range(allowed: Range) -> str:
    kind = "integer" if allowed.whole else "number"
    return f"any {kind} from {allowed.low:.15g} to {allowed.high:.15g}"


def decode_scalar(scalar: Scalar) -> PlainValue:
    field = scalar.WhichOneof("value")
    return None if field is None else getattr(scalar, field)


def _encode_scalar(value: Any, name: str) -> Scalar:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None:
        return Scalar()
    if isinstance(value, str) and _SURROGATE.search(value):
        raise LayoutMismatchError(
            name, "is not valid Unicode. Decode it with the correct encoding."
        )
    for kind, field in _SCALAR_FIELDS.items():
        if isinstance(value, kind) and not (isinstance(value, int) and abs(value) >= 2**63):
            return Scalar(**{field: value})  # type: ignore[arg-type]
    raise LayoutMismatchError(
        name, f"is a {type(value).__name__}. Use a str, None or a 64-bit number."
    )


def _get_keys(branch: Branch, length: int) -> list[PlainValue]:
    if branch.kind == Branch.DICT:
        return [decode_scalar(key) for key in branch.keys]
    return [*range(length)]


def _format_child_name(name: str, key: PlainValue) -> str:
    return f"{name}[{key!r}]" if name else str(key)


def _check_keys(kind: Branch.Kind.ValueType, keys: list[PlainValue], value: Any, name: str) -> None:
    if kind != Branch.DICT:
        if not isinstance(value, list | tuple) or len(value) != len(keys):
            raise LayoutMismatchError(name, f"should be a list or tuple of {len(keys)}.")
        return
    if not isinstance(value, Mapping):
        raise LayoutMismatchError(name, f"is a {type(value).__name__}, but the request has a dict.")
    for key in keys:
        if key not in value:
            path = _format_child_name(name, key)
            raise LayoutMismatchError(path, "is missing, but the request has it.")
    if len(value) != len(keys):
        extra = format_list(repr(key) for key in value.keys() - set(keys))
        raise LayoutMismatchError(name or "The call", f"has {extra}, which the request does not.")


def _cast_to_layout(tensor: Tensor, value: Any, name: str) -> Array:
    array, _ = _to_array(value, name)
    shape, dtype = tuple(tensor.shape), DTYPES[tensor.dtype]
    if array.shape != shape:
        raise LayoutMismatchError(name, f"has shape {array.shape}, but the request has {shape}.")
    if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "safe"):
        raise LayoutMismatchError(name, f"has dtype {array.dtype}, but the request has {dtype}.")
    return np.asarray(array, dtype, order="C")


def _to_array(value: Any, name: str) -> tuple[Array, Tensor.Kind.ValueType]:
    array = None
    if "torch" in sys.modules and isinstance(value, torch.Tensor):
        kind = Tensor.TORCH
        value = value if value.layout is torch.strided else value.to_dense()
        if value.dtype is torch.bfloat16:  # NumPy supports it only through ml_dtypes
            array = value.detach().cpu().view(torch.int16).numpy().view(DTYPES["bfloat16"])
        elif _is_supported(value.dtype):
            array = value.numpy(force=True)
    elif isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
        kind = Tensor.NUMPY if isinstance(value, np.ndarray) else Tensor.NUMPY_SCALAR
        array = np.asarray(value)
    elif isinstance(value, int | float):
        kind, array = Tensor.NUMBER, np.asarray(value)
    if array is None or not _is_supported(array.dtype):
        dtype_suffix = f" of {value.dtype}" if hasattr(value, "dtype") else ""
        hint = " Call .to_numpy() on it." if hasattr(value, "to_numpy") else ""
        raise LayoutMismatchError(
            name,
            f"is a {type(value).__name__}{dtype_suffix}. Use a NumPy array, a torch tensor or a "
            f"number, with real values of up to 64 bits.{hint}",
        )
    return array, kind


@functools.cache
def _is_supported(dtype: Any) -> bool:
    return getattr(dtype, "name", str(dtype)).removeprefix("torch.") in DTYPES


def _from_array(array: Array, kind: Tensor.Kind.ValueType) -> Any:
    if kind == Tensor.TORCH:
        if array.dtype.kind == "V":  # bfloat16, the only dtype that is not built into NumPy
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if kind == Tensor.NUMPY:
        return array
    return array[()] if kind == Tensor.NUMPY_SCALAR else array.item()
