"""`datasite data`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from rich.text import Text

from datasite.cli import budget, terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, YesOption, print_output
from datasite.core.text import escape_text, format_count
from datasite.data.sources.options import DateOrder, Decimal, Progress, ReadOptions
lazy from datasite.data import summary
lazy from datasite.data.dataset import Dataset
lazy from datasite.services import datasets, imports
lazy from datasite.store.home import Home

app = terminal.create_app("The datasets that researchers may ask about.")
_PROGRESS_INTERVAL_SECONDS = 5.0

ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="a,b,c", help="Name the columns of a file with no header, or pick some."),
]
MissingOption = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="A value that means missing. Repeatable.")
]
_PERSON_HELP = "The column that says whose row it is, if people have several."
_NEW_PERSON_HELP = f"{_PERSON_HELP} A new version keeps the last one's; '' drops it."
PersonOption = Annotated[str, typer.Option(metavar="COLUMN", help=_PERSON_HELP)]


@app.command()
def add(
    dataset: str,
    file: Annotated[Path, typer.Argument(help="CSV, TSV, XLSX, Parquet or NPZ.")],
    mock: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Synthetic rows to use as the mock.")
    ] = None,
    person: Annotated[str | None, typer.Option(metavar="COLUMN", help=_NEW_PERSON_HELP)] = None,
    columns: ColumnsOption = None,
    missing: MissingOption = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="a,b,c", help="Columns to keep exactly as written.")
    ] = None,
    encoding: Annotated[
        str, typer.Option(help="Of a text file.", show_default="utf-8")
    ] = "utf-8-sig",
    sheet: Annotated[str | None, typer.Option(help="Of a workbook with several.")] = None,
    header_row: Annotated[int | None, typer.Option(min=1, help="The row of column names.")] = None,
    decimal: Annotated[Decimal | None, typer.Option(help="The decimal mark, if unclear.")] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="Day or month first, if unclear.")] = None,
    first_year: Annotated[
        int | None,
        typer.Option(min=1000, max=9900, metavar="YEAR", help="The earliest two-digit year."),
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    yes: YesOption = False,
) -> None:
    """Import a file, after showing what researchers will see of it."""
    columns, text = terminal.split_commas(columns), terminal.split_commas(text)
    options = ReadOptions(
        columns, missing or (), text, encoding, sheet, header_row, decimal, dates, first_year
    )
    with Home(home) as site:
        with _report_progress() as progress:
            prepared = imports.prepare_import(site, dataset, file, mock, person, options, progress)
        for note in prepared.table.notes:
            print_output(f"Note: {escape_text(note)}")
        _render_dataset(prepared.dataset)
        if not prepared.has_enough_people:
            print_output(
                f"No job can run on it: this site wants {site.settings.min_people} people."
            )
        question = "Publish this?"
        if prepared.is_replacement:
            question = f"Replace {dataset}, ending its requests and approvals?"
        terminal.confirm_action(question, yes)
        with _report_progress() as progress:
            progress(f"Storing {format_count(prepared.table.rows, 'row')}")
            version = imports.add_dataset(
                site, dataset, prepared.dataset, prepared.table, prepared.mock
            )
    print_output(f"Added {dataset}, version {version}.")


@app.command("list")
def list_datasets(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List the datasets."""
    with Home(home) as site:
        entries = [*map(_dataset_to_json, datasets.list_datasets(site))]
    headings = ["name", "version", "rows", "people", "columns"]
    rows = [[*(str(e[key]) for key in headings[:-1]), str(len(e["columns"]))] for e in entries]
    empty = "No datasets yet. Add one with `datasite data add DATASET FILE`."
    terminal.print_table(entries if json else None, headings, rows, empty)


@app.command()
def show(dataset: str, home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Show what researchers see of a dataset."""
    with Home(home) as site:
        published = datasets.get_dataset(site, dataset)
    if json:
        terminal.print_json(_dataset_to_json(published))
    else:
        _render_dataset(published)


@app.command()
def remove(dataset: str, home: HomeOption = DEFAULT_HOME, yes: YesOption = False) -> None:
    """Erase a dataset, and end its requests."""
    with Home(home) as site:
        rows = format_count(datasets.get_dataset(site, dataset).rows, "row")
        terminal.confirm_action(f"Erase the {rows} of {dataset}, and end its requests?", yes)
        imports.remove_dataset(site, dataset)
    print_output(f"Removed {dataset}.")


app.command()(budget.budget)


@contextmanager
def _report_progress() -> Iterator[Progress]:
    """Report the current stage: with a spinner on a terminal, otherwise as throttled lines."""
    console = terminal.create_rich_console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda stage: status.update(Text(stage))
        return
    last_printed = time.monotonic()

    def print_throttled(stage: str) -> None:
        nonlocal last_printed
        if time.monotonic() - last_printed >= _PROGRESS_INTERVAL_SECONDS:
            last_printed = time.monotonic()
            terminal.print_notice(f"{stage}...")

    yield print_throttled


def _dataset_to_json(dataset: Dataset) -> dict[str, Any]:
    description = dataset.description
    rows = summary.format_rows(description)
    return {
        "name": description.name,
        "version": description.version,
        "rows": dataset.rows,
        "people": dataset.people,
        "columns": [dict(zip(summary.COLUMN_HEADERS, row, strict=True)) for row in rows],
    }


def _render_dataset(dataset: Dataset) -> None:
    description = dataset.description
    people = f" of {format_count(dataset.people, 'person', 'people')}."
    if not description.person:
        people = ", each counted as one person (see --person)."
    print_output(f"The data has {format_count(dataset.rows, 'row')}{people}")
    mock = "your mock" if description.own_mock else "a mock drawn from it alone"
    print_output(f"Researchers see this, and {mock}:\n\n{summary.format_headline(description)}")
    terminal.print_table(None, summary.COLUMN_HEADERS, summary.format_rows(description))
    print_output()
