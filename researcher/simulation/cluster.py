"""A local cluster: real daemons on loopback, with the caller acting as every owner."""

import contextlib
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from datasite.cluster import homes
from datasite.cluster.daemons import DaemonGroup
from datasite.core.errors import DatasiteError
from datasite.data.sources.options import ReadOptions
from datasite.request.status import Status
from datasite.services import decisions, invites
from datasite.store import requests
from datasite.store.home import Home
from researcher.client import credentials
from researcher.client.datasets import NameMapping
from researcher.client.sites import Sites
from researcher.client.study import TEMPORARY_HOME_MARKER, Study
from researcher.errors import StudyError, public_api

# If stdin closes without a line, waits for the daemons to stop writing and deletes the directory.
_CLEANUP_SCRIPT = 'read line || { sleep 1; rm -rf -- "$0"; }'


@contextlib.contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    """Yield a directory for copies of the data, deleted even if this process is killed."""
    with tempfile.TemporaryDirectory(prefix="datasite-") as directory:
        command = ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory]
        cleanup_process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        try:
            yield Path(directory)
        finally:
            cleanup_process.communicate(b"\n")


class LocalCluster:
    """A running cluster, created by `local_cluster`. Use it as a context manager or call `close`.

    Attributes:
        sites: The researcher's `Sites`, joined to every site of the cluster.
        homes: Each site's home directory, by site name.
        researcher_home: The researcher's home directory.
    """

    def __init__(
        self,
        daemons: DaemonGroup,
        sources: Mapping[str, homes.Source],
        dataset: str,
        options: ReadOptions,
        person: str,
        settings: Mapping[str, Any],
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            directory = cleanup.enter_context(_create_temporary_directory())
            self._daemons = cleanup.enter_context(contextlib.closing(daemons))
            home_paths = homes.create_homes(
                directory / "sites", sources, dataset, options, person, settings
            )
            self.homes = NameMapping(home_paths, "The cluster has no site")
            self.researcher_home = directory / "researcher"
            self._daemons.start(home_paths)
            for path in home_paths.values():
                with Home(path) as home:
                    invite = invites.create_invite(home, "researcher")
                    credentials.join(invite, self.researcher_home)
            (self.researcher_home / TEMPORARY_HOME_MARKER).touch()
            by_name = {c.name: c for c in credentials.load_connections(self.researcher_home)}
            connections, workers = [by_name[name] for name in home_paths], self._daemons.workers
            self.sites = Sites(connections, self.researcher_home, lambda: workers)
            self._finalize = weakref.finalize(self.sites, cleanup.pop_all().close)

    @public_api
    def approve(self, study: Study[Any], sites: Sequence[str] | None = None) -> None:
        """Approve a study as each owner would, under the same policy checks.

        Args:
            study: The study to approve. Sites that have already approved it are skipped.
            sites: The names of the approving sites. Defaults to the study's roster.

        Raises:
            StudyError: A site's policy does not allow the approval.
        """
        for name in study.sites if sites is None else sites:
            with Home(self.homes[name]) as home:
                with home.read() as db:
                    status = requests.find_by_prefix(db, study.id).status
                try:
                    if status is not Status.APPROVED:
                        decisions.approve_request(home, study.id)
                except DatasiteError as error:
                    raise StudyError(f"{name}: {error}") from None
        if study.request.message.min_sites:
            study.status()  # fetch the signed approvals, so a site can be killed immediately

    def kill(self, name: str) -> None:
        """Kill the daemon of site `name` without a clean shutdown, to simulate an outage."""
        self._daemons.kill(self.homes[name].name)

    @public_api
    def start(self, name: str) -> None:
        """Start the daemon of site `name` again, after `kill`."""
        self._daemons.start({name: self.homes[name]})

    def pid(self, name: str) -> int:
        """Return the process ID of the daemon of site `name`."""
        return self._daemons.running[name].pid

    def close(self) -> None:
        """Stop the cluster's processes and delete its homes."""
        self.sites.close()
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
