"""Runs rounds at real sites through the coordinator, and reports which sites are pending."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datasite.core import tensor_trees
from datasite.request.document import Request
from datasite_crypto import Array
from researcher.coordinator import event_loop
from researcher.coordinator.rounds import Coordinator, RoundCall
from researcher.plans.run import Total
from researcher.reporting.progress import Progress

QUIET_SECONDS = 10  # delay before a round without a progress bar reports pending sites


@dataclass
class GrpcBackend:
    """Runs the rounds of one `Study.run` or `Study.round` call, each within `timeout` seconds."""

    request: Request
    coordinator: Coordinator
    timeout: float | None
    progress: Progress
    before_first_round: Callable[[], object] | None = None

    def run_round(
        self, step: str, number: int, arguments: Mapping[str, Any], sites: Sequence[str] | None
    ) -> Total:
        if self.before_first_round:
            self.before_first_round()
            self.before_first_round = None
        step_index = [declared_step.name for declared_step in self.request.steps].index(step)
        self.coordinator.next_rounds[step_index] = number
        return self.run_next_round(step_index, arguments, sites, quiet_seconds=0)

    def run_next_round(
        self,
        step_index: int,
        arguments: Mapping[str, Any],
        sites: Sequence[str] | None,
        quiet_seconds: float,
    ) -> Total:
        """Run the step's next round. Slow sites are reported only after `quiet_seconds`."""
        tensors: list[Array] = []
        ranged_values: list[float] = []
        layout = self.request.steps[step_index].message.arguments
        tensor_trees.flatten_tree(layout, arguments, "", tensors, ranged_values)
        readiness = self.coordinator.readiness

        def report_progress(waited_seconds: float) -> None:
            self._print_notices()
            pending_sites = readiness.format_pending_sites()
            explanation = readiness.quorum_explanation
            if readiness.is_stalled and explanation and waited_seconds == QUIET_SECONDS:
                self.progress.print_notice(f"Waiting for {pending_sites}.{explanation}")
            if waited_seconds >= quiet_seconds or readiness.is_stalled:
                self.progress.show_waiting(pending_sites)

        call = RoundCall(step_index, tensors, ranged_values, sites)
        try:
            coroutine = self.coordinator.run_round(call, self.timeout)
            return event_loop.run_blocking(coroutine, report_progress)
        finally:
            self._print_notices()

    def _print_notices(self) -> None:
        while self.coordinator.notices:
            self.progress.print_notice(self.coordinator.notices.popleft())
