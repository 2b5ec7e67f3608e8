"""Partners and researchers: `datasite card`, `peers`, `invite` and `researchers`."""

from typing import Annotated

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, YesOption, print_output
from datasite.core.text import format_count, format_time
lazy from datasite.services import invites, partners
lazy from datasite.store.home import Home
lazy from datasite.transport.certificates import format_fingerprint
lazy from datasite.transport.codec import decode_code, encode_code
lazy from datasite_proto.v1.site_pb2 import Card

peers_app = terminal.create_app("The partner sites that your data may be summed with.")
researchers_app = terminal.create_app("The researchers who may send requests.")


def card(home: HomeOption = DEFAULT_HOME) -> None:
    """Print this site's public identity, for partner sites."""
    with Home(home) as site:
        print_output(encode_code(site.card))
        fingerprint = format_fingerprint(site.card.identity)
        terminal.print_notice(f"The card of {site.name}. Its fingerprint: {fingerprint}")


@peers_app.command("add")
def add_peers(
    cards: Annotated[
        list[str], typer.Argument(metavar="CARD...", help="A card, or a file with one.")
    ],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Pin partner sites. Take each card from its owner, never from a researcher."""
    decoded = [decode_code(Card, terminal.read_code(text)) for text in cards]
    with Home(home) as site:
        pinned = partners.pin_partners(site, decoded)
    if len(pinned) < len(decoded):
        terminal.print_notice("Skipped this site's own card.")
    for partner in pinned:
        print_output(f"Pinned {partner.name}. Confirm this with its owner: {partner.fingerprint}")


@peers_app.command("list")
def list_peers(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List the pinned partners."""
    with Home(home) as site:
        pinned = partners.list_partners(site)
    rows = [[partner.name, partner.fingerprint] for partner in pinned]
    empty = "No partners yet. Pin one with `datasite peers add CARD`."
    terminal.print_table(pinned if json else None, ["name", "fingerprint"], rows, empty)


@peers_app.command("remove")
def remove_peer(name: str, home: HomeOption = DEFAULT_HOME) -> None:
    """Unpin a partner, and revoke every approval that names it."""
    with Home(home) as site:
        revoked = format_count(partners.unpin_partner(site, name), "approval")
    print_output(f"Removed {name}, and revoked {revoked}.")


def invite(researcher: str, home: HomeOption = DEFAULT_HOME) -> None:
    """Print one single-use code, with which a researcher joins."""
    with Home(home) as site:
        joined = {r.name for r in invites.list_researchers(site) if r.joined}
        print_output(invites.create_invite(site, researcher))
        if researcher in joined:
            terminal.print_notice(
                f"{researcher} has joined before. Whoever uses this takes over their studies."
            )
        terminal.print_notice(
            f"Send this to {researcher} privately, for `researcher join`. It works once, within "
            f"{invites.INVITE_DAYS} days, at {site.settings.public_address}."
        )


@researchers_app.command("list")
def list_researchers(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List who has joined or been invited."""
    with Home(home) as site:
        researchers = invites.list_researchers(site)
    rows = [[r.name, format_time(r.joined) if r.joined else "not yet"] for r in researchers]
    empty = "No researchers yet. Invite one with `datasite invite NAME`."
    terminal.print_table(researchers if json else None, ["name", "joined"], rows, empty)


@researchers_app.command("remove")
def remove_researcher(name: str, home: HomeOption = DEFAULT_HOME, yes: YesOption = False) -> None:
    """End a researcher's access, invites and requests."""
    with Home(home) as site:
        invites.check_researcher_exists(site, name)
        terminal.confirm_action(f"End the access and every request of {name!r}?", yes)
        invites.remove_researcher(site, name)
    print_output(f"Removed {name}.")
