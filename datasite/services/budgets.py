"""Reads, sets and removes a dataset's privacy budget."""

from dataclasses import dataclass

from datasite.core.errors import DatasiteError
from datasite.policy import ledger
from datasite.policy.ledger import Account, Cost
from datasite.store import datasets
from datasite.store.home import Home
from datasite.store.requests import RequestRecord

DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class BudgetChange:
    """A valid new budget, with the consequences that the owner must confirm."""

    dataset: str
    epsilon: float
    delta: float
    backup_time: float | None  # if the site was restored, spending after this time is unknown
    ended_approvals: list[RequestRecord]  # those with rounds left


def get_account(home: Home, dataset: str) -> Account:
    """Return the budget and charges of `dataset`. They outlast the dataset's removal."""
    with home.read() as db:
        account = ledger.load_account(db, dataset)
        if not (account.budget or account.charges):
            datasets.get_dataset(db, dataset)  # raises for an unknown name
        return account


def prepare_budget(
    home: Home, dataset: str, epsilon: float | None, delta: float | None
) -> BudgetChange:
    """Validate a new budget without storing it. None keeps the current value."""
    account = get_account(home, dataset)
    if epsilon is None:
        if not account.budget:
            raise DatasiteError(f"{dataset} has no budget yet. Give --epsilon too.")
        epsilon = float(account.budget.epsilon)
    if delta is None:
        delta = float(account.budget.delta) if account.budget else DEFAULT_DELTA
    ledger.check_budget(epsilon, delta)
    with home.read() as db:
        ended = ledger.find_ended_approvals(db, dataset, Cost.of(epsilon, delta))
    unfinished = [record for record in ended if not record.all_answered]
    return BudgetChange(dataset, epsilon, delta, account.restored, unfinished)


def set_budget(home: Home, change: BudgetChange) -> Account:
    with home.write() as db:
        ledger.set_budget(db, change.dataset, change.epsilon, change.delta)
        return ledger.load_account(db, change.dataset)


def remove_budget(home: Home, dataset: str) -> Account:
    with home.write() as db:
        ledger.remove_budget(db, dataset)
        return ledger.load_account(db, dataset)
