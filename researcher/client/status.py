"""A request's status at one site, and its summary across sites."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from datasite.core.errors import DatasiteError
from datasite.core.text import escape_text, format_count, format_list
from datasite.request.status import RUNNABLE, Status
from datasite_proto.v1.site_pb2 import RequestStatus
from researcher.client.study_records import StudyRecord
from researcher.errors import NotAtSiteError, UnreachableError

# Statuses that the client assigns when a site reports none.
UNREACHABLE, LOST, REFUSED = "unreachable", "lost", "refused"
_LOST_REASON = "It no longer has the request, as after a restore from an older backup."


@dataclass(frozen=True)
class SiteStatus:
    """A request's status at one site.

    Attributes:
        site: The site's name.
        status: The status that the site reports, such as "pending" or "approved". If it reports
            none: "unreachable", "lost" (it has no such request) or "refused".
        reason: The owner's reason or the error message, if any.
        rounds_answered: The number of rounds that the site has answered.
        rounds: The number of rounds in the request.
        retries_left: The number of retries remaining.
    """

    site: str
    status: str
    reason: str = ""
    rounds_answered: int = 0
    rounds: int = 0
    retries_left: int = 0

    @classmethod
    def from_response(cls, site: str, response: RequestStatus | DatasiteError) -> SiteStatus:
        if isinstance(response, NotAtSiteError):
            return cls(site, LOST, _LOST_REASON)
        if isinstance(response, DatasiteError):
            status = UNREACHABLE if isinstance(response, UnreachableError) else REFUSED
            return cls(site, status, str(response))
        status, reason = escape_text(response.status), escape_text(response.reason)
        rounds_answered, rounds = sum(response.answered), sum(response.rounds)
        return cls(site, status, reason, rounds_answered, rounds, response.retries_left)

    def __repr__(self) -> str:
        text = f"{self.site}: {self.status}"
        if self.status in RUNNABLE:
            text += f", {self.rounds_answered} of {self.rounds} rounds"
            text += f", {format_count(self.retries_left, 'retry', 'retries')} left"
        return f"{text} ({self.reason})" if self.reason else text


@dataclass(frozen=True)
class StudySummary:
    """One entry of `Sites.studies()`.

    Attributes:
        id: The study's ID.
        purpose: The purpose stated in the request.
        dataset: The dataset's name.
        submitted: The submission time, in seconds since the Unix epoch.
        status: Each site's status, by site name.
        finished: Whether the last round's result reached this researcher's home.
    """

    id: str
    purpose: str
    dataset: str
    submitted: int
    status: dict[str, SiteStatus]
    finished: bool = False

    @property
    def overall_status(self) -> str:
        """The status common to all sites, or else each status with its sites."""
        if self.finished:
            return Status.FINISHED.value
        sites = defaultdict(list)
        for site in self.status.values():
            sites[site.status].append(site.site)
        if len(sites) == 1:
            return next(iter(sites))
        return "; ".join(f"{status} at {format_list(names, 4)}" for status, names in sites.items())


def summarize_studies(
    listings: Mapping[str, Sequence[RequestStatus] | DatasiteError], records: Iterable[StudyRecord]
) -> list[StudySummary]:
    """Join each site's list of requests with the researcher's own records, oldest first."""
    summaries: dict[str, StudySummary] = {}
    for record in sorted(records, key=lambda record: record.submitted):
        # A site's own entry replaces this below.
        statuses = {
            site: SiteStatus.from_response(
                site, error if isinstance(error, DatasiteError) else NotAtSiteError()
            )
            for site, error in listings.items()
            if site in record.sites
        }
        if statuses:
            fields = record.id, record.purpose, record.dataset, int(record.submitted)
            summaries[record.id] = StudySummary(*fields, statuses, record.finished)
    for site, requests in listings.items():
        for request in () if isinstance(requests, DatasiteError) else requests:
            fields = request.id, request.purpose, request.dataset, request.received
            summary = summaries.setdefault(request.id, StudySummary(*fields, {}))
            summary.status[site] = SiteStatus.from_response(site, request)
    return sorted(summaries.values(), key=lambda summary: summary.submitted)
