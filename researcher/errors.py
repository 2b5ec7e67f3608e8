"""`StudyError`, its subclasses, and the decorator that raises them from the public API."""

import functools
from collections.abc import Callable

from datasite.core.errors import DatasiteError


class StudyError(DatasiteError):
    """A study cannot continue. The message gives the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """Make IPython show the message without a traceback."""
        return [f"StudyError: {self}"]


class UnknownNameError(StudyError, KeyError):
    """A lookup by site or dataset name failed."""

    __str__ = StudyError.__str__  # KeyError would put it in quotes


class UnreachableError(StudyError):
    """A site is down, its connection was lost, or it is temporarily unavailable."""

    def __init__(self, message: str, cause: str = "unreachable") -> None:
        super().__init__(message)
        self.cause = cause  # a short form for the progress bar


def make_no_answer_error(site: str) -> UnreachableError:
    return UnreachableError(f"{site} does not answer. Ask its owner.")


class NotAtSiteError(StudyError):
    """A site has no such request or dataset."""


class JobFailedError(StudyError):
    """A job failed at a site. `reason` is the reason code of its `Failure`."""

    def __init__(self, message: str, reason: int) -> None:
        super().__init__(message)
        self.reason = reason


def public_api[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Convert each DatasiteError to a StudyError, and strip internal traceback frames."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        error: BaseException
        try:
            return function(*args, **kwargs)
        except DatasiteError as caught:
            error = caught if isinstance(caught, StudyError) else StudyError(str(caught))
        except KeyboardInterrupt:
            error = KeyboardInterrupt()
        raise error.with_traceback(None) from None

    return wrapper
