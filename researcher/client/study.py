"""The researcher's handle on a submitted request: its status, rounds and checkpoint."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, cast

from datasite.core import tensor_trees
from datasite.core.errors import DatasiteError
from datasite.core.text import escape_text, format_count, format_list
from datasite.request.document import Request
from datasite.request.status import RUNNABLE, Status
from datasite_proto.v1.site_pb2 import RequestId, RequestStatus
from researcher.backends.grpc import QUIET_SECONDS, GrpcBackend
from researcher.client import checkpoints, credentials, study_records
from researcher.client.datasets import NameMapping
from researcher.client.status import LOST, REFUSED, UNREACHABLE, SiteStatus
from researcher.coordinator import event_loop
from researcher.coordinator.approvals import Approvals
from researcher.coordinator.connection import Connection
from researcher.coordinator.readiness import READY_TIMEOUT_SECONDS
from researcher.coordinator.rounds import Coordinator
from researcher.errors import StudyError, UnreachableError, public_api
from researcher.plans.base import get_driver
from researcher.plans.run import PlanRun, Total, describe_study
from researcher.reporting.progress import Progress

TEMPORARY_HOME_MARKER = ".temporary"  # marks a home that is deleted when its process exits
_MAX_POLL_SECONDS = 5
_MIN_CALL_TIMEOUT_SECONDS = 2
_UNDECIDED = {Status.PENDING, UNREACHABLE}


class Study[ResultType]:
    """A submitted request, as returned by `Sites.submit` and `Sites.study`.

    Call `run` for a built-in plan, or `round` once per round for a custom job.

    Attributes:
        id: The hash of the request, in hexadecimal.
        sites: The site names in the roster.
        purpose: The purpose stated to the owners.
        source: The source code that owners review and sites run.
    """

    def __init__(
        self,
        request: Request,
        connections: Mapping[str, Connection],
        home: Path,
        run_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.request = request
        self.id, self.sites = request.id, request.sites
        self.purpose, self.source = request.message.purpose, request.message.source
        self._connections = {name: connections[name] for name in request.sites}
        self._home = home
        self._record = study_records.load_or_create(home, request)
        self._save_record()
        self._approvals = Approvals(request, self._record.approvals, self._save_record)
        self._coordinator = Coordinator(request, self._connections, self._approvals)
        self._checkpoint_path = home / "studies" / f"{self.id}.safetensors"
        self._run_arguments = dict(run_arguments or {})

    @public_api
    def status(self) -> NameMapping[SiteStatus]:
        """Fetch the request's status from each site, and return it by site name."""
        return self._fetch_statuses(None)

    def _fetch_statuses(self, timeout: float | None) -> NameMapping[SiteStatus]:
        responses = self._call_sites("GetStatus", self.sites, timeout)
        approvals = {n: r.approval for n, r in responses.items() if isinstance(r, RequestStatus)}
        self._approvals.add(approvals)
        statuses = {site: SiteStatus.from_response(site, r) for site, r in responses.items()}
        return NameMapping(statuses, "The study has no site")

    def _call_sites(
        self, method: str, sites: Sequence[str], timeout: float | None
    ) -> dict[str, RequestStatus | DatasiteError]:
        request_id = RequestId(id=self.id)
        calls = {site: self._connections[site].call_unary(method, request_id) for site in sites}
        return event_loop.run_blocking(event_loop.gather_outcomes(calls, timeout))

    def _save_record(self) -> None:
        study_records.save(self._home, self.request, self._record)

    @public_api
    def wait_for_approval(self, timeout: float | None = None) -> None:
        """Block until the owners have approved the request.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Raises:
            StudyError: The request can no longer run, or `timeout` has elapsed.
        """
        start_time, reported, min_count = time.monotonic(), "", self.request.min_site_count
        max_call_timeout = max(_parse_timeout(timeout), _MIN_CALL_TIMEOUT_SECONDS)
        while True:
            call_timeout = READY_TIMEOUT_SECONDS + time.monotonic() - start_time
            statuses = self._fetch_statuses(min(call_timeout, max_call_timeout))
            not_runnable = [site for site in statuses.values() if site.status not in RUNNABLE]
            rejected = [site for site in not_runnable if site.status not in _UNDECIDED]
            has_run = any(site.rounds_answered for site in statuses.values())
            blocked = any(self._approvals.is_required(s.site, has_run) for s in rejected)
            if blocked or len(self.sites) - len(rejected) < min_count:
                reasons = "; ".join(map(repr, rejected))
                raise StudyError(
                    f"Request {self.request.short_id} will not run. {reasons}. "
                    "Submit it again, with any change that an owner asks for."
                )
            pending = any(site.status == Status.PENDING for site in not_runnable)
            unconfirmed = any(site.site not in self._approvals for site in not_runnable)
            if not unconfirmed and len(self.sites) - len(not_runnable) >= min_count:
                return
            not_runnable = [site for site in not_runnable if site not in rejected]
            site_list = format_list(
                s.site + " (unreachable)" * (s.status == UNREACHABLE) for s in not_runnable
            )
            elapsed = time.monotonic() - start_time
            if timeout is not None and elapsed >= timeout:
                advice = "run `datasite review`" if pending else "start their daemons"
                raise StudyError(
                    f"Request {self.request.short_id} still waits for {site_list}. "
                    f"Ask those owners to {advice}."
                )
            if site_list != reported:
                Progress().print_notice(f"Request {self.request.short_id} waits for {site_list}.")
                reported = site_list
            time.sleep(min(0.1 + elapsed / 20, _MAX_POLL_SECONDS))

    @public_api
    def round(self, /, **arguments: Any) -> Total:
        """Run a custom job once at every site, waiting for sites that are slow or down.

        Args:
            **arguments: The job's arguments. One that contains no tensor defaults to its value
                in `example`. The name `timeout` is reserved for the round's limit in seconds.

        Returns:
            The aggregate of the sites' contributions.

        Raises:
            StudyError: An argument differs from the request, a site refuses the round, the job
                fails, or `timeout` has elapsed.
        """
        self._check_custom_job()
        layout = self.request.steps[0].message.arguments
        timeout = arguments.pop("timeout", None)
        _parse_timeout(timeout)
        for name, node in tensor_trees.get_children(layout):
            if name in arguments:
                continue
            leaves = [leaf for _, leaf in tensor_trees.iter_leaves(node, "")]
            if not any(leaf.HasField("tensor") for leaf in leaves):
                examples = (leaf.range.example for leaf in leaves)
                arguments[str(name)] = tensor_trees.build_tree(node, iter(()), examples)
        with self._print_resume_hint("round()", "restore()"):
            backend = GrpcBackend(self.request, self._coordinator, timeout, Progress())
            total = backend.run_next_round(0, arguments, None, QUIET_SECONDS)
        if self._coordinator.next_rounds[0] > self.request.steps[0].rounds:
            self._record.finished = True
            self._save_record()
        return total

    @property
    @public_api
    def rounds_left(self) -> int:
        """The number of a custom job's rounds still to run. May block until sites respond."""
        self._check_custom_job()
        next_rounds = self._coordinator.next_rounds
        progress, start_time = Progress(), time.monotonic()
        while 0 not in next_rounds:
            elapsed = time.monotonic() - start_time
            responses = self._call_sites("GetStatus", self.sites, READY_TIMEOUT_SECONDS + elapsed)
            errors = {n: e for n, e in responses.items() if isinstance(e, DatasiteError)}
            unreachable = [n for n, e in errors.items() if isinstance(e, UnreachableError)]
            answered = [r.answered[0] for r in responses.values() if isinstance(r, RequestStatus)]
            if len(answered) >= self.request.min_site_count:
                next_rounds[0] = self._coordinator.get_last_finished_round(answered) + 1
            elif len(answered) + len(unreachable) < self.request.min_site_count:
                raise event_loop.merge_errors(errors)
            else:
                progress.show_waiting(format_list(f"{name} (unreachable)" for name in unreachable))
                time.sleep(min(0.1 + elapsed / 20, _MAX_POLL_SECONDS))
        return self.request.steps[0].rounds + 1 - next_rounds[0]

    @public_api
    def checkpoint(self, state: Any) -> None:
        """Save the state of a custom job's loop, with the current round count.

        Args:
            state: Tensors, numbers and strings, nested in dicts, lists and tuples.

        Raises:
            StudyError: `state` has an unsupported type, or the file cannot be written.
        """
        checkpoint = {"state": state, "rounds_left": self.rounds_left}
        checkpoints.save_checkpoint(self._checkpoint_path, checkpoint)

    @public_api
    def restore(self, start: Any = None) -> Any:
        """Load the last checkpoint, and continue the round count from it.

        Args:
            start: The initial state.

        Returns:
            The checkpoint's state, or `start` if there is no checkpoint.

        Raises:
            StudyError: The checkpoint cannot be read, or the study is a built-in plan.
        """
        self._check_custom_job()
        rounds = self.request.steps[0].rounds
        with checkpoints.lock_checkpoint(self._checkpoint_path):
            saved = checkpoints.load_checkpoint(self._checkpoint_path)
        saved = saved or {"state": start, "rounds_left": rounds}
        self._coordinator.next_rounds[0] = rounds + 1 - saved["rounds_left"]
        return saved["state"]

    def _check_custom_job(self) -> None:
        if self.request.plan:
            raise StudyError("This study is a built-in plan. Call `run()`.")

    @public_api
    def run(
        self,
        *,
        callback: Callable[[dict[str, float]], object] | None = None,
        progress: bool = True,
        timeout: float | None = None,
        model: Any = None,
        start: Any = None,
    ) -> ResultType:
        """Wait for approval, then run a built-in plan, resuming from its checkpoint if any.

        Args:
            callback: Called with the metrics of each training round.
            progress: Whether to show a progress bar.
            timeout: The limit in seconds on the wait for approval and on each round, or None.
            model: The model of an `Evaluation`, or the custom model class. Needed only for a
                study that was reopened.
            start: The initial weights for training.

        Returns:
            The plan's result. A finished study returns it without running any round.

        Raises:
            StudyError: The request cannot run, a round fails, or `timeout` has elapsed.
        """
        if not (spec := self.request.plan):
            raise StudyError("This study is a custom job. Call `round(...)` for each round.")
        _parse_timeout(timeout)
        progress_bar = Progress(progress)

        def prepare_first_round() -> None:  # a finished study runs no round, and needs no site
            run.save()  # detect a full disk before a round is consumed
            self.wait_for_approval(timeout)
            if state.keys() <= {"start", "model"}:  # no round's result is checkpointed
                self._check_can_restart()

        backend = GrpcBackend(
            self.request, self._coordinator, timeout, progress_bar, prepare_first_round
        )
        with (
            self._print_resume_hint("run()", "run()"),
            checkpoints.lock_checkpoint(self._checkpoint_path),
            contextlib.closing(progress_bar),
        ):
            state = checkpoints.load_checkpoint(self._checkpoint_path) or {}
            arguments = self._run_arguments | {"start": start} | ({"model": model} if model else {})
            metadata = describe_study(self.request)
            run = PlanRun(backend, self.sites, metadata, arguments, progress_bar, callback, state)
            run.save = lambda: checkpoints.save_checkpoint(self._checkpoint_path, state)
            result = get_driver(spec).run_plan(spec, run)
            self._finish()
            return cast(ResultType, result)

    def _finish(self) -> None:
        """Notify the sites that the plan is complete. The next `run` retries unreachable ones."""
        if not self._record.closed:
            responses = self._call_sites("Finish", self.sites, _MIN_CALL_TIMEOUT_SECONDS)
            any_unreachable = any(isinstance(r, UnreachableError) for r in responses.values())
            self._record.finished, self._record.closed = True, not any_unreachable
            self._save_record()

    def _check_can_restart(self) -> None:
        """Raise if, without its checkpoint, the plan would exhaust its rounds on repeats."""
        for site in self._fetch_statuses(READY_TIMEOUT_SECONDS).values():
            is_closed = site.status == Status.FINISHED and not site.retries_left
            if is_closed or site.rounds_answered > max(1, site.retries_left):
                rounds = format_count(site.rounds_answered, "round")
                raise StudyError(
                    f"{site.site} has run {rounds} of this study, but its checkpoint is not at "
                    f"{self._checkpoint_path}. Copy it from where the study ran, or resubmit."
                )

    @contextlib.contextmanager
    def _print_resume_hint(self, resume_call: str, reopen_call: str) -> Iterator[None]:
        """On Ctrl-C, print the call that resumes the study in this process and in a new one."""
        try:
            yield
        except KeyboardInterrupt:
            home = "" if self._home == credentials.resolve_home(None) else repr(str(self._home))
            reopen = f"researcher.connect({home}).study({self.request.short_id!r})"
            if resume_call == reopen_call or self._checkpoint_path.exists():
                reopen += f".{reopen_call}"
            hint = f", or in a new process:\n    {reopen}"
            if (self._home / TEMPORARY_HOME_MARKER).exists():
                hint = " while the local cluster is up."
            print(f"\nStopped. To resume, call {resume_call} again{hint}", file=sys.stderr)
            raise

    @public_api
    def withdraw(self) -> None:
        """Withdraw the request from every site where it could still run.

        Raises:
            StudyError: A site is unreachable, or refuses the withdrawal.
        """
        statuses = self.status()
        for site in statuses.values():
            if site.status in (LOST, REFUSED):
                Progress().print_notice(f"Not withdrawn at {site!r}")
        active_sites = [name for name, s in statuses.items() if s.status in _UNDECIDED | RUNNABLE]
        responses = self._call_sites("Withdraw", active_sites, None)
        if errors := {name: e for name, e in responses.items() if isinstance(e, DatasiteError)}:
            raise event_loop.merge_errors(errors)

    def __repr__(self) -> str:
        purpose = escape_text(self.purpose)
        return f"Study {self.request.short_id} at {format_list(self.sites)}: {purpose}"


def _parse_timeout(timeout: Any) -> float:
    """Validate `timeout` and return it in seconds, with infinity for None."""
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise StudyError(f"timeout is {timeout!r}. Pass a number of seconds, or None for no limit.")
    return float(timeout)
