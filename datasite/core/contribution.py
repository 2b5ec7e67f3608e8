"""The return type of a job, and the annotation for arguments that vary between rounds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Contribution:
    """One site's input to the secure aggregation of a round.

    `mean` and `sum` are each a NumPy array, a torch tensor, a number, or nested dicts, lists and
    tuples of those.

    Attributes:
        mean: Values to average over the sites, weighted by `weight`.
        weight: This site's weight in the mean, such as its row count.
        sum: Values to add over the sites.
    """

    mean: Any = field(default_factory=dict)
    weight: float = 1
    sum: Any = field(default_factory=dict)


@dataclass(frozen=True)
class Range:
    """Annotation that allows a numeric job argument to vary between rounds.

    For example, `lr: Annotated[float, Range(0, 1)]`.

    Attributes:
        low: Inclusive lower bound.
        high: Inclusive upper bound.
    """

    low: float
    high: float
