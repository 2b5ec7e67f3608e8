"""`datasite data budget`."""

from typing import Annotated, Any

import typer

from datasite.cli import terminal
from datasite.cli.terminal import DEFAULT_HOME, HomeOption, JsonOption, YesOption, print_output
from datasite.core.errors import DatasiteError
from datasite.core.text import format_count, format_list, format_time, truncate_text
lazy from datasite.policy.ledger import Account, Cost
lazy from datasite.services import budgets
lazy from datasite.store.home import Home

_MAX_PURPOSE_LENGTH = 40


def budget(
    dataset: str,
    epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="The total epsilon of all studies.")
    ] = None,
    delta: Annotated[
        float | None,
        typer.Option(metavar="D", help="The total delta. Default: unchanged, or 1e-5."),
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Remove the budget. Past charges are kept.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
    yes: YesOption = False,
) -> None:
    """Show what a dataset has spent of its privacy budget, or set that budget."""
    is_setting = epsilon is not None or delta is not None
    with Home(home) as site:
        account = budgets.get_account(site, dataset)
        if remove:
            if is_setting:
                raise DatasiteError("Either set the budget or remove it. Nothing was changed.")
            question = f"Let studies of {dataset} run with no privacy, and no limit?"
            terminal.confirm_action(question, yes)
            account = budgets.remove_budget(site, dataset)
        elif is_setting:
            change = budgets.prepare_budget(site, dataset, epsilon, delta)
            _confirm_change(change, yes)
            account = budgets.set_budget(site, change)
    if json:
        terminal.print_json(_account_to_json(account))
    else:
        _render_account(account)


def _confirm_change(change: budgets.BudgetChange, yes: bool) -> None:
    if change.backup_time:
        question = f"Does this leave out what was spent after {format_time(change.backup_time)}?"
        terminal.confirm_action(question, yes)
    if ids := [record.short_id for record in change.ended_approvals]:
        terminal.confirm_action(f"This budget ends the approval of {format_list(ids)}. Go on?", yes)


def _render_account(account: Account) -> None:
    lines = {"Budget": str(account.budget or "none"), "Spent": str(account.spent)}
    if account.charged != account.spent:
        reserved = account.charged - account.spent
        lines["Set aside"] = f"{reserved}, for approvals that have not started"
    if account.budget:
        lines["Left"] = str(account.left)
    for label, value in lines.items():
        print_output(f"{label:<11}{value}")
    if account.charges:
        print_output()
        rows = [
            [
                charge.request.short_id,
                charge.request.researcher,
                str(charge.version),
                f"{float(charge.cost.epsilon):g}",
                f"{float(charge.cost.delta):g}",
                charge.person or "row",
                "spent" if charge.spent else "set aside",
                truncate_text(charge.request.purpose, _MAX_PURPOSE_LENGTH),
            ]
            for charge in account.charges
        ]
        headings = ["id", "researcher", "version", "epsilon", "delta", "per", "state", "purpose"]
        terminal.print_table(None, headings, rows)
    if account.unbounded:
        print_output(
            f"\n{format_count(len(account.unbounded), 'study', 'studies')} ran with no privacy "
            f"({format_list(s.short_id for s in account.unbounded)}). "
            "No budget bounds what left then."
        )
    if account.restored:
        print_output(
            f"\nThe site was restored from a backup of {format_time(account.restored)}, and more "
            "may have been spent since. No study can run until you set the budget again, less "
            "that spending."
        )
    if not account.budget:
        print_output(
            "\nTo allow only studies with privacy, and limit their total, pass --epsilon E."
        )


def _account_to_json(account: Account) -> dict[str, Any]:
    return {
        "budget": _cost_to_json(account.budget) if account.budget else None,
        "spent": _cost_to_json(account.spent),
        "set_aside": _cost_to_json(account.charged - account.spent),
        "left": _cost_to_json(account.left) if account.budget else None,
        "restored": account.restored,
        "charges": [
            {name: getattr(charge.request, name) for name in ("id", "researcher", "purpose")}
            | {"version": charge.version, "person": charge.person, "spent": charge.spent}
            | _cost_to_json(charge.cost)
            for charge in account.charges
        ],
        "without_privacy": [record.id for record in account.unbounded],
    }


def _cost_to_json(cost: Cost) -> dict[str, float]:
    return {"epsilon": float(cost.epsilon), "delta": float(cost.delta)}
