"""State changes of a request: approval, denial, revocation, completion and added retries."""

from collections.abc import Collection

from datasite.core.errors import DatasiteError
from datasite.core.text import format_time
from datasite.policy import ledger, rosters
from datasite.policy.admission import find_blockers, get_approval_expiry
from datasite.request.document import MAX_RETRIES
from datasite.request.status import Status
from datasite.store import audit_log, datasets, requests
from datasite.store.home import Home
from datasite.store.requests import RequestRecord


def approve_request(home: Home, prefix: str, expose: Collection[str] = ()) -> RequestRecord:
    """Approve the pending request whose ID starts with `prefix`, and reserve its privacy cost.

    `expose` must name the sites that a new roster exposes, if there are any.
    """
    with home.write() as db:
        record = requests.find_by_prefix(db, prefix)
        request = requests.load_document(db, record.id)
        override = {"exposes": sorted(expose)} if rosters.needs_override(db, request) else {}
        expires = get_approval_expiry(home, request)
        requests.set_status(db, record, Status.APPROVED, "", until=format_time(expires), **override)
        if blockers := find_blockers(home, db, request, expose):
            reasons = " ".join(blockers)
            raise DatasiteError(f"Request {record.short_id} cannot be approved. {reasons}")
        requests.update_request(db, record, expires=expires)
        rosters.record_roster(db, request)
        version = datasets.get_dataset(db, record.dataset).description.version
        ledger.reserve_cost(db, request, version)
        return requests.find_by_prefix(db, record.id)


def end_request(home: Home, prefix: str, status: Status, reason: str = "") -> RequestRecord:
    """Deny, revoke or withdraw the request whose ID starts with `prefix`."""
    assert status is not Status.APPROVED
    if status is Status.DENIED and not reason.strip():
        raise DatasiteError("Give a reason, so that the researcher knows what to change.")
    with home.write() as db:
        record = requests.find_by_prefix(db, prefix)
        requests.set_status(db, record, status, reason)
        return requests.find_by_prefix(db, record.id)


def finish_request(home: Home, request_id: str) -> None:
    """Close an approved request whose researcher has its result. Ignore any other request."""
    with home.write() as db:
        record = requests.find_by_prefix(db, request_id)
        if record.decision == Status.APPROVED:
            requests.set_status(db, record, Status.FINISHED)


def add_retries(home: Home, prefix: str, retry_count: int) -> RequestRecord:
    if not 1 <= retry_count <= MAX_RETRIES:
        raise DatasiteError(f"Add between 1 and {MAX_RETRIES:,} retries at a time.")
    with home.write() as db:
        record = requests.find_by_prefix(db, prefix)
        if not record.is_runnable:
            raise DatasiteError(
                f"Request {record.short_id} is {record.status}. Retries need an approval."
            )
        if ledger.is_charged(db, record):
            raise DatasiteError(
                f"Request {record.short_id} has privacy, and its noise allows for no more retries "
                "than it asked for. The researcher can submit it again, at a new cost."
            )
        requests.update_request(db, record, retries=record.retries + retry_count)
        audit_log.append_entry(db, "retries added", request=record.id, retries=retry_count)
        return requests.find_by_prefix(db, record.id)
