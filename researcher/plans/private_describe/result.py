"""The result of `Describe` with differential privacy."""

from dataclasses import dataclass

from datasite.plans.private_describe.spec import PrivateDescribeSpec
from datasite.privacy.spec import Privacy
from researcher.plans.describe.result import DescribeResult
from researcher.plans.privacy import build_privacy_section
from researcher.reporting.result import Section


@dataclass(frozen=True, eq=False, repr=False)
class PrivateDescribeResult(DescribeResult):
    """A `DescribeResult` in which every statistic includes noise, and each person counts once.

    `table` also has `noise`, the standard deviation of the noise in the mean, and the clipping
    bounds `low` and `high`.

    Attributes:
        spec: The spec that the owners approved.
        count_noise: The standard deviation of the noise in a count.
    """

    spec: PrivateDescribeSpec
    count_noise: float

    @property
    def privacy(self) -> Privacy:
        """The privacy cost of the study at each site."""
        return self.spec.privacy

    def build_sections(self) -> list[Section]:
        method = Section("Method", facts=self.spec.describe())
        return [method, *super().build_sections(), build_privacy_section(self.privacy)]

    @property
    def _note(self) -> str:
        return (
            f"Each person counts once. The noise has standard deviation {self.count_noise:.2g} "
            "in a count, and `noise` in a mean. Values were clipped to [low, high]. A dash "
            "marks a statistic that does not apply, or cannot be distinguished from noise."
        )
