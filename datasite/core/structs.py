"""Base classes and constrained numeric types for plan specs."""

from typing import Annotated

import msgspec
from msgspec import Meta

Fraction = Annotated[float, Meta(ge=0, lt=1)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]


class FrozenStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable struct. Decoding rejects unknown fields, which an owner could not review."""


class TaggedStruct(FrozenStruct, frozen=True, tag=True):
    """A member of a tagged union. The tag is the class name."""
