"""The history of a request's rounds: their outcomes, job output and local statistics."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from datasite.store import audit_log, requests
from datasite.store.requests import RequestRecord
from datasite.store.schema import rounds
from datasite.store.statements import PreparedChange

ANSWERED = "answered"
INSERT_ROUND = PreparedChange(rounds.insert())
_UPDATE = PreparedChange(
    rounds.update().where(
        rounds.c.request == bindparam("request_id"), rounds.c.number == bindparam("round_number")
    )
)


def record_outcome(
    db: Connection,
    record: RequestRecord,
    number: int,
    outcome: str,
    output: str,
    statistics: dict[str, Any],
) -> None:
    """Store a round's outcome, job output and local statistics, which only the owner can read."""
    values = {"outcome": outcome, "output": output, "figures": statistics}
    _UPDATE.apply(db, request_id=record.id, round_number=number, **values)
    audit_log.append_entry(db, "round ended", request=record.id, number=number, outcome=outcome)


def mark_answered(
    db: Connection, record: RequestRecord, step: int, round_index: int, allow_skips: bool
) -> None:
    """Advance the answered count of `step` to `round_index`.

    Unless `allow_skips` (rounds may run without this site), it advances by at most one.
    """
    answered = list(record.answered)
    reached = round_index if allow_skips else min(round_index, answered[step] + 1)
    answered[step] = max(answered[step], reached)
    requests.update_request(db, record, answered=answered)


def get_history(db: Connection, request_id: str) -> Sequence[Row[Any]]:
    query = select(rounds).where(rounds.c.request == request_id).order_by(rounds.c.number)
    return db.execute(query).all()
