"""Researchers and their authentication. Only hashes of tokens and invite secrets are stored."""

import hashlib
import time
from typing import Any

from sqlalchemy import Connection, bindparam, select

from datasite.core.errors import AuthenticationError
from datasite.store.schema import invites, researchers
from datasite.store.statements import PreparedQuery

SELECT_BY_TOKEN_HASH = PreparedQuery(
    select(researchers.c.name).where(researchers.c.token_hash == bindparam("hash"))
)


def authenticate_token(db: Connection, token: bytes) -> str:
    row = SELECT_BY_TOKEN_HASH.first(db, hash=hash_secret(token))
    if row is None:
        raise AuthenticationError(
            "it does not know you. Ask its owner for an invite, and join with it."
        )
    return str(row[0])


def list_researchers(db: Connection) -> list[dict[str, Any]]:
    invited = db.scalars(select(invites.c.researcher).where(invites.c.expires > time.time()))
    joined = dict.fromkeys(invited) | {r.name: r.joined for r in db.execute(select(researchers))}
    return [{"name": name, "joined": joined[name]} for name in sorted(joined)]


def hash_secret(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
