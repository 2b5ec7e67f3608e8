"""`datasite relay`."""

from typing import Annotated

import typer

from datasite.cli import terminal
lazy from datasite.core.settings import is_loopback, split_address
lazy from datasite.transport.codec import decode_code
lazy from datasite.transport.relay.server import Relay, run_relay
lazy from datasite_proto.v1.site_pb2 import Card

DEFAULT_ADDRESS = "localhost:7444"
_ADDRESS_HELP = "This relay, exactly as sites have it in their `relay` setting. May be repeated."


def relay(
    address: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", show_default=DEFAULT_ADDRESS, help=_ADDRESS_HELP),
    ] = None,
    listen: terminal.ListenOption = "",
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="CARD", help="Accept only this site: its card, or a file. Repeat it."),
    ] = None,
    max_connections: Annotated[
        int, typer.Option(min=1, metavar="N", help="The limit for sites and researchers together.")
    ] = 2000,
) -> None:
    """Run a relay for sites that allow no inbound port."""
    addresses = address or [DEFAULT_ADDRESS]
    if not listen:
        is_local = all(map(is_loopback, addresses))
        listen = addresses[0] if is_local else f"[::]:{split_address(addresses[0])[1]}"
    allowed = {decode_code(Card, terminal.read_code(card)).identity for card in allow or ()}
    run_relay(Relay(addresses, max_connections, allowed), listen, max_connections)
