"""The spec of `Describe` with differential privacy."""

from collections.abc import Mapping
from typing import ClassVar

from datasite.plans.describe.spec import DescribeSpec
from datasite.plans.private_spec import PrivateSpecMixin
from datasite.privacy.spec import REPEAT_COUNT, Bins, Bounds, Privacy, Retries


class PrivateDescribeSpec(PrivateSpecMixin, DescribeSpec, frozen=True, tag="PrivateSummarise"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "noisy_figures": "counts, sums and histograms, with noise"
    }
    CAVEAT: ClassVar[str] = ""

    privacy: Privacy
    bounds: Bounds
    bins: Bins
    retries: Retries

    @property
    def rounds_per_step(self) -> dict[str, int]:
        return {"noisy_figures": REPEAT_COUNT}

    @property
    def is_well_formed(self) -> bool:
        return not any(variable.shape for variable in self.variables)
