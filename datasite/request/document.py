"""Parses and validates a request: the document that every owner approves."""

import hashlib

from datasite.core.errors import InvalidMessageError, list_violations
from datasite.core.text import SHORT_ID_LENGTH, check_name
from datasite.data.columns import check_fields
from datasite.plans.base import PlanSpec, UnsupportedSpec
from datasite.plans.registry import decode_spec
from datasite.request.steps import Step
from datasite.transport.codec import parse_message
from datasite_crypto import MAX_SITES, MIN_SITES
from datasite_proto.v1 import request_pb2 as pb

PROTOCOL = 1
MAX_DOCUMENT_BYTES = 4 * 2**20
MAX_SOURCE_CHARACTERS = 500_000
MAX_PURPOSE_CHARACTERS = 2000
MAX_STEPS = 32
MAX_ENTRIES = 200_000  # in the layouts of all steps
MAX_RETRIES = 1000
_YEAR_3000 = 32_503_680_000


class Request:
    """A validated request document. Its ID is the SHA-256 hash of its bytes."""

    def __init__(self, document: bytes) -> None:
        if len(document) > MAX_DOCUMENT_BYTES:
            raise InvalidMessageError(
                "The request is over 4 MiB. Pass large constants as arguments."
            )
        self.document = document
        self.id = hashlib.sha256(document).hexdigest()
        self.short_id = self.id[:SHORT_ID_LENGTH]
        self.message = message = parse_message(pb.Request, document)
        size = message.ByteSize()
        message.DiscardUnknownFields()
        # Reject unknown fields, because the owner's review could not show them.
        if message.protocol != PROTOCOL or message.ByteSize() != size:
            raise InvalidMessageError(
                f"The request is not in protocol {PROTOCOL}, which this version of Datasite "
                "supports. Upgrade whichever side is older."
            )
        _validate_message(message)
        self.steps = _parse_steps(message)
        self.sites = [member.name for member in message.roster]
        self.min_site_count = message.min_sites or len(self.sites)  # required for a round
        self.plan = _parse_plan(message) if message.plan or message.plan_version else None

    def find_member(self, identity: bytes) -> pb.Member | None:
        return next((m for m in self.message.roster if m.identity == identity), None)


def _parse_plan(message: pb.Request) -> PlanSpec:
    """Decode the plan spec, and reject steps, code or columns that its review would not show."""
    plan = decode_spec(message.plan, message.plan_version)
    if isinstance(plan, UnsupportedSpec):
        return plan
    names = [step.name for step in message.steps]
    if (
        names != [name for name in plan.STEPS if name in names]
        or bool(message.source) != bool(plan.custom_model)
        or {*plan.column_names} != {field.name for field in message.columns}
    ):
        raise InvalidMessageError("The request's steps, code or columns are not those of its plan.")
    return plan


def _parse_steps(message: pb.Request) -> list[Step]:
    steps, entry_count, character_count = [], 0, 0
    for step in map(Step, message.steps):
        names = [name for name, _ in step.arguments] + [tensor.name for tensor in step.outputs]
        entry_count += len(names)
        character_count += sum(map(len, names))
        if entry_count > MAX_ENTRIES or character_count > 80 * MAX_ENTRIES:
            raise InvalidMessageError(
                "The request's layouts have too many entries. Stack them into arrays."
            )
        steps.append(step)
    return steps


def _validate_message(message: pb.Request) -> None:
    roster = message.roster
    rules = {
        f"A sum needs at least {MIN_SITES} sites, or it hides nobody. Add more sites.": (
            len(roster) >= MIN_SITES
        ),
        f"A roster names up to {MAX_SITES:,} sites, each once and with its key.": (
            len(roster) <= MAX_SITES
            and len({m.name for m in roster}) == len(roster)
            and len({m.identity for m in roster if len(m.identity) == 32}) == len(roster)
        ),
        f"Give the owners a purpose, in up to {MAX_PURPOSE_CHARACTERS:,} characters.": (
            message.purpose.strip() and len(message.purpose) <= MAX_PURPOSE_CHARACTERS
        ),
        f"The code is over {MAX_SOURCE_CHARACTERS:,} characters. Pass data as arguments.": (
            len(message.source) <= MAX_SOURCE_CHARACTERS
        ),
        f"A request has 1 to {MAX_STEPS} steps, each with the layout of its output.": (
            1 <= len(message.steps) <= MAX_STEPS
            and all(step.HasField("output") for step in message.steps)
        ),
        f"min_sites must be from {MIN_SITES} to the number of sites.": (
            not message.min_sites or MIN_SITES <= message.min_sites <= len(roster)
        ),
        f"A request may ask for at most {MAX_RETRIES:,} retries.": message.retries <= MAX_RETRIES,
        "The request's expiry is not a plausible date.": 0 < message.expires < _YEAR_3000,
    }
    if violations := list_violations(rules):
        raise InvalidMessageError(violations[0])
    check_name(message.dataset, "dataset")
    for member in roster:
        check_name(member.name, "site")
    check_fields(message.columns)
