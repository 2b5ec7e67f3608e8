"""A request's statuses and their transitions, and the descriptions of job failures."""

from enum import StrEnum

from datasite.core.text import escape_text
from datasite_proto.v1.request_pb2 import Failure

_FAILURE_DESCRIPTIONS = {
    Failure.CRASHED: "the job crashed its process",
    Failure.KILLED: "the job's process was killed",
    Failure.RAISED: "the job raised an exception",
    Failure.FORBIDDEN: "the job tried something that a site does not allow",
    Failure.WRONG_OUTPUT: "the job's result does not have the approved layout",
    Failure.NOT_FINITE: "the job returned a NaN, an infinity or a number too large to add",
    Failure.BAD_WEIGHT: "the job returned a weight that is negative or out of range",
    Failure.OUT_OF_TIME: "the job ran past the site's time limit",
    Failure.OUT_OF_MEMORY: "the job ran past the site's memory limit",
    Failure.OUT_OF_SPACE: "the job filled its scratch space",
}


def describe_failure(failure: Failure) -> str:
    description = _FAILURE_DESCRIPTIONS.get(failure.reason, "the job failed")
    if failure.tensor:
        return f"{description}, in {escape_text(failure.tensor)}"
    return f"{description}, at line {failure.line}" if failure.line else description


class Status(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    DENIED = "denied"
    WITHDRAWN = "withdrawn"
    REVOKED = "revoked"
    OUTDATED = "outdated"  # the data was replaced or removed
    # Stored once the request is closed. Until then, derived from the number of answered rounds.
    FINISHED = "finished"
    EXPIRED = "expired"  # never stored: derived from the current time


TRANSITIONS = {
    Status.PENDING: {Status.APPROVED, Status.DENIED, Status.WITHDRAWN, Status.OUTDATED},
    Status.APPROVED: {Status.REVOKED, Status.WITHDRAWN, Status.OUTDATED, Status.FINISHED},
}

# A finished request allows retries until it is closed: its last round may have failed at a partner.
RUNNABLE = {Status.APPROVED, Status.FINISHED}
