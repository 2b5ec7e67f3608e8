"""Researcher access: creating and redeeming invites, and listing and removing researchers."""

import secrets
import time
from dataclasses import dataclass

from cryptography.hazmat.primitives.serialization import Encoding
from sqlalchemy import Connection, select

from datasite.core.errors import AuthenticationError, DatasiteError
from datasite.core.text import check_name, format_list
from datasite.store import audit_log, requests, schema
from datasite.store import researchers as researcher_store
from datasite.store.home import Home
from datasite.store.identity import read_tls
from datasite.store.researchers import SELECT_BY_TOKEN_HASH, hash_secret
from datasite.store.schema import invites, researchers
from datasite.transport import TOKEN_BYTES
from datasite.transport.codec import encode_code
from datasite_proto.v1.site_pb2 import Invite

INVITE_DAYS = 14


@dataclass(frozen=True)
class Researcher:
    name: str
    joined: float | None  # None until an invite is redeemed


def list_researchers(home: Home) -> list[Researcher]:
    with home.read() as db:
        return [Researcher(**row) for row in researcher_store.list_researchers(db)]


def create_invite(home: Home, researcher: str) -> str:
    """Return a single-use invite code that is valid for INVITE_DAYS days."""
    check_name(researcher, "researcher")
    message = Invite(
        site=home.card,
        address=home.settings.public_address,
        relayed=bool(home.settings.relay),
        certificate=read_tls(home.path)[1].public_bytes(Encoding.DER),
        researcher=researcher,
        secret=secrets.token_bytes(TOKEN_BYTES),
    )
    row = {"secret_hash": hash_secret(message.secret), "researcher": researcher}
    expires = time.time() + INVITE_DAYS * 86400
    with home.write() as db:
        db.execute(invites.insert(), row | {"expires": expires})
        audit_log.append_entry(db, "researcher invited", name=researcher)
    return encode_code(message)


def redeem_invite(home: Home, secret: bytes, token: bytes) -> str:
    """Exchange an invite for `token`, replacing any earlier token. Return the researcher."""
    valid = (invites.c.secret_hash == hash_secret(secret)) & (invites.c.expires > time.time())
    with home.read() as db:  # an unauthenticated caller must not be able to take the write lock
        researcher = db.scalar(select(invites.c.researcher).where(valid))
    if researcher and len(token) == TOKEN_BYTES:
        with home.write() as db:
            token_owner = SELECT_BY_TOKEN_HASH.first(db, hash=hash_secret(token))
            is_token_in_use = token_owner not in (None, [researcher])
            if not is_token_in_use and db.execute(invites.delete().where(valid)).rowcount:
                row = {"name": researcher, "token_hash": hash_secret(token), "joined": time.time()}
                db.execute(researchers.insert().prefix_with("OR REPLACE"), row)
                audit_log.append_entry(db, "researcher joined", name=researcher)
                return str(researcher)
    raise AuthenticationError(
        "that invite has been used or has expired. Ask its owner for a new one."
    )


def check_researcher_exists(home: Home, name: str) -> None:
    with home.read() as db:
        _check_exists(db, name)


def _check_exists(db: Connection, name: str) -> None:
    names = [row["name"] for row in researcher_store.list_researchers(db)]
    if name not in names:
        raise DatasiteError(f"There is no researcher {name!r}. Known: {format_list(names)}.")


def remove_researcher(home: Home, name: str) -> None:
    """Delete a researcher's token and invites, and end their requests."""
    with home.write() as db:
        _check_exists(db, name)
        db.execute(researchers.delete().where(researchers.c.name == name))
        db.execute(invites.delete().where(invites.c.researcher == name))
        audit_log.append_entry(db, "researcher removed", name=name)
        live_requests = requests.select_live(db, schema.requests.c.researcher == name)
        requests.end_requests(db, live_requests, "The owner removed this researcher.")
