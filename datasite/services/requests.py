"""Read-only queries on requests and their rounds. This module does not import NumPy."""

from dataclasses import dataclass
from typing import Any

from datasite.request.status import Status
from datasite.store import requests, rounds, schema
from datasite.store.home import Home
from datasite.store.requests import RequestRecord


@dataclass(frozen=True)
class RoundRecord:
    """One attempt at a round. `output` and `figures` never leave the site."""

    request: str
    number: int
    step: str
    round: int
    started: float
    outcome: str
    output: str
    figures: dict[str, Any]


def list_requests(home: Home) -> list[RequestRecord]:
    with home.read() as db:
        return requests.select_requests(db)


def list_pending_requests(home: Home) -> list[RequestRecord]:
    with home.read() as db:
        return requests.select_live(db, schema.requests.c.status == Status.PENDING)


def find_request(home: Home, prefix: str) -> RequestRecord:
    """Return the one request whose ID starts with `prefix`, or raise DatasiteError."""
    with home.read() as db:
        return requests.find_by_prefix(db, prefix)


def list_rounds(home: Home, prefix: str) -> list[RoundRecord]:
    with home.read() as db:
        rows = rounds.get_history(db, requests.find_by_prefix(db, prefix).id)
    return [RoundRecord(**row._asdict()) for row in rows]
