"""Renders a review in the terminal. Long lines wrap, so that no part of a request is cut off."""

from rich.console import Console
from rich.rule import Rule
from rich.syntax import Syntax
from rich.text import Text

from datasite.cli.review_text import format_changes, format_sections
from datasite.cli.terminal import create_rich_console
from datasite.core.text import SHORT_ID_LENGTH, escape_lines, escape_text
from datasite.services.review.builder import Review

_CHANGE_STYLES = {"+": "green", "-": "red"}
_MIN_TEXT_WIDTH = 20


def render_review(review: Review) -> None:
    console = create_rich_console()
    _render_heading(console, f"Request {review.id[:SHORT_ID_LENGTH]}, {review.status}")
    sections = format_sections(review)
    label_width = max(map(len, sections)) + 2
    for label, lines in sections.items():
        for index, line in enumerate(map(escape_text, lines)):
            margin = Text(("" if index else label).ljust(label_width), "bold")
            _render_wrapped(console, margin, Text(line), indent=2 * line.startswith(" "))
    render_code(console, review.request.code)
    if comparison := review.comparison:
        previous_id = comparison.previous_id[:SHORT_ID_LENGTH]
        decision = comparison.previous_decision or "NEVER approved"
        _render_heading(console, f"What changed since {previous_id}, which you {decision}")
        changes = [*map(escape_text, format_changes(review.request, comparison))]
        for line in changes:
            style = _CHANGE_STYLES.get(line[0], "")
            _render_wrapped(console, Text(line[:2], style), Text(line[2:], style), indent=2)
        if not changes:
            console.print("Nothing.")
    for title, marker, style, messages in (
        ("Worth a second look", "! ", "bold yellow", [w.message for w in review.warnings]),
        ("You cannot approve this as it stands", "x ", "bold red", review.blockers),
    ):
        if messages:
            _render_heading(console, title)
        for message in messages:
            _render_wrapped(console, Text(marker, style), Text(escape_text(message)))


def render_code(console: Console, source: str) -> None:
    if not (code := escape_lines(source).rstrip("\n")):
        return
    _render_heading(console, "The code that would run")
    lines = code.split("\n")
    digits = max(3, len(str(len(lines))))
    if not console.is_terminal:  # unwrapped, so that a pager or a file gets the exact text
        print("\n".join(f"{n:>{digits}}  {line}".rstrip() for n, line in enumerate(lines, 1)))
        return
    highlighted = Syntax(code, "python", theme="ansi_dark").highlight(code)
    if highlighted.plain.rstrip("\n") != code:  # highlighting must not alter the text
        highlighted = Text(code)
    marker = ">" if console.options.ascii_only else "\u21aa"
    for number, line in enumerate(highlighted.split("\n", allow_blank=True)[: len(lines)], 1):
        margin = Text(f"{number:>{digits}}  ", "dim")
        _render_wrapped(console, margin, line, indent=4, marker=marker)


def _render_heading(console: Console, title: str) -> None:
    console.print()
    console.print(Rule(Text(title, "bold"), align="left", style="dim"))


def _render_wrapped(
    console: Console, margin: Text, text: Text, indent: int = 0, marker: str = ""
) -> None:
    """Print `text` after `margin`. Continuation lines get `marker` and a hanging `indent`."""
    width = max(console.width - margin.cell_len, _MIN_TEXT_WIDTH)
    lines = [text]
    if text.cell_len > width:
        first = text.wrap(console, width, overflow="fold", no_wrap=False)[0]
        indent = min(indent + len(text) - len(text.plain.lstrip()), width // 2)
        rest = text[len(first) :]
        rest = rest[len(rest) - len(rest.plain.lstrip()) :]
        lines = [first, *rest.wrap(console, width - indent, overflow="fold", no_wrap=False)]
    continuation = Text(f"{marker}  ".rjust(margin.cell_len) + " " * indent, "dim")
    for index, line in enumerate(lines):
        row = Text.assemble(continuation if index else margin, line)
        row.rstrip()
        console.print(row, soft_wrap=True)
