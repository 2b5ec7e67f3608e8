"""Privacy budgets: the total cost charged to a dataset never exceeds its budget.

A study's full cost is reserved at approval, and spent in the transaction that starts its first
round. Epsilons and deltas are summed (basic composition), which also holds for adaptive studies.
"""

from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import Connection, select

from datasite.core.errors import DatasiteError, RefusalError
from datasite.request.status import Status
from datasite.store import audit_log, requests, schema
from datasite.store.requests import RequestRecord
from datasite.store.schema import budgets, charges
lazy from datasite.request.document import Request

_REVOKED_REASON = "The owner gave the data a privacy budget, which does not allow this study."
_RESTORED_MESSAGE = (
    "The site was restored from a backup. Ask its owner to set the privacy budget again."
)


@dataclass(frozen=True)
class Cost:
    """An (epsilon, delta) pair. It uses Decimal so that three costs of 0.1 fit a budget of 0.3."""

    epsilon: Decimal = Decimal(0)
    delta: Decimal = Decimal(0)

    @classmethod
    def of(cls, epsilon: float, delta: float) -> Cost:
        return cls(Decimal(repr(epsilon)), Decimal(repr(delta)))

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.epsilon + other.epsilon, self.delta + other.delta)

    def __sub__(self, other: Cost) -> Cost:
        zero = Decimal(0)
        return Cost(max(zero, self.epsilon - other.epsilon), max(zero, self.delta - other.delta))

    def fits(self, limit: Cost) -> bool:
        return self.epsilon <= limit.epsilon and self.delta <= limit.delta

    def __str__(self) -> str:
        return f"epsilon {float(self.epsilon):.6g} and delta {float(self.delta):.6g}"


@dataclass(frozen=True)
class Charge:
    request: RequestRecord
    version: int
    person: str
    cost: Cost
    spent: bool


@dataclass(frozen=True)
class Account:
    budget: Cost | None
    restored: float | None  # time of a restored backup; later spending is unknown
    charges: list[Charge]  # spent, or reserved for a valid approval
    unbounded: list[RequestRecord]  # studies that ran without differential privacy

    @property
    def spent(self) -> Cost:
        return sum((charge.cost for charge in self.charges if charge.spent), Cost())

    @property
    def charged(self) -> Cost:
        return sum((charge.cost for charge in self.charges), Cost())

    @property
    def left(self) -> Cost:
        return self.budget - self.charged if self.budget and not self.restored else Cost()


def get_cost(request: Request) -> Cost | None:
    """Return the privacy cost of `request`, or None if it has no differential privacy.

    The site calibrates its noise from the same parameters, so a client cannot understate them.
    """
    privacy = request.plan.get_privacy() if request.plan else None
    return Cost.of(privacy.epsilon, privacy.delta) if privacy else None


def load_account(db: Connection, dataset: str) -> Account:
    budget = db.execute(select(budgets).where(budgets.c.dataset == dataset)).first()
    rows = {r.request: r for r in db.execute(select(charges).where(charges.c.dataset == dataset))}
    charged, unbounded = [], []
    for record in requests.select_requests(db, schema.requests.c.dataset == dataset):
        row = rows.get(record.id)
        if row and (row.spent or record.status is Status.APPROVED):
            cost = Cost.of(row.epsilon, row.delta)
            charged.append(Charge(record, row.version, row.person, cost, row.spent))
        elif any(record.started):
            unbounded.append(record)
    if not budget:
        return Account(None, None, charged, unbounded)
    return Account(Cost.of(budget.epsilon, budget.delta), budget.restored, charged, unbounded)


def _load_budgeted_account(db: Connection, dataset: str) -> Account | None:
    """Return the account, or None without loading its requests if `dataset` has no budget."""
    budgeted = db.scalar(select(budgets.c.dataset).where(budgets.c.dataset == dataset))
    return load_account(db, dataset) if budgeted else None


def find_violations(db: Connection, request: Request) -> list[str]:
    """Return the reasons why the budget rejects `request`, which must not be charged yet."""
    name, cost = request.message.dataset, get_cost(request)
    if not (account := _load_budgeted_account(db, name)):
        return []
    if not cost:
        unbounded = "a plan without privacy" if request.plan else "code of your own"
        return [
            f"{name} has a privacy budget, and nothing bounds what {unbounded} would release. "
            "Submit Training or Describe with privacy=researcher.Privacy(epsilon=...)."
        ]
    if account.restored:
        return [_RESTORED_MESSAGE]
    if not cost.fits(account.left):
        parameter = "epsilon" if cost.epsilon > account.left.epsilon else "delta"
        return [
            f"The study costs {cost}, but the privacy budget of {name} has {account.left} left. "
            f"Ask for a smaller {parameter}, or ask its owner to raise the budget."
        ]
    return []


def reserve_cost(db: Connection, request: Request, version: int) -> None:
    """Reserve the cost of `request`, even without a budget, so that a later budget counts it."""
    if (plan := request.plan) and (privacy := plan.get_privacy()):
        row = {"request": request.id, "dataset": request.message.dataset, "version": version}
        cost = {"epsilon": privacy.epsilon, "delta": privacy.delta}
        db.execute(charges.insert(), row | cost | {"person": plan.person, "spent": False})


def is_charged(db: Connection, record: RequestRecord) -> bool:
    return db.scalar(select(charges.c.request).where(charges.c.request == record.id)) is not None


def spend_cost(db: Connection, record: RequestRecord) -> None:
    """Mark the reserved cost as spent. Call in the transaction that starts the first round."""
    update = charges.update().where(charges.c.request == record.id)
    charged = db.execute(update.values(spent=True)).rowcount
    account = _load_budgeted_account(db, record.dataset)
    # An expired approval releases its reservation, but is runnable again if the clock is set back.
    if account and account.budget and not (charged and account.spent.fits(account.budget)):
        raise RefusalError(
            f"the privacy budget of {record.dataset} does not allow it. Ask its owner."
        )
    if charged:
        audit_log.append_entry(db, "privacy spent", request=record.id, dataset=record.dataset)


def find_ended_approvals(db: Connection, dataset: str, budget: Cost) -> list[RequestRecord]:
    """Return the approvals that `budget` would revoke: non-private or unaffordable ones."""
    account = load_account(db, dataset)
    total = account.spent
    retained_ids = {c.request.id for c in account.charges if c.spent and total.fits(budget)}
    for charge in account.charges:
        if not charge.spent and (total + charge.cost).fits(budget):
            total += charge.cost
            retained_ids.add(charge.request.id)
    live = requests.select_live(db, schema.requests.c.dataset == dataset)
    return [s for s in live if s.status is not Status.PENDING and s.id not in retained_ids]


def set_budget(db: Connection, dataset: str, epsilon: float, delta: float) -> None:
    check_budget(epsilon, delta)
    approvals = find_ended_approvals(db, dataset, Cost.of(epsilon, delta))
    requests.end_requests(db, approvals, _REVOKED_REASON)
    row = {"dataset": dataset, "epsilon": epsilon, "delta": delta}
    db.execute(budgets.insert().prefix_with("OR REPLACE"), row)
    audit_log.append_entry(db, "budget set", **row)


def check_budget(epsilon: float, delta: float) -> None:
    if not (0 <= epsilon <= 1e6 and 0 <= delta < 1):
        raise DatasiteError(
            "A budget has an epsilon from 0 to 1,000,000 and a delta from 0 to under 1, such as "
            "--epsilon 8 --delta 1e-5."
        )


def remove_budget(db: Connection, dataset: str) -> None:
    db.execute(budgets.delete().where(budgets.c.dataset == dataset))
    audit_log.append_entry(db, "budget removed", dataset=dataset)


def close_after_restore(db: Connection, backup_time: float) -> list[str]:
    """Mark live approvals as spent and suspend all budgets. Return the budgeted datasets."""
    live = select(schema.requests.c.id).where(
        schema.requests.c.status == Status.APPROVED, schema.requests.c.expires > backup_time
    )
    db.execute(charges.update().where(charges.c.request.in_(live)).values(spent=True))
    db.execute(budgets.update().where(budgets.c.restored.is_(None)).values(restored=backup_time))
    return list(db.scalars(select(budgets.c.dataset).order_by(budgets.c.dataset)))
