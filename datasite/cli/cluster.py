"""`datasite cluster`: sites on this machine, whose homes are under HOME/cluster."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from datasite.cli import terminal
from datasite.cli.data import ColumnsOption, MissingOption, PersonOption
from datasite.cli.terminal import DEFAULT_HOME, JsonOption, print_output
from datasite.core.errors import DatasiteError
from datasite.data.sources.options import ReadOptions
lazy from datasite.cluster import background, homes
lazy from datasite.core.files import is_locked, make_private_directory
lazy from datasite.services.invites import create_invite
lazy from datasite.store.home import CLUSTER, DAEMON_LOCK, Home

app = terminal.create_app("Several real sites on this machine, for trying things out.")
HomeOption = Annotated[
    Path, typer.Option(envvar="DATASITE_HOME", metavar="DIR", help="The sites go in DIR/cluster.")
]


@app.command()
def up(
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="A site and its data. Repeat it.")
    ] = None,
    dataset: Annotated[
        str, typer.Option(metavar="NAME", help="What the sites call that data.")
    ] = "",
    person: PersonOption = "",
    columns: ColumnsOption = None,
    missing: MissingOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Start the sites in the background. With no --site, start the earlier ones again."""
    directory = _get_cluster_directory(home)
    files = {name: file for name, _, file in (text.partition("=") for text in site or ())}
    if background.is_running(directory):
        raise DatasiteError("The cluster is already up. Stop it with `datasite cluster down`.")
    sites = homes.find_homes(directory)
    if files or not sites:
        if not (dataset and files and all(files.values()) and len(files) == len(site or ())):
            raise DatasiteError("Give --dataset NAME, and --site NAME=FILE once for each site.")
        options = ReadOptions(terminal.split_commas(columns), missing or ())
        sites = homes.create_homes(directory, files, dataset, options, person)
    make_private_directory(directory)
    background.start_cluster(directory, list(sites))
    status(home)
    invites = []
    for path in sites.values():
        with Home(path) as site_home:
            invites.append(create_invite(site_home, "researcher"))
    print_output(f"\nAs the researcher, join them:\n\nresearcher join {' '.join(invites)}\n")
    print_output(f"As an owner: datasite review --home {shlex.quote(str(path))}")


@app.command()
def status(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """Show each site's address, home and whether it is running."""
    headings, rows = ["name", "status", "address", "home"], []
    for name, path in homes.find_homes(_get_cluster_directory(home)).items():
        with Home(path) as site:
            state = "running" if is_locked(path / DAEMON_LOCK) else "stopped"
            rows.append([name, state, site.settings.address, str(path)])
    statuses = [dict(zip(headings, row, strict=True)) for row in rows]
    empty = "There is no cluster here. Start one with `datasite cluster up`."
    terminal.print_table(statuses if json else None, headings, rows, empty)


@app.command()
def down(home: HomeOption = DEFAULT_HOME) -> None:
    """Stop the sites. Their homes stay."""
    directory = _get_cluster_directory(home)
    if not background.is_running(directory):
        return print_output("The cluster is not running.")
    background.stop_cluster(directory)
    return print_output(f"Stopped. The sites' homes are still in {directory}.")


def _get_cluster_directory(home: Path) -> Path:
    return home.expanduser().resolve() / CLUSTER
