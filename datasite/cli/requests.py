"""`datasite requests` and `datasite review`."""

import sys
from collections.abc import Iterator, Sequence
from json import dumps, loads
from typing import Annotated, Any

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, YesOption, print_output
from datasite.core.errors import DatasiteError
from datasite.core.text import escape_lines, escape_text, format_count, format_time, truncate_text
from datasite.request.status import Status
lazy from datasite.cli.review_screen import render_review
lazy from datasite.cli.review_text import format_headline
lazy from datasite.services import decisions, requests
lazy from datasite.services.review.builder import Review, build_review
lazy from datasite.services.review.dry_run import StepOutcome, dry_run_request
lazy from datasite.store.home import Home

app = terminal.create_app("Researchers' requests, and your decisions on them.")

IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="A request's id, or the start of it.")
]
ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="The researcher reads this.")]
_MAX_PURPOSE_LENGTH = 60
_MAX_PREVIEW_TENSORS = 20
_MAX_PREVIEW_VALUES = 4


@app.command("list")
def list_requests(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List every request, oldest first."""
    with Home(home) as site:
        records = requests.list_requests(site)
    if json:
        keys = ["id", "status", "researcher", "dataset", "purpose", "reason"]
        keys += ["received", "expires", "rounds", "answered", "retries_left"]
        return terminal.print_json([{name: getattr(r, name) for name in keys} for r in records])
    rows = []
    for r in records:
        rounds = f"{sum(r.answered)}/{sum(r.rounds)}"
        purpose = truncate_text(r.purpose, _MAX_PURPOSE_LENGTH)
        rows.append([r.short_id, r.status, r.researcher, r.dataset, rounds, purpose])
    headings = ["id", "status", "researcher", "dataset", "rounds", "purpose"]
    return terminal.print_table(None, headings, rows, "No requests yet.")


@app.command()
def show(id: IdArgument, home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Show a request's review, with the exact code that would run."""
    with Home(home) as site:
        review = build_review(site, id)
    if json:
        terminal.print_json(review)
    else:
        render_review(review)


@app.command("try")
def try_request(id: IdArgument, home: HomeOption = DEFAULT_HOME) -> None:
    """Run a request's job on the mock, in the sandbox."""
    with Home(home) as site:
        _run_dry_run(site, requests.find_request(site, id).id)


@app.command()
def approve(
    id: IdArgument,
    expose: Annotated[
        list[str] | None,
        typer.Option(metavar="a,b", help="Allow another roster, naming the sites that it exposes."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    yes: YesOption = False,
) -> None:
    """Show a request, and approve it if you confirm. With no terminal, it needs --yes."""
    with Home(home) as site:
        record, exposed = requests.find_request(site, id), terminal.split_commas(expose)
        if not yes and record.status is Status.PENDING:
            if not sys.stdin.isatty():
                raise DatasiteError(
                    f"Request {record.short_id} was not approved: there is no terminal to confirm "
                    f"at. Read it with `datasite requests show {record.short_id}`, then pass --yes."
                )
            render_review(review := build_review(site, record.id, exposed))
            if review.blockers:
                raise DatasiteError(f"Request {record.short_id} was not approved.")
            print_output(f"\n{format_headline(review)}")
            terminal.confirm_action("Approve it?", yes)
        _approve_request(site, record.id, exposed)


@app.command()
def deny(id: IdArgument, reason: ReasonOption, home: HomeOption = DEFAULT_HOME) -> None:
    """Deny a pending request."""
    with Home(home) as site:
        _end_request(site, id, Status.DENIED, reason)


@app.command()
def revoke(id: IdArgument, reason: ReasonOption = "", home: HomeOption = DEFAULT_HOME) -> None:
    """Revoke an approval, and stop any running round."""
    with Home(home) as site:
        _end_request(site, id, Status.REVOKED, reason)


@app.command()
def retries(
    id: IdArgument,
    retry_count: Annotated[int, typer.Argument(metavar="N")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Allow N more retries, so that a study can resume."""
    with Home(home) as site:
        record = decisions.add_retries(site, id, retry_count)
    left = format_count(record.retries_left, "retry", "retries")
    print_output(f"Request {record.short_id} now has {left} left.")


@app.command()
def output(id: IdArgument, home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Show each round's output, tracebacks and your site's statistics."""
    with Home(home) as site:
        history = requests.list_rounds(site, id)
    if json:
        # JSON has no NaN, so it is encoded as a string.
        return terminal.print_json(loads(dumps([vars(r) for r in history]), parse_constant=str))
    for row in history:
        print_output(f"Round {row.round} of {row.step}, {format_time(row.started)}: {row.outcome}")
        for name, value in row.figures.items():
            print_output(f"  {_format_statistic(name, value)}")
        _print_job_output(row.output)
    return None if history else print_output("No round has run yet.")


def _format_statistic(name: str, value: Any) -> str:
    if name == "withheld":
        outcome = "withheld, for a small count" if value else "sent"
        return f"Your per-site statistics were {outcome}."
    return f"{name} = {value:.15g}" if isinstance(value, float) else f"{name} = {value}"


def review_requests(
    home: HomeOption = DEFAULT_HOME,
    yes: Annotated[
        bool, typer.Option("--yes", help="Show each, and approve those that have no warning.")
    ] = False,
) -> None:
    """Review each pending request, and decide on it."""
    with Home(home) as site:
        pending = requests.list_pending_requests(site)
        for number, record in enumerate(pending, 1):
            # The status may have changed while the owner read the earlier requests.
            review = build_review(site, record.id)
            label = f"Request {record.short_id}"
            if review.status is not Status.PENDING:
                print_output(f"\n{label} is now {review.status}.")
                continue
            render_review(review)
            print_output(f"\n{number} of {len(pending)}: {format_headline(review)}")
            if not yes:
                if not _prompt_for_decision(site, review):
                    return
            elif review.blockers:
                print_output(f"{label} stays pending.")
            elif review.warnings:
                print_output(
                    f"{label} stays pending, because it has a warning. If you "
                    f"accept that, run `datasite requests approve {record.short_id}`."
                )
            else:
                _approve_request(site, record.id)
        print_output("That was the last one." if pending else "Nothing is pending.")


def _prompt_for_decision(site: Home, review: Review) -> bool:
    """Prompt until the owner decides, skips or quits. Return False if they quit."""
    question = "[d]eny, [t]ry on the mock, [s]kip or [q]uit?"
    if not review.blockers:
        question = f"[a]pprove, {question}"
    advice = "use `datasite requests approve` or `deny`"
    while True:
        answer = terminal.prompt_text(question, advice).lower()
        if answer in ("s", "skip", "q", "quit"):
            return answer.startswith("s")
        reason = None
        if answer in ("d", "deny"):
            reason = terminal.prompt_text("Why? The researcher reads this:", advice)
        try:
            if reason is not None:
                _end_request(site, review.id, Status.DENIED, reason)
            elif answer in ("a", "approve"):
                _approve_request(site, review.id)
            elif answer in ("t", "try"):
                _run_dry_run(site, review.id)
        except DatasiteError as error:
            print_output(str(error))
        if requests.find_request(site, review.id).status is not Status.PENDING:
            return True


def _run_dry_run(site: Home, request_id: str) -> None:
    terminal.print_notice("Starting a sandboxed worker...")
    for outcome in dry_run_request(site, request_id):
        _print_job_output(outcome.output)
        print_output("\n".join(_format_outcome(outcome)))


def _format_outcome(outcome: StepOutcome) -> Iterator[str]:
    prefix = "On the mock, with made-up inputs,"
    if outcome.failure:
        yield f"{prefix} {outcome.failure}."
        return
    yield f"{prefix} {outcome.step} returned what the request says:"
    yield f"  weight = {outcome.weight:g}"
    for name, array in list(outcome.tensors.items())[:_MAX_PREVIEW_TENSORS]:
        values = [f"{float(value):.4g}" for value in array.reshape(-1)[:_MAX_PREVIEW_VALUES]]
        ellipsis = ", ..." if array.size > _MAX_PREVIEW_VALUES else ""
        yield f"  {escape_text(name)} = {', '.join(values)}{ellipsis}"
    if len(outcome.tensors) > _MAX_PREVIEW_TENSORS:
        yield f"  and {len(outcome.tensors) - _MAX_PREVIEW_TENSORS:,} more"


def _print_job_output(text: str) -> None:
    if text.strip():
        print("  | " + escape_lines(text.rstrip()).replace("\n", "\n  | "))


def _approve_request(site: Home, prefix: str, expose: Sequence[str] = ()) -> None:
    record = decisions.approve_request(site, prefix, expose)
    rounds = format_count(sum(record.rounds), "round")
    print_output(f"Approved {record.short_id} for {rounds}, until {format_time(record.expires)}.")


def _end_request(site: Home, prefix: str, status: Status, reason: str) -> None:
    record = decisions.end_request(site, prefix, status, reason)
    note = " It can run no more retries." if record.status is Status.FINISHED else ""
    print_output(f"Request {record.short_id} is {record.status}.{note}")
