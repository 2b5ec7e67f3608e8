"""Aggregation strategies, which combine the sites' models into the next global model."""

from datasite.core.structs import Fraction, NonNegative, Positive, TaggedStruct


class FedAvg(TaggedStruct, frozen=True):
    """Federated averaging: the mean of the sites' models, weighted by their row counts."""


class FedProx(TaggedStruct, frozen=True):
    """FedAvg with a proximal term that penalises each site's distance from the global model.

    Attributes:
        mu: The coefficient of the proximal term.
    """

    mu: NonNegative = 0.01


class FedAvgM(TaggedStruct, frozen=True):
    """The coordinator applies the sites' mean update with momentum.

    Attributes:
        momentum: The momentum coefficient.
        learning_rate: The coordinator's learning rate.
    """

    momentum: Fraction = 0.6
    learning_rate: Positive = 1.0


class FedAdam(TaggedStruct, frozen=True):
    """The coordinator applies the sites' mean update with Adam.

    Attributes:
        learning_rate: The coordinator's learning rate.
    """

    learning_rate: Positive = 0.02


class Scaffold(TaggedStruct, frozen=True):
    """Each site corrects its gradients by the pooled mean gradient minus its own."""


Strategy = FedAvg | FedProx | FedAvgM | FedAdam | Scaffold
