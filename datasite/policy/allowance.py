"""Enforces the approved number of rounds and retries of a request."""

import time

from sqlalchemy import Connection

from datasite.core.errors import RefusalError
from datasite.core.text import format_count
from datasite.policy import ledger
from datasite.request.status import Status
from datasite.store import audit_log, requests
from datasite.store.requests import RequestRecord
from datasite.store.rounds import INSERT_ROUND


def check_approved(record: RequestRecord) -> None:
    """Raise RefusalError unless the request has an approval that is still valid."""
    if record.status is Status.PENDING:
        raise RefusalError(f"request {record.short_id} is still pending. Wait for its approval.")
    if not record.is_runnable:
        advice = record.reason or "Submit a new one."
        raise RefusalError(f"request {record.short_id} is {record.status}. {advice}")


def check_allowance(record: RequestRecord, step: int, round_index: int = 1) -> None:
    """Raise RefusalError unless round `round_index` (from 1) of `step` may start."""
    check_approved(record)
    if step >= len(record.rounds):
        raise RefusalError(f"request {record.short_id} has no such step.")
    rounds = format_count(record.rounds[step], "round")
    limit_message = f"request {record.short_id} was approved for {rounds}"
    retries_used = sum(max(0, s - r) for s, r in zip(record.started, record.rounds, strict=True))
    is_exhausted = record.started[step] >= record.rounds[step] and retries_used >= record.retries
    if not 1 <= round_index <= record.rounds[step]:
        raise RefusalError(
            f"{limit_message}. Submit it again with more rounds; its owner will see what changed."
        )
    if is_exhausted:
        retries = format_count(record.retries, "retry", "retries")
        raise RefusalError(
            f"{limit_message} and {retries}, and all are spent. "
            "Unless it has privacy, its owner can add retries with "
            f"`datasite requests retries {record.short_id} N`."
        )


def start_round(
    db: Connection, record: RequestRecord, step: int, step_name: str, round_index: int, number: int
) -> None:
    """Count a round before its job runs, so that a failed round also counts.

    `number` identifies the attempt and must increase. The first round spends the privacy cost.
    """
    check_allowance(record, step, round_index)
    if number <= record.last_number:
        raise RefusalError(f"round number {number} has been used. Run the round again.")
    if not any(record.started):
        ledger.spend_cost(db, record)
    started = [n + (index == step) for index, n in enumerate(record.started)]
    requests.update_request(db, record, started=started, last_number=number)
    row = {"request": record.id, "number": number, "step": step_name, "round": round_index}
    INSERT_ROUND.apply(db, **row, started=time.time(), outcome="unfinished", output="", figures={})
    audit_log.append_entry(db, "round started", **row)
