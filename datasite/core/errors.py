"""User-facing errors. Each message states the cause and the remedy."""

from collections.abc import Mapping


class DatasiteError(Exception):
    """Base class of user-facing errors. The CLI prints the message without a traceback."""


class RefusalError(DatasiteError):
    """An error that a site returns to a researcher. It never contains a data value."""


class AuthenticationError(RefusalError):
    """The caller has no valid token or invite."""


class NotFoundError(RefusalError):
    """The resource does not exist, or the caller is not authorised to see it."""


class InvalidMessageError(RefusalError):
    """Untrusted input does not conform to the protocol."""


class UnavailableError(RefusalError):
    """A site is temporarily unable to serve a call. The first sentence is a short cause."""


class DiskError(DatasiteError):
    """The disk is full or failing. This does not imply that the stored data is corrupt."""


def list_violations(rules: Mapping[str, object]) -> list[str]:
    """Return the messages of `rules`, a mapping from message to condition, that are not met."""
    return [message for message, is_met in rules.items() if not is_met]
