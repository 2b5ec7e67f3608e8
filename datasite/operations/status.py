"""A site's status, from its database and a health check of its daemon."""

from dataclasses import dataclass

from sqlalchemy import Connection, select

from datasite.core.errors import DiskError
from datasite.core.files import is_locked
from datasite.request.status import Status
from datasite.store import datasets, requests, schema
from datasite.store.home import DAEMON_LOCK, Home
from datasite.store.identity import read_tls
from datasite.store.requests import RequestRecord
lazy from datasite.daemon import health

SERVING, STOPPED, NOT_ANSWERING = "serving", "stopped", "not answering"
RELAY_UNREACHABLE, DISK_FULL = "cut off", "unable to write"
RENEWAL_WARNING_DAYS = 30


@dataclass(frozen=True)
class RequestProgress:
    id: str
    researcher: str
    dataset: str
    rounds: int
    answered: int
    last_round: float | None


@dataclass(frozen=True)
class SiteStatus:
    name: str
    daemon: str
    problem: str
    address: str | None
    relay: str | None
    datasets: list[str]
    pending: list[RequestProgress]
    running: list[RequestProgress]
    certificate_ends: float


def get_site_status(home: Home, local_only: bool = False) -> SiteStatus:
    """Return the status of the site at `home`.

    With `local_only`, skip the relay and disk checks, whose failures a restart would not fix.
    """
    settings = home.settings
    with home.read() as db:
        live, last_rounds = requests.select_live(db), _get_last_round_times(db)
        names = datasets.list_names(db)
    pending = [_get_progress(r, last_rounds) for r in live if r.status is Status.PENDING]
    running = [_get_progress(r, last_rounds) for r in live if r.status is Status.APPROVED]
    expiry = read_tls(home.path)[1].not_valid_after_utc.timestamp()
    daemon, problem = get_daemon_state(home, via_relay=not local_only)
    if not local_only:
        try:
            home.check_writable()
        except DiskError as error:
            daemon = DISK_FULL if daemon == SERVING else daemon
            problem = f"{error} {problem}".strip()
    address, relay = (None, settings.relay) if settings.relay else (settings.address, None)
    return SiteStatus(home.name, daemon, problem, address, relay, names, pending, running, expiry)


def get_daemon_state(home: Home, via_relay: bool = True) -> tuple[str, str]:
    """Return the daemon's state and, unless it is serving, the problem and its remedy."""
    if not is_locked(home.path / DAEMON_LOCK):
        return STOPPED, "Start it with `datasite serve`, or start its service."

    if problem := health.probe_daemon(home):
        return NOT_ANSWERING, f"{problem.rstrip('.')}. Read its log, and restart it."
    if via_relay and home.settings.relay and (problem := health.probe_daemon(home, via_relay=True)):
        return RELAY_UNREACHABLE, (
            f"{problem.rstrip('.')}. Check that the relay at {home.settings.relay} is running, "
            "and that the firewall lets this machine connect to it."
        )
    return SERVING, ""


def _get_last_round_times(db: Connection) -> dict[str, float | None]:
    """Return when each approved request's last round started."""
    table, rounds = schema.requests, schema.rounds
    latest = select(rounds.c.started).where(rounds.c.request == table.c.id)
    latest = latest.order_by(rounds.c.number.desc()).limit(1)
    query = select(table.c.id, latest.scalar_subquery()).where(table.c.status == Status.APPROVED)
    return dict(db.execute(query).all())


def _get_progress(record: RequestRecord, last_rounds: dict[str, float | None]) -> RequestProgress:
    rounds, answered, started = sum(record.rounds), sum(record.answered), last_rounds.get(record.id)
    return RequestProgress(record.id, record.researcher, record.dataset, rounds, answered, started)
