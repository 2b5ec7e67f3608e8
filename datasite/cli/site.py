"""`datasite init` and `serve`."""

from typing import Annotated

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, ListenOption, print_output
from datasite.core.errors import DatasiteError
lazy from datasite.core.settings import is_loopback
lazy from datasite.daemon.serve import serve_site
lazy from datasite.store.home import SETTINGS, Home

app = terminal.create_app("Let researchers learn from your data without seeing any of it.")
terminal.add_version_option(app)
_ADDRESS_HELP = "Where researchers reach this site. Default: a free port on loopback."


@app.command()
def init(
    name: str,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help=_ADDRESS_HELP)] = "",
    listen: ListenOption = "",
    relay: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Connect through this relay, and open no port.")
    ] = "",
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Create a site: its keys, its settings and its database."""
    if relay and (address or listen):
        raise DatasiteError("A site behind a relay opens no port. Give --relay, or --address.")
    with Home.create(home, name, address, listen, relay=relay) as site:
        route = site.settings.public_address
        print_output(
            f"Made {name} in {site.path}. Its {'relay' if relay else 'address'} is {route}."
        )
        if not relay and is_loopback(route):
            print_output(
                f"Only this machine can reach it: see `address` and `listen` in {SETTINGS}."
            )
        print_output("Next: `datasite data add`, and swap `datasite card` with your partners.")


@app.command()
def serve(home: HomeOption = DEFAULT_HOME) -> None:
    """Run the daemon, until Ctrl-C."""
    with Home(home) as site:
        serve_site(site)
