"""Operating a site: `datasite status`, `doctor`, `backup`, `restore` and `renew`."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, print_output
from datasite.core.text import SHORT_ID_LENGTH, format_count, format_list, format_time
lazy from datasite.operations import status
lazy from datasite.operations.backup import create_backup, restore_backup
lazy from datasite.operations.doctor import FAILED, run_checks
lazy from datasite.store import identity
lazy from datasite.store.home import Home

_BackupFile = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a ZIP file.")]


def show_status(
    local: Annotated[
        bool, typer.Option("--local", help="Check only the daemon, and not its relay or disk.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
) -> None:
    """Show the site's status. Exits with 1 unless it can run rounds."""
    with Home(home) as site:
        site_status = status.get_site_status(site, local_only=local)
    if json:
        terminal.print_json(site_status)
    else:
        _render_status(site_status)
    raise typer.Exit(int(site_status.daemon != status.SERVING))


def _render_status(site: status.SiteStatus) -> None:
    print_output(f"{site.name} is {site.daemon}. {site.problem}".strip())
    days_left = (site.certificate_ends - time.time()) / 86400
    advice = ". Run `datasite renew`." if days_left < status.RENEWAL_WARNING_DAYS else ""
    pending = format_count(len(site.pending), "request")
    lines = {
        "Relay" if site.relay else "Address": site.relay or site.address,
        "Datasets": format_list(site.datasets),
        "Certificate": f"until {format_time(site.certificate_ends)}{advice}",
        "Pending": f"{pending}. Run `datasite review`." if site.pending else "none",
        "Running": format_count(len(site.running), "request") if site.running else "none",
    }
    for label, text in lines.items():
        print_output(f"{label:<13}{text}")
    for request in site.running:
        rounds = f"{request.answered:,} of {format_count(request.rounds, 'round')}"
        if request.last_round:
            rounds += f", the last at {format_time(request.last_round)}"
        short_id = request.id[:SHORT_ID_LENGTH]
        print_output(f"  {short_id}  {request.researcher} on {request.dataset}: {rounds}")


def doctor(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Check that the site can work on this machine. Exits with 1 if a check fails."""
    findings = []
    for finding in run_checks(home):
        findings.append(finding)
        if not json:
            result = finding.result.upper() if finding.result == FAILED else finding.result
            label = f"{result:<9}{finding.check}"
            for prefix, text in ((label, finding.finding), ("", finding.remedy)):
                if text:
                    print_output(f"{prefix:<22}{text}")
    if json:
        terminal.print_json(findings)
    raise typer.Exit(int(any(finding.result == FAILED for finding in findings)))


def backup(file: _BackupFile, home: HomeOption = DEFAULT_HOME) -> None:
    """Save the site's keys, settings and data in one file. The daemon may be running."""
    with _exit_on_sigterm(), Home(home) as site:
        file = create_backup(site, file)
    print_output(f"Saved {site.name} in {file} ({file.stat().st_size / 2**20:,.1f} MB).")
    print_output("It holds the site's keys and data, unencrypted. Guard it as you do the home.")


def restore(file: _BackupFile, home: HomeOption = DEFAULT_HOME) -> None:
    """Make a home from a backup. Its open requests and unused invites are ended."""
    with _exit_on_sigterm():
        restored = restore_backup(file, home)
    print_output(
        f"Restored {restored.manifest.site} in {home.expanduser().resolve()}, as it was at "
        f"{format_time(restored.manifest.made)}.\n"
        f"Ended {format_count(restored.requests, 'open request')} and "
        f"{format_count(restored.invites, 'unused invite')}, "
        "since a backup cannot know what was spent or revoked later.\n"
        "These are back. Remove again any that you had removed since:\n"
        f"  Researchers  {format_list(restored.researchers, None)}\n"
        f"  Partners     {format_list(restored.partners, None)}\n"
        f"  Datasets     {format_list(restored.datasets, None)}\n"
        f"  Budgets      {format_list(restored.budgets, None)}\n"
        "Those privacy budgets are closed, since more may have been spent. Set each again with "
        "`datasite data budget`, less that spending, and any that you first set after the backup.\n"
        "Next: `datasite doctor`, then start the daemon. Never run two copies of one site."
    )


def renew(home: HomeOption = DEFAULT_HOME) -> None:
    """Replace the TLS key and certificate. Nobody needs a new invite or card."""
    with Home(home) as site:
        expiry = format_time(identity.renew_certificate(site).not_valid_after_utc.timestamp())
        print_output(f"{site.name} has a new TLS key and certificate, valid until {expiry}.")
        print_output("A running daemon uses them at once, and researchers follow by themselves.")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that cleanup removes the partial copy of the data."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
