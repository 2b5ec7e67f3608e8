"""Formatting of messages, and escaping of untrusted text for terminals."""

import re
import time
from collections.abc import Iterable

from datasite.core.errors import InvalidMessageError

SHORT_ID_LENGTH = 8
_NAME = re.compile(r"\w([\w .@'-]{0,62}[\w.])?")
# Printable according to Python, but invisible: fillers, joiners and variation selectors.
_INVISIBLE = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)


def escape_text(text: str) -> str:
    """Escape control characters, line breaks, direction marks and invisible characters."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else _escape_char(c) for c in text)
    return text if text.isascii() else _INVISIBLE.sub(lambda match: _escape_char(match[0]), text)


def _escape_char(character: str) -> str:
    return character.encode("unicode_escape").decode()


def to_single_line(text: str) -> str:
    """Collapse whitespace to single spaces, then apply `escape_text`."""
    return escape_text(re.sub(r"[ \t\r\n]+", " ", text).strip(" "))


def truncate_text(text: str, max_length: int) -> str:
    line = to_single_line(text)
    return line if len(line) <= max_length else line[: max_length - 3] + "..."


def escape_lines(text: str) -> str:
    """Apply `escape_text` to each line, splitting exactly where Python's parser does."""
    return "\n".join(escape_text(line.expandtabs()) for line in re.split(r"\r\n|\r|\n", text))


def check_name(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name) or escape_text(name) != name:
        raise InvalidMessageError(
            f"{name[:80]!r} cannot name a {kind}. Use up to 64 letters and digits; "
            "spaces and . _ - @ ' are allowed between them."
        )
    return name


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quote_level(level: str) -> str:
    """Escape a categorical level, and quote it if it contains a comma."""
    return f'"{escape_text(level)}"' if "," in level else escape_text(level)


def format_list(items: Iterable[str], max_count: int | None = 12) -> str:
    """Join `items` as "a, b and c". Items beyond `max_count` are replaced by their count."""
    words = [escape_text(item) for item in items]
    if max_count and len(words) > max_count:
        words[max_count - 1 :] = [f"{len(words) - max_count + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "none"


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
