"""The owner's command, `datasite`. Commands parse arguments, call a service and render."""

import atexit
import gc
import sys

lazy import typer

lazy from datasite.cli import (
    audit_log,
    cluster,
    data,
    operations,
    people,
    relay,
    requests,
    site,
    terminal,
)


def main() -> None:
    # Garbage collection of imported modules would take a quarter of a short command's time.
    if sys.argv[1:2] not in (["serve"], ["relay"]):
        gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    terminal.run_app(build_app())


def build_app() -> typer.Typer:
    app = site.app
    app.command()(audit_log.log)
    app.command()(people.card)
    app.command()(people.invite)
    app.command("review")(requests.review_requests)
    app.command("status")(operations.show_status)
    for command in (operations.doctor, operations.backup, operations.restore, operations.renew):
        app.command()(command)
    app.command()(relay.relay)
    app.add_typer(data.app, name="data")
    app.add_typer(people.peers_app, name="peers")
    app.add_typer(people.researchers_app, name="researchers")
    app.add_typer(requests.app, name="requests")
    app.add_typer(cluster.app, name="cluster")
    return app
