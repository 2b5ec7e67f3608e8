"""`datasite log`."""

from typing import Annotated, Any

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, print_output
from datasite.core.text import SHORT_ID_LENGTH, format_count, format_list, format_time
lazy from datasite.services import audit
lazy from datasite.store.home import Home

_SUBJECT_DETAILS = {"name", "request", "partners", "researcher", "dataset", "step"}
_UNLABELLED_DETAILS = _SUBJECT_DETAILS | {"outcome", "reason"}
_NOTED_HELP = "Also check that a hash from an earlier --verify is still in it."


def log(
    verify: Annotated[bool, typer.Option("--verify", help="Check the hash chain.")] = False,
    noted: Annotated[str, typer.Option(metavar="HASH", help=_NOTED_HELP)] = "",
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
) -> None:
    """Show or verify the site's audit log."""
    if verify or noted:
        with Home(home) as site:
            chain = audit.verify_log(site, noted)
        if json:
            return terminal.print_json({"entries": chain.entry_count, "hash": chain.head_hash})
        return print_output(
            f"The audit log is intact: {format_count(chain.entry_count, 'entry', 'entries')}, "
            f"ending in\n{chain.head_hash}\n"
            "Whoever can write to this home could rewrite all of it. Keep that hash\n"
            "elsewhere, and pass it as --noted next time."
        )
    with Home(home) as site:
        entries = audit.list_entries(site)
    if json:
        return terminal.print_json(entries)
    headings = ["#", "time (UTC)", "event", "details"]
    return terminal.print_table(None, headings, [*map(_format_entry, entries)])


def _format_entry(entry: audit.AuditEntry) -> tuple[str, ...]:
    time = format_time(entry.time).removesuffix(" UTC")
    return str(entry.number), time, entry.event, _format_details(entry.details)


def _format_details(details: dict[str, Any]) -> str:
    parts = []
    for name, value in details.items():
        text = format_list(map(str, value), None) if isinstance(value, dict | list) else str(value)
        if name == "request":
            text = text[:SHORT_ID_LENGTH]
        parts.append(text if name in _UNLABELLED_DETAILS else f"{name} {text}")
    return ", ".join(parts)
