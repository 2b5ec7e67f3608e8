"""Compares a resubmitted request with the earlier one that the owner last decided on."""

import difflib
import re
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import Connection, select

from datasite.request.document import Request
from datasite.request.status import Status
from datasite.services.review.summary import RequestSummary, summarize_request
from datasite.store import requests, schema
from datasite.store.requests import RequestRecord

_MAX_CANDIDATES = 20
_MAX_LINE_PAIRS = 25_000_000


@dataclass(frozen=True)
class FieldChange:
    field: str  # an attribute of RequestSummary
    old: Any
    new: Any


@dataclass(frozen=True)
class LineChange:
    is_added: bool  # otherwise removed
    line_number: int  # in the new text if added, in the old text if removed
    text: str


@dataclass(frozen=True)
class Comparison:
    previous_id: str
    previous_decision: Status | None  # APPROVED, DENIED, or None if the owner never decided
    field_changes: list[FieldChange]
    code_changes: list[LineChange] | None  # None if the code is too long to diff


def compare_with_previous(
    db: Connection, record: RequestRecord, request: Request, site_name: str
) -> Comparison | None:
    """Compare `request` with the researcher's latest one that has the same job or purpose."""
    if not (match := _find_previous(db, record, request)):
        return None
    previous, decision = match
    old, new = summarize_request(previous, site_name), summarize_request(request, site_name)
    field_changes = [
        FieldChange(field.name, getattr(old, field.name), getattr(new, field.name))
        for field in fields(RequestSummary)
        if getattr(old, field.name) != getattr(new, field.name)
    ]
    code_changes = diff_lines(split_source(old.code), split_source(new.code))
    return Comparison(previous.id, decision, field_changes, code_changes)


def _find_previous(
    db: Connection, record: RequestRecord, request: Request
) -> tuple[Request, Status | None] | None:
    """Prefer a request that the owner approved or denied.

    Otherwise a researcher could introduce a change in a request that nobody reads, and the next
    request would show no difference.
    """
    table = schema.requests
    approved = table.c.id.in_(select(schema.rosters.c.request))
    denied = table.c.status == Status.DENIED
    candidates = select(table.c.id, approved, denied).where(
        table.c.researcher == record.researcher,
        table.c.dataset == record.dataset,
        table.c.received < record.received,
    )
    for condition in (approved | denied, ~(approved | denied)):
        latest = candidates.where(condition).order_by(table.c.received.desc())
        for request_id, is_approved, is_denied in db.execute(latest.limit(_MAX_CANDIDATES)).all():
            previous = requests.load_document(db, request_id)
            is_same_job = _get_job_key(previous) == _get_job_key(request)
            if is_same_job or previous.message.purpose == record.purpose:
                decision = Status.APPROVED if is_approved else Status.DENIED if is_denied else None
                return previous, decision
    return None


def _get_job_key(request: Request) -> tuple[str, str]:
    return ("plan", request.plan.name) if request.plan else ("function", request.steps[0].name)


def split_source(source: str) -> list[str]:
    """Split lines exactly where Python's parser does, and drop trailing empty lines."""
    return re.split(r"\r\n|\r|\n", source.rstrip("\r\n"))


def diff_lines(old: list[str], new: list[str]) -> list[LineChange] | None:
    """Return the removed and added lines, or None if the inputs are too long to diff."""
    if old == new:
        return []
    if len(old) * len(new) > _MAX_LINE_PAIRS:
        return None
    changes = []
    for tag, *bounds in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            changes += [LineChange(False, index + 1, old[index]) for index in range(*bounds[:2])]
            changes += [LineChange(True, index + 1, new[index]) for index in range(*bounds[2:])]
    return changes
