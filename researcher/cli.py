"""The `researcher` command-line interface."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import researcher
from datasite.cli import terminal
from datasite.cli.terminal import JsonOption
from datasite.core.errors import DatasiteError
from datasite.core.text import SHORT_ID_LENGTH, format_time
lazy from researcher.coordinator import event_loop
lazy from researcher.simulation.demo import run_demo

app = terminal.create_app(
    "Join sites and follow your studies. The rest is Python: `import researcher`."
)
terminal.add_version_option(app)

HomeOption = Annotated[
    Path | None,
    typer.Option(
        envvar="RESEARCHER_HOME",
        show_default="~/.datasite-researcher",
        metavar="DIR",
        help="The directory that stores your credentials.",
    ),
]
PlotOption = Annotated[Path, typer.Option(help="The output path of the plot.")]


@app.command()
def join(
    invites: Annotated[
        list[str], typer.Argument(metavar="INVITE...", help="An invite, or a file with one.")
    ],
    home: HomeOption = None,
) -> None:
    """Join sites with the invites that their owners issued."""
    errors = []
    for number, invite in enumerate(invites, 1):
        try:
            terminal.print_output(f"Joined {researcher.join(terminal.read_code(invite), home)}.")
        except DatasiteError as error:
            errors.append(f"Invite {number}: {error}" if len(invites) > 1 else str(error))
    if errors:
        raise DatasiteError("\n".join(errors))


@app.command("sites")
def list_sites(home: HomeOption = None, json: JsonOption = False) -> None:
    """List the sites that you have joined, with their datasets."""
    with researcher.connect(home) as sites:
        calls = {name: site.fetch_datasets() for name, site in sites.items()}
        outcomes = event_loop.run_blocking(event_loop.gather_outcomes(calls))
    records, rows = [], []
    for name, site in sites.items():
        outcome = outcomes[name]
        datasets = [] if isinstance(outcome, DatasiteError) else list(outcome.values())
        problem = str(outcome) if isinstance(outcome, DatasiteError) else ""
        items = [{"name": d.name, "version": d.version, "columns": d.columns} for d in datasets]
        record = {"name": name, "address": site.address, "datasets": items, "problem": problem}
        records.append(record)
        rows.append([name, site.address, problem or "; ".join(map(repr, datasets)) or "none"])
    terminal.print_table(records if json else None, ["site", "address", "datasets"], rows)


@app.command("studies")
def list_studies(home: HomeOption = None, json: JsonOption = False) -> None:
    """List your studies and their statuses. Exits with 1 if a site does not respond."""
    with researcher.connect(home) as sites:
        summaries, errors = sites.fetch_studies()
    rows = []
    for study in summaries:
        counts = [(s.rounds_answered, s.rounds) for s in study.status.values() if s.rounds]
        rounds = "{}/{}".format(*min(counts)) if counts else "?"
        date = format_time(study.submitted)[:10]
        rows.append([study.id[:SHORT_ID_LENGTH], date, study.overall_status, rounds, study.purpose])
    if summaries or not errors:
        headings = ["id", "submitted", "status", "rounds", "purpose"]
        as_json = [*map(asdict, summaries)] if json else None
        terminal.print_table(as_json, headings, rows, "You have no studies yet.")
    if errors:
        lines = [str(error) for error in errors.values()]
        if summaries:
            lines.append("The list covers only local records and the sites that responded.")
        raise DatasiteError("\n".join(lines))


@app.command()
def demo(plot: PlotOption = Path("datasite-demo.png")) -> None:
    """Train one model on four local hospitals, from the request to the plot."""
    if not plot.resolve().parent.is_dir() or plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise DatasiteError("--plot needs a .png, .pdf or .svg file, in an existing directory.")

    run_demo(plot)


def main() -> None:
    terminal.run_app(app)
