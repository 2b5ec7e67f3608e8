"""The joined sites as a group: submitting requests to them, and listing and reopening studies."""

import asyncio
import contextlib
import functools
import secrets
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

from datasite.core.errors import DatasiteError
from datasite.core.text import SHORT_ID_LENGTH, format_list
from datasite.data import frames
from datasite.request.document import PROTOCOL, Request
from datasite.worker import WORKER_MODULE
from datasite.worker.forkserver import ForkServer
from datasite_proto.v1 import request_pb2 as pb
from datasite_proto.v1.site_pb2 import Document, RequestId
from researcher.backends.in_process import InProcessBackend
from researcher.client import columns, credentials, jobs, request_builder, study_records
from researcher.client.datasets import Dataset, NameMapping, Site
from researcher.client.status import StudySummary, summarize_studies
from researcher.client.study import Study
from researcher.coordinator import event_loop
from researcher.coordinator.connection import Connection
from researcher.errors import StudyError, public_api
from researcher.plans.base import Plan, get_driver
from researcher.plans.run import PlanRun
from researcher.reporting.progress import Progress
lazy from researcher.reporting.result import Result

_LISTING_TIMEOUT_SECONDS = 30


class Sites(NameMapping[Site]):
    """The joined sites by name, as returned by `connect`. Usable as a context manager."""

    def __init__(
        self,
        connections: Sequence[Connection],
        home: Path,
        workers: request_builder.ForkServerFactory | None = None,
    ):
        self._connections = {connection.name: connection for connection in connections}
        sites = {name: Site(connection) for name, connection in self._connections.items()}
        super().__init__(sites, "You have joined no site")
        self._home = home
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, self._cleanup.close)
        start_fork_server = functools.partial(_start_fork_server, self._cleanup)
        self.workers = workers or functools.cache(start_fork_server)

    def only(self, *names: str) -> Sites:
        """Select a subset of the sites, for a study with a smaller roster.

        Args:
            *names: The site names.

        Returns:
            The selected sites, which share this object's connections.

        Raises:
            StudyError: A name is not a joined site.
        """
        return Sites([self[name].connection for name in names], self._home, lambda: self.workers())

    @public_api
    def submit[R: Result](
        self,
        job: jobs.Job | Plan[R],
        *,
        dataset: str,
        purpose: str,
        rounds: int = 1,
        example: Mapping[str, Any] | None = None,
        columns: Iterable[str] | None = None,
        per_site: Iterable[str] = (),
        min_sites: int | None = None,
        retries: int = 3,
        days: float = 30,
    ) -> Study[R]:
        """Dry-run a job or a plan on the mocks, then submit it to every owner for approval.

        Args:
            job: A function that returns a `Contribution`, a "file.py:function" reference, or a
                plan. A plan sets `rounds`, `example`, `columns` and `per_site` itself.
            dataset: The name of the dataset at every site.
            purpose: A sentence or two for the owners who review the request.
            rounds: The number of rounds to approve.
            example: A value for each of the job's arguments after the data.
            columns: The columns that the job can read. Defaults to all.
            per_site: The names of counts in the job's `sum` to report for each site as well.
            min_sites: The minimum number of sites in a round. Defaults to all.
            retries: The number of times that rounds may be repeated, over the entire study.
            days: The number of days until the request expires.

        Returns:
            The submitted study.

        Raises:
            StudyError: An argument is invalid, the dry run fails, or a site is unreachable or
                refuses the request. The request is then withdrawn from the other sites.
        """
        example = {} if example is None else example
        request_builder.check_options(len(self), purpose, rounds, example, retries, days, min_sites)
        columns = None if columns is None else request_builder.parse_names(columns, "columns")
        per_site = request_builder.parse_names(per_site, "per_site")
        datasets, run_arguments = self._fetch_datasets(dataset), {}
        if not isinstance(job, Plan):
            message = request_builder.build_job_request(
                job, datasets, self.workers, rounds, example, columns, per_site
            )
        elif rounds != 1 or example or columns or per_site:
            raise StudyError("A plan sets its own rounds, columns and per_site. Pass them to it.")
        else:
            message = request_builder.build_plan_request(job, datasets, self.workers, retries)
            run_arguments = job.run_arguments
        header = pb.Request(
            protocol=PROTOCOL,
            nonce=secrets.token_bytes(16),
            purpose=purpose,
            dataset=dataset,
            roster=[_build_member(self._connections[n], d) for n, d in datasets.items()],
            expires=int(time.time() + days * 86400),
            retries=retries,
            min_sites=0 if min_sites in (None, len(self)) else min_sites,
        )
        message.MergeFrom(header)
        request = Request(message.SerializeToString())
        event_loop.run_blocking(self._send_request(request))
        return Study(request, self._connections, self._home, run_arguments)

    @public_api
    def rehearse[R: Result](self, plan: Plan[R], *, dataset: str, progress: bool = True) -> R:
        """Run a plan on the sites' mocks in this process. Nothing is submitted.

        Args:
            plan: A built-in plan.
            dataset: The name of the dataset at every site.
            progress: Whether to show a progress bar.

        Returns:
            The plan's result, computed from mock data.

        Raises:
            StudyError: The plan does not fit the datasets, or a site is unreachable.
        """
        if not isinstance(plan, Plan):
            raise StudyError("rehearse takes a plan. Call a custom job directly on `Dataset.mock`.")
        datasets = self._fetch_datasets(dataset)
        spec = request_builder.build_spec(plan, datasets)
        fields = columns.reconcile_fields(datasets, spec.column_names, "")
        mocks = {
            site: frames.columns_to_data(d.mock_columns, fields, d.description.arrays)
            for site, d in datasets.items()
        }
        metadata = {"Purpose": "A dry run on mock data", "Sites": format_list(self, None)}
        steps = get_driver(spec).build_steps(spec, plan.run_arguments)
        backend = InProcessBackend(spec, mocks, plan.custom_class, steps)
        with contextlib.closing(Progress(progress)) as progress_bar:
            run = PlanRun(backend, list(self), metadata, plan.run_arguments, progress_bar)
            return cast(R, get_driver(spec).run_plan(spec, run))

    def _fetch_datasets(self, name: str) -> dict[str, Dataset]:
        async def fetch_dataset(site: Site) -> Dataset:
            return (await site.fetch_datasets())[name]

        calls = {site.name: fetch_dataset(site) for site in self.values()}
        return event_loop.run_blocking(event_loop.gather_sites(calls))

    async def _send_request(self, request: Request) -> None:
        """Submit the request to every site, and withdraw it everywhere if any site fails."""
        document, connections = Document(data=request.document), self._connections
        calls = {n: c.call_unary("Submit", document, "the request") for n, c in connections.items()}
        try:
            await event_loop.gather_sites(calls)
        except StudyError:
            request_id = RequestId(id=request.id)
            withdrawals = (c.call_unary("Withdraw", request_id) for c in connections.values())
            await asyncio.gather(*withdrawals, return_exceptions=True)
            raise

    @public_api
    def studies(self) -> list[StudySummary]:
        """Return a summary of each study, oldest first. Unreachable sites are named on stderr."""
        summaries, errors = self.fetch_studies()
        if errors:
            Progress().print_notice(str(event_loop.merge_errors(errors)))
        return summaries

    def fetch_studies(self) -> tuple[list[StudySummary], dict[str, DatasiteError]]:
        """Return the studies recorded locally or at a site, and each failing site's error."""
        calls = {name: site.fetch_requests() for name, site in self.items()}
        listing = event_loop.gather_outcomes(calls, _LISTING_TIMEOUT_SECONDS)
        outcomes = event_loop.run_blocking(listing)
        errors = {name: e for name, e in outcomes.items() if isinstance(e, DatasiteError)}
        return summarize_studies(outcomes, study_records.load_all(self._home)), errors

    @public_api
    def study(self, id: str) -> Study[Any]:
        """Reopen a study, for example in a new process.

        Args:
            id: The study's ID, or a unique prefix of it.

        Returns:
            The study, from the local record if there is one, and otherwise from a site.

        Raises:
            StudyError: `id` does not match exactly one study.
        """
        if not isinstance(id, str):
            raise StudyError("id must be a string.")
        id = id.strip().lower()
        request = study_records.find_request(self._home, id) or self._fetch_request(id)
        return Study(request, {name: self[name].connection for name in request.sites}, self._home)

    def _fetch_request(self, id_prefix: str) -> Request:
        errors = {}
        for name, site in self.items():
            try:
                if request := event_loop.run_blocking(_fetch_site_request(site, id_prefix)):
                    return request
            except StudyError as error:  # another site may have it
                errors[name] = error
        if errors:
            raise event_loop.merge_errors(errors)
        raise StudyError(
            f"No unique study ID starts with {id_prefix[: 2 * SHORT_ID_LENGTH]!r}. "
            "`researcher studies` lists them."
        )

    def close(self) -> None:
        """Close the connections, and stop the fork server that runs jobs on mocks."""
        calls = {name: connection.close() for name, connection in self._connections.items()}
        event_loop.run_blocking(event_loop.gather_sites(calls))
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@public_api
def connect(home: credentials.HomePath = None) -> Sites:
    """Load the credentials of every joined site. Connections open on first use.

    Args:
        home: The researcher's home. Defaults to `$RESEARCHER_HOME`, then `~/.datasite-researcher`.

    Returns:
        The joined sites.

    Raises:
        StudyError: No site has been joined, or a credentials file cannot be read.
    """
    return Sites(credentials.load_connections(home), credentials.resolve_home(home))


async def _fetch_site_request(site: Site, id_prefix: str) -> Request | None:
    """Fetch the only request whose ID has `id_prefix`, and verify it against that hash."""
    ids = [status.id for status in await site.fetch_requests() if status.id.startswith(id_prefix)]
    if len(ids) != 1:
        return None
    request = Request((await site.connection.call_unary("GetDocument", RequestId(id=ids[0]))).data)
    return request if request.id == ids[0] else None


def _build_member(connection: Connection, dataset: Dataset) -> pb.Member:
    return pb.Member(
        name=connection.name,
        identity=connection.invite.site.identity,
        dataset_version=dataset.version,
        researcher=connection.invite.researcher,
    )


def _start_fork_server(cleanup: contextlib.ExitStack) -> ForkServer:
    return cleanup.enter_context(contextlib.closing(ForkServer(WORKER_MODULE)))
