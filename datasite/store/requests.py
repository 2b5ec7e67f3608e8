"""Stored requests. All status transitions go through this module."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select

from datasite.core.errors import DatasiteError, NotFoundError, RefusalError
from datasite.core.text import SHORT_ID_LENGTH
from datasite.request.status import TRANSITIONS, Status
from datasite.store import audit_log
from datasite.store.schema import documents, requests
from datasite.store.statements import PreparedChange, PreparedQuery
lazy from datasite.request.document import Request

MAX_REASON_CHARACTERS = 2000
_TRANSITION_ADVICE = {
    (Status.APPROVED, Status.DENIED): " Revoke it instead.",
    (Status.PENDING, Status.REVOKED): " Deny it instead.",
}
_SELECT_BY_ID = PreparedQuery(select(requests).where(requests.c.id == bindparam("id")))
_UPDATE = PreparedChange(requests.update().where(requests.c.id == bindparam("request_id")))


@dataclass(frozen=True)
class RequestRecord:
    id: str
    researcher: str
    dataset: str
    purpose: str
    decision: str
    reason: str
    received: float
    expires: float
    retries: int
    last_number: int
    rounds: list[int]
    started: list[int]
    answered: list[int]

    @property
    def short_id(self) -> str:
        return self.id[:SHORT_ID_LENGTH]

    @property
    def all_answered(self) -> bool:
        return self.answered == self.rounds

    @property
    def status(self) -> Status:
        status = Status(self.decision)
        if status is Status.APPROVED and self.all_answered:
            status = Status.FINISHED
        if status in (Status.PENDING, Status.APPROVED) and time.time() >= self.expires:
            return Status.EXPIRED
        return status

    @property
    def is_runnable(self) -> bool:
        """Whether the approval is still valid, possibly only for a retry of the last round."""
        return self.decision == Status.APPROVED and time.time() < self.expires

    @property
    def retries_left(self) -> int:
        """The rounds that may still start, beyond those needed to finish."""
        if self.decision == Status.FINISHED:
            return 0
        return max(0, self.retries - sum(self.started) + sum(self.answered))


def select_requests(db: Connection, *conditions: ColumnElement[bool]) -> list[RequestRecord]:
    query = select(requests).where(*conditions).order_by(requests.c.received)
    return [RequestRecord(*row) for row in db.execute(query)]


def get_request(db: Connection, request_id: str, researcher: str) -> RequestRecord:
    """Return a request of `researcher`. Another researcher's request raises NotFoundError too."""
    row = _SELECT_BY_ID.first(db, id=request_id)
    if row is None or (record := RequestRecord(*row)).researcher != researcher:
        raise NotFoundError(
            f"you have no request {request_id[:SHORT_ID_LENGTH]!r} there. "
            "If the site was restored from an older backup, submit the study again."
        )
    return record


def find_by_prefix(db: Connection, prefix: str) -> RequestRecord:
    """Return the only request whose ID starts with `prefix`, or raise DatasiteError."""
    prefix = prefix.strip().lower()
    is_valid = re.fullmatch("[0-9a-f]{4,64}", prefix)
    matches = select_requests(db, requests.c.id.between(prefix, prefix + "g")) if is_valid else []
    if len(matches) != 1:
        problem = "Several requests start with" if matches else "There is no request"
        raise DatasiteError(f"{problem} {prefix!r}. `datasite requests list` shows their ids.")
    return matches[0]


def load_document(db: Connection, request_id: str) -> Request:
    data = db.execute(select(documents.c.data).where(documents.c.id == request_id)).scalar_one()
    request = Request(data)
    if request.id != request_id:
        raise DatasiteError(
            f"The stored request {request_id[:SHORT_ID_LENGTH]} was altered. Revoke it."
        )
    return request


def update_request(db: Connection, record: RequestRecord, **values: Any) -> None:
    _UPDATE.apply(db, request_id=record.id, **values)


def set_status(
    db: Connection, record: RequestRecord, status: Status, reason: str = "", **details: Any
) -> None:
    """Change a request's status. One whose rounds were all answered can only end as finished."""
    is_ending = status in TRANSITIONS[Status.APPROVED]
    if record.decision == Status.FINISHED and is_ending:
        return
    if record.decision == Status.APPROVED and (
        status is Status.FINISHED or (record.all_answered and is_ending)
    ):
        details |= {} if status is Status.FINISHED else {"closed as": f"{status} {reason}".strip()}
        status, reason = Status.FINISHED, ""
    elif status not in TRANSITIONS.get(record.status, ()):
        advice = _TRANSITION_ADVICE.get((record.status, status), "")
        state = f"{record.status}, so it cannot be {status}"
        if record.status is status:
            state = f"already {status}"
        raise RefusalError(f"Request {record.short_id} is {state}.{advice}")
    if len(reason) > MAX_REASON_CHARACTERS:
        raise DatasiteError(f"Keep the reason under {MAX_REASON_CHARACTERS:,} characters.")
    reason = reason.encode(errors="replace").decode()  # terminal input may be invalid UTF-8
    update_request(db, record, status=status, reason=reason)
    details |= {"reason": reason} if reason else {}
    audit_log.append_entry(db, f"request {status}", request=record.id, **details)


def select_live(db: Connection, *conditions: ColumnElement[bool]) -> list[RequestRecord]:
    """Return the requests that could still run a round, now or once approved."""
    is_open = requests.c.status.in_([Status.PENDING, Status.APPROVED])
    return select_requests(db, is_open, requests.c.expires > time.time(), *conditions)


def end_requests(db: Connection, records: Iterable[RequestRecord], reason: str) -> None:
    """Deny the pending requests among `records`, and revoke the others."""
    for record in records:
        status = Status.DENIED if record.decision == Status.PENDING else Status.REVOKED
        set_status(db, record, status, reason)
