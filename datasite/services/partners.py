"""Pins, lists and unpins the identities of partner sites."""

from collections.abc import Iterable
from dataclasses import dataclass

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list
from datasite.store import audit_log, requests
from datasite.store.home import Home
from datasite.store.peers import get_pinned
from datasite.store.schema import peers
from datasite.transport.certificates import check_card, format_fingerprint
from datasite_proto.v1.site_pb2 import Card


@dataclass(frozen=True)
class Partner:
    name: str
    fingerprint: str


def list_partners(home: Home) -> list[Partner]:
    with home.read() as db:
        return [Partner(name, format_fingerprint(key)) for name, key in get_pinned(db).items()]


def pin_partners(home: Home, cards: Iterable[Card]) -> list[Partner]:
    """Pin all of `cards` or none, and return their sites.

    Partners often share one list of cards, so the site's own is skipped unless it is the only one.
    """
    cards = list(cards)
    cards = [card for card in cards if card != home.card] or cards
    with home.write() as db:
        identities = get_pinned(db)
        names = {identity: name for name, identity in identities.items()}
        added = {}
        for card in cards:
            check_card(card)
            if card.identity == home.card.identity or card.name == home.name:
                raise DatasiteError(
                    f"The card of {card.name} has this site's own name or key. Add a partner's."
                )
            if identities.get(card.name) == card.identity:
                continue
            if conflict := card.name if card.name in identities else names.get(card.identity):
                raise DatasiteError(
                    f"{conflict} is already pinned, with another name or key than this card's. "
                    f"If its owner confirms the change, run `datasite peers remove {conflict}` "
                    "first."
                )
            identities[card.name], names[card.identity] = card.identity, card.name
            added[card.name] = format_fingerprint(card.identity)
        if added:
            db.execute(peers.insert(), [{"name": n, "identity": identities[n]} for n in added])
            audit_log.append_entry(db, "partners pinned", partners=added)
    return [Partner(card.name, format_fingerprint(card.identity)) for card in cards]


def unpin_partner(home: Home, name: str) -> int:
    """Unpin a partner. Return how many approvals that named it were revoked."""
    with home.write() as db:
        if name not in (pinned := get_pinned(db)):
            raise DatasiteError(f"There is no partner {name!r}. Pinned: {format_list(pinned)}.")
        db.execute(peers.delete().where(peers.c.name == name))
        audit_log.append_entry(db, "partner removed", name=name)
        revoked = [
            record
            for record in requests.select_live(db)
            if record.decision == "approved" and name in requests.load_document(db, record.id).sites
        ]
        requests.end_requests(db, revoked, f"{name} is no longer a partner of this site.")
    return sum(not record.all_answered for record in revoked)
