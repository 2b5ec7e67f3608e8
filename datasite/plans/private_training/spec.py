"""The spec of `Training` with differential privacy."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta

from datasite.core.errors import list_violations
from datasite.models.spec import CNN
from datasite.plans.private_spec import PrivateSpecMixin
from datasite.plans.training.spec import TrainingSpec
from datasite.plans.training.strategies import Scaffold
from datasite.privacy.spec import REPEAT_COUNT, Bins, Bounds, Privacy, Retries


class PrivateTrainingSpec(PrivateSpecMixin, TrainingSpec, frozen=True, tag="PrivateTrain"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "noisy_moments": "counts, sums and sums of squares, with noise",
        "noisy_train": "the model, trained on clipped gradients with noise",
        "noisy_score": "counts and errors of the predictions, with noise",
    }

    privacy: Privacy
    bounds: Bounds
    bins: Bins
    retries: Retries
    sample_rate: Annotated[float, Meta(ge=1e-6, le=1)]

    @property
    def rounds_per_step(self) -> dict[str, int]:
        rounds = {"noisy_moments": math.ceil(self.rounds / 8), "noisy_train": self.rounds}
        return rounds | ({"noisy_score": REPEAT_COUNT} if self.test_share else {})

    @property
    def batches_per_round(self) -> int:
        """How many batches a round samples."""
        return max(1, round(self.epochs / self.sample_rate))

    @property
    def is_well_formed(self) -> bool:
        features, target = self.model_spec.features, self.model_spec.target
        images = [feature for feature in features if feature.is_image]
        return (
            not (target.shape or target.has_missing_indicator)
            and (len(target.levels) > 1 if target.kind == "category" else not target.levels)
            and not (images and (len(features) > 1 or images[0].has_missing_indicator))
            and (
                not isinstance(self.model_spec.model, CNN)
                or (bool(images) and len(images[0].image_shape) == 3)
            )
        )

    def find_uncovered_options(self) -> list[str]:
        method = self.model_spec.member_method
        rules = {
            "Privacy does not cover a custom model class: its code could mix people's rows, or "
            "read them. Pass model='linear', 'mlp' or 'cnn'.": not self.custom_model,
            f"Privacy does not cover {type(method).__name__}: {method.PRIVACY_BLOCKER}. Use "
            "MCDropout or Ensemble.": not method.PRIVACY_BLOCKER,
            "Privacy does not cover Scaffold: its gradients would be released without noise. "
            "Omit `strategy`.": not isinstance(self.strategy, Scaffold),
            "Privacy does not cover per_site: those counts would be released without noise. "
            "Omit `per_site`.": not self.per_site,
            "With privacy, sites train by SGD. For Adam, pass strategy=FedAdam() instead of "
            "optimizer='adam'.": self.optimizer == "sgd",
        }
        return super().find_uncovered_options() + list_violations(rules)

    def describe_batches(self) -> str:
        sample = "all" if self.sample_rate == 1 else f"a random {100 * self.sample_rate:.3g}%"
        return (
            f"{sample} of the {'people' if self.person else 'rows'} in each batch, each one's "
            f"gradient clipped to length {self.privacy.clip:g}"
        )
