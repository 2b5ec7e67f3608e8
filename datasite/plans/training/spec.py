"""The spec of `Training`."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from datasite.core.structs import Fraction, NonNegative, Positive
from datasite.core.text import format_count
from datasite.features.variables import Variable
from datasite.models.spec import Custom, ModelSpec
from datasite.plans.base import PlanSpec
from datasite.plans.training.strategies import Strategy
from datasite.plans.wording import describe_model, describe_struct

MAX_ROUNDS = 100_000
_DRY_RUN_EPOCHS = 0.1


class TrainingSpec(PlanSpec, frozen=True, tag="Train"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "moments": "counts, sums and sums of squares",
        "gradient": "the model's mean gradient",
        "train": "the trained model, and its scores",
        "posterior": "sums from which the model's uncertainty follows",
        "score": "counts of right and wrong predictions, by their confidence",
    }

    model_spec: ModelSpec = msgspec.field(name="blueprint")
    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)]
    epochs: Annotated[float, Meta(gt=0, le=10_000)]
    batch_size: Annotated[int, Meta(ge=1)] | None
    optimizer: Literal["adam", "sgd"]
    learning_rate: Positive
    schedule: Literal["cosine", "constant"]
    weight_decay: NonNegative | None
    strategy: Strategy
    test_share: Fraction
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    per_site: bool

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.model_spec.variables

    def get_schedule_factor(self, round_number: int) -> float:
        """Return the multiplier of the learning rate in `round_number`, which counts from 1."""
        cosine = (1 + math.cos(math.pi * (round_number - 1) / self.rounds)) / 2
        return cosine if self.schedule == "cosine" else 1.0

    @property
    def custom_model(self) -> Custom | None:
        return self.model_spec.model if isinstance(self.model_spec.model, Custom) else None

    def shorten_for_dry_run(self) -> Self:
        return msgspec.structs.replace(self, epochs=min(self.epochs, _DRY_RUN_EPOCHS))

    def describe(self) -> dict[str, str]:
        unit = f"people, by {self.person}" if self.person else "rows"
        decay = "to suit the rows" if self.weight_decay is None else f"{self.weight_decay:g}"
        epochs = f"{self.epochs:g} epoch{'s' * (self.epochs != 1)}"
        training = (
            f"{format_count(self.rounds, 'round')} of {epochs}, "
            f"by {describe_struct(self.strategy)}. {'Adam' if self.optimizer == 'adam' else 'SGD'} "
            f"with learning rate {self.learning_rate:g} ({self.schedule}), "
            f"{self.describe_batches()}, weight decay {decay}, seed {self.seed}."
        )
        return describe_model("Train a model to predict", self.model_spec) | {
            "Training": training,
            "Held out": f"{100 * self.test_share:g}% of each site's {unit}.",
        }

    def describe_batches(self) -> str:
        return f"batches of {self.batch_size:,}" if self.batch_size else "batches to suit each site"
