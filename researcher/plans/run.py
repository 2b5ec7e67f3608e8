"""The state of a running plan. Every round's result is checkpointed, so a run can resume."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from datasite.core.text import format_list
from datasite.request.document import Request
from datasite_crypto import Array
from researcher.reporting.progress import Progress


@dataclass(frozen=True)
class Total:
    """A round's result over all sites, with the same structure as the job's `Contribution`.

    Attributes:
        mean: The weighted mean of the sites' `mean` values.
        sum: The sum of the sites' `sum` values.
        weight: The sum of the sites' weights.
        per_site: For each name in the request's `per_site`, each site's counts, or None if the
            site withheld them.
        sites: The sites that took part in the round.
    """

    mean: Any
    sum: Any
    weight: float
    per_site: dict[str, dict[str, Array | None]] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StepSpec:
    """One step of a plan: example arguments, its maximum rounds, and its per-site outputs."""

    example: dict[str, Any]
    rounds: int = 1
    per_site: Sequence[str] = ()


class RoundBackend(Protocol):
    """Where a plan's rounds run. The implementations are in `researcher.backends`."""

    def run_round(
        self, step: str, number: int, arguments: Mapping[str, Any], sites: Sequence[str] | None, /
    ) -> Total:
        """Run round `number` of `step`, at exactly `sites` unless that is None."""


@dataclass
class PlanRun:
    """What a driver needs to run a plan: the backend, the checkpoint state and the progress bar."""

    backend: RoundBackend
    roster: list[str]
    study_facts: dict[str, str]  # study metadata, for the report
    arguments: Mapping[str, Any]
    progress: Progress
    callback: Callable[[dict[str, float]], object] | None = None
    state: dict[str, Any] = field(default_factory=dict)
    save: Callable[[], object] = lambda: None
    sites: list[str] | None = None  # the sites that the next `run_step` must use; None for any
    _round_counts: Counter[str] = field(default_factory=Counter)

    def run_step(self, step: str, **arguments: Any) -> Total:
        """Run the step's next round, unless its result is already in the checkpoint.

        Results depend on each other, so all must come from the same sites until `reset_sites`.
        """
        self._round_counts[step] += 1
        number = self._round_counts[step]
        name = f"{step} {number}"
        if name not in self.state:
            self.state[name] = vars(self.backend.run_round(step, number, arguments, self.sites))
            self.save()
        total = Total(**self.state[name])
        self._pin_sites(step, total.sites)
        return total

    def checkpoint_summary(self, step: str, summary: Any) -> None:
        """Replace the step's results so far with `summary` in the checkpoint state.

        Every later round rewrites the checkpoint, so it should stay small.
        """
        count = number = self._round_counts[step]
        while self.state.pop(f"{step} {number}", None):
            number -= 1
        self.state[f"made of {step}"] = {"value": summary, "asked": count, "sites": self.sites}

    def load_summary(self, step: str) -> Any:
        """Return the step's last checkpointed summary, or None, and resume the step after it."""
        if not (entry := self.state.get(f"made of {step}")):
            return None
        self._round_counts[step] = entry["asked"]
        self._pin_sites(step, entry["sites"])
        return entry["value"]

    def _pin_sites(self, step: str, sites: list[str]) -> None:
        self.sites = sites
        if absent := [site for site in self.roster if site not in sites]:
            self.study_facts[f"Not in {step}"] = format_list(absent, None)

    def reset_sites(self) -> None:
        """Allow the next step to run at a different set of sites."""
        self.sites = None


def describe_study(request: Request) -> dict[str, str]:
    """Return the study metadata that heads a report."""
    return {
        "Purpose": request.message.purpose,
        "Request": request.id,
        "Dataset": request.message.dataset,
        "Sites": format_list(request.sites, None),
    }
