"""The audit log: a hash chain of events, each appended in the transaction that it describes."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, func, select

from datasite.core.errors import DatasiteError
from datasite.store.schema import record, site
from datasite.store.statements import PreparedChange, PreparedQuery

_SELECT_HEAD = PreparedQuery(
    select(site.c.record_head, select(func.max(record.c.number)).scalar_subquery())
)
_SELECT_ENTRIES = select(record).order_by(record.c.number)
_INSERT, _UPDATE_HEAD = PreparedChange(record.insert()), PreparedChange(site.update())


def append_entry(db: Connection, event: str, /, **details: object) -> None:
    head, last_number = _get_head(db)
    entry = {
        "number": (last_number or 0) + 1,
        "time": time.time(),
        "event": event,
        "details": json.dumps(details),
    }
    entry_hash = _hash_entry(head, *entry.values())
    _INSERT.apply(db, **entry, hash=entry_hash)
    _UPDATE_HEAD.apply(db, record_head=entry_hash)


def _get_head(db: Connection) -> list[Any]:
    """Return the last entry's hash, as stored in the `site` table, and its number."""
    if row := _SELECT_HEAD.first(db):
        return row
    raise _make_chain_error("the site's own row was removed")


def iter_entries(db: Connection) -> Iterator[dict[str, Any]]:
    for number, timestamp, event, details, entry_hash in db.execute(_SELECT_ENTRIES):
        try:
            datetime.fromtimestamp(timestamp, UTC)  # raises on an invalid timestamp
            entry = {"number": number, "time": timestamp, "event": str(event)}
            entry |= {"details": dict(json.loads(details)), "hash": str(entry_hash)}
        except TypeError, ValueError, OverflowError, OSError:
            raise _make_chain_error(f"entry {number} was edited") from None
        yield entry


def verify_chain(db: Connection, noted_hash: str = "") -> tuple[int, str]:
    """Verify the hash chain, and return the entry count and the last hash.

    If `noted_hash` from an earlier verification is given, the chain must still contain it.
    """
    if noted_hash and not re.fullmatch("[0-9a-f]{64}", noted_hash):
        raise DatasiteError("--noted requires a full hash of 64 hexadecimal characters.")
    head, last_number, has_noted_hash = "", 0, not noted_hash
    for number, timestamp, event, details, stored_hash in db.execute(_SELECT_ENTRIES):
        if number > last_number + 1:
            raise _make_chain_error(f"entry {last_number + 1} was removed")
        head, last_number = _hash_entry(head, number, timestamp, event, details), number
        if head != stored_hash:
            raise _make_chain_error(f"entry {number} was edited")
        has_noted_hash = has_noted_hash or head == noted_hash
    if head != _get_head(db)[0]:
        raise _make_chain_error(f"its end was changed, or entries after {last_number} were removed")
    if not has_noted_hash:
        raise _make_chain_error(
            "it no longer holds the hash that you noted, so it was rewritten or cut"
        )
    return last_number, head


def _hash_entry(*fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, default=repr).encode()).hexdigest()


def _make_chain_error(problem: str) -> DatasiteError:
    return DatasiteError(
        f"The audit log does not verify: {problem}. Compare it with a backup, and find out who can "
        "write to this home."
    )
