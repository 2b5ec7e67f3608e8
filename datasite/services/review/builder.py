"""A review: a request's contents, with the site's state that bears on approving it."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection

from datasite.core.errors import NotFoundError
from datasite.data.dataset import Dataset
from datasite.policy import admission, ledger, rosters
from datasite.policy.ledger import Cost
from datasite.request.document import Request
from datasite.request.status import Status
from datasite.services.review.changes import Comparison, compare_with_previous
from datasite.services.review.summary import RequestSummary, summarize_request
from datasite.services.review.warnings import ReviewWarning, find_warnings
from datasite.store import datasets, peers, requests
from datasite.store.home import Home


@dataclass(frozen=True)
class DatasetSize:
    row_count: int
    person_count: int | None  # None if the dataset has no person column
    column_count: int


@dataclass(frozen=True)
class PrivacyCost:
    cost: Cost
    budget: Cost | None
    charged: Cost  # to the dataset, by all approved studies
    remaining: Cost
    remaining_after_approval: Cost | None  # None unless the request is pending and fits the budget


@dataclass(frozen=True)
class Usage:
    rounds_started: int
    rounds_answered: int
    retries_left: int
    retries_added: int


@dataclass(frozen=True)
class Review:
    """Everything that an owner reads before deciding on a request.

    Strings that come from the researcher are not escaped. A front end must escape them.

    Attributes:
        reason: Why the request was denied or revoked, or "".
        expires: When the approval ends. For a pending request, as if it were approved now.
        dataset_size: None if the requested dataset version was replaced or removed.
        is_first_roster: Whether approving fixes the roster for all studies of the dataset.
        small_count: Per-site counts are withheld if they reveal a count below this.
        privacy: None for a request without differential privacy.
        comparison: None unless the request resembles an earlier one.
        blockers: The rules that prevent approval. Empty unless the request is pending.
    """

    id: str
    status: Status
    reason: str
    researcher: str
    received: float
    expires: float
    request: RequestSummary
    dataset_size: DatasetSize | None
    unpinned_partners: list[str]
    is_first_roster: bool
    small_count: int
    privacy: PrivacyCost | None
    usage: Usage
    comparison: Comparison | None
    warnings: list[ReviewWarning]
    blockers: list[str]


def build_review(home: Home, prefix: str, expose: Collection[str] = ()) -> Review:
    """Review the request whose ID starts with `prefix`. `expose` is as in `approve_request`."""
    with home.read() as db:
        record = requests.find_by_prefix(db, prefix)
        request = requests.load_document(db, record.id)
        status = record.status
        is_pending = status is Status.PENDING
        dataset = _find_requested_dataset(home, db, request)
        unpinned = peers.find_unpinned(home, db, request)
        return Review(
            id=record.id,
            status=status,
            reason=record.reason,
            researcher=record.researcher,
            received=record.received,
            expires=admission.get_approval_expiry(home, request) if is_pending else record.expires,
            request=summarize_request(request, home.name),
            dataset_size=_get_size(dataset) if dataset else None,
            unpinned_partners=unpinned,
            is_first_roster=is_pending and not unpinned and rosters.is_first_roster(db, request),
            small_count=home.settings.small_count,
            privacy=_get_privacy_cost(db, request, is_pending),
            usage=Usage(
                rounds_started=sum(record.started),
                rounds_answered=sum(record.answered),
                retries_left=record.retries_left,
                retries_added=record.retries - request.message.retries,
            ),
            comparison=compare_with_previous(db, record, request, home.name),
            warnings=list(find_warnings(db, request, dataset)),
            blockers=admission.find_blockers(home, db, request, expose) if is_pending else [],
        )


def _find_requested_dataset(home: Home, db: Connection, request: Request) -> Dataset | None:
    """Return the dataset, if it is still the version that the request names."""
    try:
        dataset = datasets.get_dataset(db, request.message.dataset)
    except NotFoundError:
        return None
    member = request.find_member(home.card.identity)
    return dataset if member and member.dataset_version == dataset.description.version else None


def _get_size(dataset: Dataset) -> DatasetSize:
    person_count = dataset.people if dataset.description.person else None
    return DatasetSize(dataset.rows, person_count, len(dataset.description.columns))


def _get_privacy_cost(db: Connection, request: Request, is_pending: bool) -> PrivacyCost | None:
    if not (cost := ledger.get_cost(request)):
        return None
    account = ledger.load_account(db, request.message.dataset)
    after_approval = account.left - cost if is_pending and cost.fits(account.left) else None
    return PrivacyCost(cost, account.budget, account.charged, account.left, after_approval)
