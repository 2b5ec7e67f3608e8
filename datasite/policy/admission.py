"""The rules that a request must satisfy to be accepted by a site and approved by its owner."""

import shlex
import time
from collections.abc import Collection

from sqlalchemy import Connection, func, select

from datasite.core.errors import RefusalError, list_violations
from datasite.core.settings import gigabytes_to_bytes
from datasite.core.text import format_count, format_list
from datasite.data.columns import get_common_dtype, normalize_name
from datasite.policy import ledger, rosters
from datasite.request.document import Request
from datasite.request.status import Status
from datasite.request.steps import count_bytes
from datasite.store import audit_log, datasets, peers, requests, schema
from datasite.store.home import Home
from datasite.store.requests import RequestRecord

_DAY_SECONDS = 86400


def admit_request(home: Home, researcher: str, request: Request) -> RequestRecord:
    """Store `request` as pending, or raise RefusalError listing every rule that it violates."""
    message, table = request.message, schema.requests
    member = request.find_member(home.card.identity)
    if member is None or (member.name, member.researcher) != (home.name, researcher):
        raise RefusalError("the request does not name this site and you. Submit one of your own.")
    with home.write() as db:
        if not requests.select_requests(db, table.c.id == request.id):
            violations = _find_rule_violations(home, db, request)
            violations += _find_quota_violations(home, db, researcher)
            if violations:
                raise RefusalError(" ".join(violations))
            zero_counts = [0] * len(request.steps)
            row = {
                "id": request.id,
                "researcher": researcher,
                "dataset": message.dataset,
                "purpose": message.purpose,
                "status": Status.PENDING,
                "reason": "",
                "received": time.time(),
                "expires": message.expires,
                "retries": message.retries,
                "last_number": 0,
                "rounds": [step.rounds for step in request.steps],
                "started": zero_counts,
                "answered": zero_counts,
            }
            db.execute(table.insert(), row)
            db.execute(schema.documents.insert(), {"id": request.id, "data": request.document})
            details = {"request": request.id, "researcher": researcher, "dataset": message.dataset}
            audit_log.append_entry(db, "request received", **details)
        return requests.get_request(db, request.id, researcher)


def _find_quota_violations(home: Home, db: Connection, researcher: str) -> list[str]:
    """Return a violation if `researcher` has reached the pending or daily request limit."""
    table, settings = schema.requests, home.settings
    by_researcher = table.c.researcher == researcher
    pending = requests.select_live(db, by_researcher, table.c.status == Status.PENDING)
    if len(pending) >= settings.pending_requests:
        limit = format_count(settings.pending_requests, "request")
        return [f"You have {limit} waiting, the site's limit. Withdraw one, or wait."]
    query = select(func.count()).where(by_researcher, table.c.received > time.time() - _DAY_SECONDS)
    if db.execute(query).scalar_one() >= settings.daily_requests:
        limit = format_count(settings.daily_requests, "request")
        return [f"The site accepts {limit} a day. Try again tomorrow."]
    return []


def _find_rule_violations(home: Home, db: Connection, request: Request) -> list[str]:
    """Return the rules that `request` violates, as messages that are safe for the researcher."""
    message, settings = request.message, home.settings
    dataset = datasets.get_dataset(db, message.dataset)
    description, member = dataset.description, request.find_member(home.card.identity)
    site_fields = {normalize_name(c.field.name): c.field for c in description.columns}
    mismatched = [
        field.name
        for field in message.columns
        if (site_field := site_fields.get(normalize_name(field.name))) is None
        or site_field.shape != field.shape
        or get_common_dtype([site_field.dtype, field.dtype]) != field.dtype != site_field.dtype
    ]
    # Count people without the person column: it is complete even if the others are nearly empty.
    visible = {normalize_name(field.name) for field in message.columns}
    visible = visible - {normalize_name(description.person)} or visible
    person_count = max(dataset.people_by_column.get(column, 0) for column in visible)
    tensor_bytes = max(
        count_bytes(tensors)
        for step in request.steps
        for tensors in (step.inputs, step.get_layout(len(request.sites)).tensors)
    )
    max_tensor_bytes = gigabytes_to_bytes(settings.tensors_gb)
    rules = {
        "The data has changed since you read its description. Submit the request again.": (
            member and member.dataset_version == description.version
        ),
        "The request mistakes a table for arrays, or arrays for a table.": (
            message.arrays == description.arrays
        ),
        f"The data lacks these columns, or has them in another type: {format_list(mismatched)}.": (
            not mismatched
        ),
        f"The site requires at least {settings.min_sites} sites in a sum. Add more.": (
            request.min_site_count >= settings.min_sites
        ),
        f"The site counts people by {description.person!r}, and so must a plan.": (
            not (request.plan and description.person)
            or normalize_name(request.plan.person) == normalize_name(description.person)
        ),
        f"The job would see fewer than {settings.min_people} people. Leave this site out.": (
            mismatched or person_count >= settings.min_people
        ),
        "The request has already expired. Submit it with a later expiry.": (
            message.expires > time.time()
        ),
        f"The request is over the site's limit of {settings.request_mb:g} MB. Shorten it.": (
            len(request.document) <= settings.request_mb * 2**20
        ),
        f"A round's tensors are over the site's limit of {settings.tensors_gb:g} GB. "
        "Ask its owner to raise tensors_gb.": tensor_bytes <= max_tensor_bytes,
    }
    violations = list_violations(rules)
    if request.plan:
        violations += request.plan.find_violations(message, description.person)
    return violations + ledger.find_violations(db, request)


def find_blockers(
    home: Home, db: Connection, request: Request, expose: Collection[str] = ()
) -> list[str]:
    """Return the reasons why the owner cannot approve a pending request.

    `expose` names the sites whose exposure by a roster change the owner has accepted.
    """
    blockers = _find_rule_violations(home, db, request)
    if unpinned := peers.find_unpinned(home, db, request):
        blockers.append(
            f"You have not pinned {format_list(unpinned)}, or not with the key that the request "
            "gives. A site that the researcher runs hides nothing: with enough of them, the sum "
            "is your data alone. Pin only a card that you got from that hospital's own owner, "
            "with `datasite peers add CARD`."
        )
    exposed = rosters.find_exposed_sites(db, request)
    if rosters.needs_override(db, request) and set(expose) != set(exposed):
        override = f"{request.short_id} --expose {shlex.quote(','.join(exposed))}"
        blockers.append(
            f"{request.message.dataset} was first approved with other partners. Subtracting one "
            f"sum from the other would show the statistics of {format_list(exposed, None)}. "
            f"Deny it; or, if their owners accept that, run `datasite requests approve {override}`."
        )
    return blockers


def get_approval_expiry(home: Home, request: Request) -> float:
    """Return the Unix time at which an approval given now would expire."""
    return min(request.message.expires, time.time() + home.settings.approval_days * _DAY_SECONDS)
