"""Partner sites, whose identities the owner has pinned from their cards."""

from sqlalchemy import Connection, select

from datasite.request.document import Request
from datasite.store.home import Home
from datasite.store.schema import peers


def get_pinned(db: Connection) -> dict[str, bytes]:
    return {row.name: row.identity for row in db.execute(select(peers).order_by(peers.c.name))}


def find_unpinned(home: Home, db: Connection, request: Request) -> list[str]:
    """Return the roster's sites that are not pinned with the same name and identity key."""
    known = get_pinned(db) | {home.name: home.card.identity}
    return [m.name for m in request.message.roster if known.get(m.name) != m.identity]
