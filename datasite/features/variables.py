"""Variables, which are columns as a plan encodes them, and their slots.

A slot is a separately scaled component: a number has one, a category has one per level, and an
image has one per channel.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from datasite.core.structs import FrozenStruct

MAX_LEVELS = 1000
OTHER = "(other)"


class Variable(FrozenStruct, frozen=True):
    name: str
    kind: Literal["number", "date", "category"] = "number"
    # Any other value of a category counts as one more level.
    levels: Annotated[tuple[str | float, ...], Meta(max_length=MAX_LEVELS)] = ()
    shape: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    # Whether an extra slot indicates a missing value.
    has_missing_indicator: bool = msgspec.field(default=False, name="marks_gaps")

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] <= 4 < self.shape[0]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape with its channels first."""
        if self.channels_last:
            return self.shape[2], *self.shape[:2]
        return (1, *self.shape) if len(self.shape) == 2 else self.shape

    @property
    def slot_count(self) -> int:
        """The number of separately scaled components: levels, channels or elements."""
        if self.is_image:
            return self.image_shape[0]
        value_slots = len(self.levels) + 1 if self.kind == "category" else math.prod(self.shape)
        return value_slots + self.has_missing_indicator


Features = Annotated[tuple[Variable, ...], Meta(min_length=1)]


def get_labels(variable: Variable) -> list[str | float]:
    """Return the levels for display, with integral floats as integers: 3, not 3.0."""
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in variable.levels]


def get_level_names(variable: Variable) -> list[str]:
    return [*map(str, get_labels(variable)), OTHER]


def count_slots(variables: Iterable[Variable]) -> int:
    return sum(variable.slot_count for variable in variables)


def iter_slot_slices(variables: Iterable[Variable]) -> Iterator[tuple[Variable, slice]]:
    """Yield each variable with its slice of the concatenated slots."""
    end = 0
    for variable in variables:
        start, end = end, end + variable.slot_count
        yield variable, slice(start, end)


def get_input_shape(variables: Sequence[Variable]) -> tuple[int, ...]:
    if len(variables) == 1 and variables[0].is_image:
        return variables[0].image_shape
    return (count_slots(variables),)
