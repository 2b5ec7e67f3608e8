"""Serialises a job's constants as readable Python expressions that reconstruct them."""

import dataclasses
import enum
import math
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

LITERAL_TYPES = (type(None), bool, int, float, str, bytes, range, slice)
_MAX_ARRAY_VALUES = 10_000


class NotSerializableError(Exception):
    """A value has no representation as source code."""


def format_expression(value: Any, get_name: Callable[[Any], str]) -> str:
    """Return an expression for `value`. `get_name` names a module, class or function in it."""

    def format_item(item: Any) -> str:
        return format_expression(item, get_name)

    value_type = type(value)
    if value_type is float and not math.isfinite(value):
        return f"float('{value}')"
    if value_type in LITERAL_TYPES:
        return repr(value)
    if value_type is dict:
        entries = (f"{format_item(key)}: {format_item(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if value_type is frozendict:
        return f"frozendict({format_item(dict(value))})"
    if value_type is list:
        return f"[{', '.join(map(format_item, value))}]"
    if value_type is tuple:
        return f"({', '.join(map(format_item, value))}{',' * (len(value) == 1)})"
    if value_type in (set, frozenset):
        return f"{value_type.__name__}([{', '.join(sorted(map(format_item, value)))}])"
    if isinstance(value, enum.Enum):
        return f"{get_name(value_type)}[{value.name!r}]"
    if isinstance(value, re.Pattern):
        return f"{get_name(re)}.compile({value.pattern!r}, {value.flags})"
    if isinstance(value, np.dtype):
        return f"{get_name(np)}.dtype({value.str!r})"
    if (value_type is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
        array = f"{get_name(np)}.array({format_item(_get_elements(value))}, '{value.dtype}')"
        return array if value_type is np.ndarray else f"{array}[()]"
    if torch := sys.modules.get("torch"):
        if value_type is torch.device:
            return f"{get_name(torch)}.device('{value}')"
        if value_type is torch.Tensor:
            elements = format_item(_get_elements(value))
            return f"{get_name(torch)}.tensor({elements}, dtype={value.dtype})"
    if fields := _get_record_fields(value):
        type_name = get_name(value_type)
        return f"{type_name}({', '.join(f'{k}={format_item(v)}' for k, v in fields.items())})"
    return get_name(value)


def _get_elements(tensor: Any) -> Any:
    if not 0 < math.prod(tensor.shape) <= _MAX_ARRAY_VALUES:
        raise NotSerializableError
    return tensor.tolist()


def _get_record_fields(item: Any) -> dict[str, Any]:
    """Return the keyword arguments that reconstruct a simple record, or else an empty dict."""
    if isinstance(item, SimpleNamespace):
        return vars(item)
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        return dict(item._asdict())
    if dataclasses.is_dataclass(item) and not hasattr(item, "__post_init__"):
        fields = [] if isinstance(item, type) else dataclasses.fields(item)
        if all(field.init for field in fields):
            return {field.name: getattr(item, field.name) for field in fields}
    return {}
