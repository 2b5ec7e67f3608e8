"""The roster rule: a dataset's first approval fixes the sites that it is aggregated with.

Subtracting two sums over different rosters reveals the contributions of the sites that differ.
"""

from sqlalchemy import Connection, func, select

from datasite.request.document import Request
from datasite.store.schema import rosters

_Roster = dict[str, tuple[str, int]]  # identity -> (site name, dataset version)


def record_roster(db: Connection, request: Request) -> None:
    row = {"dataset": request.message.dataset, "request": request.id}
    db.execute(rosters.insert(), row | {"members": _get_roster(request)})


def is_first_roster(db: Connection, request: Request) -> bool:
    return not _load_earlier_rosters(db, request)


def find_exposed_sites(db: Connection, request: Request) -> list[str]:
    """Return the sites that subtracting an earlier sum from this request's sum would expose."""
    roster = _get_roster(request)
    names = set()
    for earlier in _load_earlier_rosters(db, request):
        names |= {(earlier | roster)[site][0] for site in earlier.keys() ^ roster.keys()}
    return sorted(names)


def needs_override(db: Connection, request: Request) -> bool:
    """Return whether the roster of `request` differs from the dataset's first approved roster."""
    earlier = _load_earlier_rosters(db, request)
    return bool(earlier) and earlier[0].keys() != _get_roster(request).keys()


def find_changed_sites(db: Connection, request: Request) -> list[str]:
    """Return the sites whose dataset version changed since the last approval that named them."""
    earlier = _load_earlier_rosters(db, request, by_last_use=True)
    versions = {site: version for roster in earlier for site, (_, version) in roster.items()}
    return [
        name
        for site, (name, version) in _get_roster(request).items()
        if versions.get(site, version) != version
    ]


def _get_roster(request: Request) -> _Roster:
    return {m.identity.hex(): (m.name, m.dataset_version) for m in request.message.roster}


def _load_earlier_rosters(
    db: Connection, request: Request, by_last_use: bool = False
) -> list[_Roster]:
    """Return the distinct rosters of other requests, ordered by their first or last approval."""
    # Compare case-insensitively, so that renaming "heart" to "Heart" does not bypass the rule.
    same_dataset = rosters.c.dataset.collate("NOCASE") == request.message.dataset
    query = select(rosters.c.members).where(same_dataset, rosters.c.request != request.id)
    sort_key = (func.max if by_last_use else func.min)(rosters.c.id)
    return list(db.scalars(query.group_by(rosters.c.members).order_by(sort_key)))
