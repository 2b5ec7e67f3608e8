"""Model specs: the architecture, variables and uncertainty method of a model."""

from typing import Annotated

from msgspec import Meta

from datasite.core.structs import Fraction, FrozenStruct, TaggedStruct
from datasite.features.variables import Features, Variable, get_input_shape
from datasite.models.methods import Method, UncertaintyMethod

Widths = Annotated[tuple[Annotated[int, Meta(ge=1, le=65_536)], ...], Meta(max_length=64)]


class Linear(TaggedStruct, frozen=True):
    """One linear layer."""


class MLP(TaggedStruct, frozen=True):
    """A multilayer perceptron with ReLU activations.

    Attributes:
        hidden: The width of each hidden layer.
        dropout: The dropout rate after each hidden layer.
    """

    hidden: Widths = (64, 64)
    dropout: Fraction = 0.1


class CNN(TaggedStruct, frozen=True):
    """3 x 3 convolutions, each with ReLU and 2 x 2 max pooling, then fully connected layers.

    Attributes:
        channels: The number of output channels of each convolution.
        hidden: The width of each fully connected hidden layer.
        dropout: The dropout rate after each convolution and hidden layer.
    """

    channels: Widths = (16, 32)
    hidden: Widths = (128,)
    dropout: Fraction = 0.0


class Custom(TaggedStruct, frozen=True):
    """The researcher's own class, by its name in the request's source."""

    name: Annotated[str, Meta(pattern=r"^\w{1,200}\Z")]


Architecture = Linear | MLP | CNN | Custom


class ModelSpec(FrozenStruct, frozen=True):
    """Everything needed to build a model and encode its inputs, except weights and scaling."""

    features: Features
    target: Variable
    model: Architecture
    method: Method

    @property
    def uncertainty(self) -> UncertaintyMethod:
        """`method`, or the deterministic default if that is None."""
        return self.method or UncertaintyMethod()

    @property
    def member_method(self) -> UncertaintyMethod:
        return self.uncertainty.member_method

    @property
    def input_shape(self) -> tuple[int, ...]:
        return get_input_shape(self.features)

    @property
    def output_count(self) -> int:
        """One output suffices for two classes, as for a regression."""
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def classes(self) -> tuple[str | float, ...]:
        """Empty for a regression."""
        return self.target.levels

    @property
    def variables(self) -> tuple[Variable, ...]:
        return *self.features, self.target
