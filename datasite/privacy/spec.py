"""The privacy parameters that a spec carries."""

from typing import Annotated

from msgspec import Meta

from datasite.core.structs import FrozenStruct

Limit = Annotated[float, Meta(ge=-1e100, le=1e100)]
Bounds = tuple[tuple[Limit, Limit], ...]  # for each variable, in order
Bins = Annotated[int, Meta(ge=2, le=1024)]
Retries = Annotated[int, Meta(ge=0, le=1000)]
# A statistic is averaged over this many rounds, so a retry costs a small fraction of the budget.
REPEAT_COUNT = 24


class Privacy(FrozenStruct, frozen=True):
    """An (epsilon, delta) differential privacy guarantee for everything that a study releases.

    Attributes:
        epsilon: The privacy loss bound, 0.05 to 100, over all rounds and retries.
        delta: The failure probability, 1e-10 to 1e-3. Keep it well below 1 / people.
        clip: The L2 norm to which each person's gradient is clipped in training.
    """

    epsilon: Annotated[float, Meta(ge=0.05, le=100)]
    delta: Annotated[float, Meta(ge=1e-10, le=1e-3)] = 1e-6
    clip: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
