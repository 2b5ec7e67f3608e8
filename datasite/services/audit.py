"""Reads and verifies the audit log."""

from dataclasses import dataclass
from typing import Any

from datasite.store import audit_log
from datasite.store.home import Home


@dataclass(frozen=True)
class AuditEntry:
    number: int
    time: float
    event: str
    details: dict[str, Any]
    hash: str


@dataclass(frozen=True)
class VerifiedChain:
    entry_count: int
    head_hash: str


def list_entries(home: Home) -> list[AuditEntry]:
    # A list, not an iterator: a slow consumer would otherwise keep the transaction open.
    with home.read() as db:
        return [AuditEntry(**entry) for entry in audit_log.iter_entries(db)]


def verify_log(home: Home, earlier_hash: str = "") -> VerifiedChain:
    """Raise DatasiteError unless the hash chain is intact and contains `earlier_hash`."""
    with home.read() as db:
        return VerifiedChain(*audit_log.verify_chain(db, earlier_hash.strip().lower()))
