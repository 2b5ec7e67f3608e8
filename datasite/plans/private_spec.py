"""Shared behaviour of private specs: validating and describing the privacy guarantee."""

from typing import Any, Self, cast

import msgspec

from datasite.core.errors import list_violations
from datasite.core.text import format_count, format_list
from datasite.data.columns import DATE, EMPTY, TEXT, normalize_name
from datasite.features.variables import Variable
from datasite.privacy.spec import Bounds, Privacy
from datasite_proto.v1.request_pb2 import Request as RequestMessage


class PrivateSpecMixin:
    """Comes before a PlanSpec among the bases of a struct that declares the fields below."""

    __slots__ = ()

    privacy: Privacy
    bounds: Bounds
    retries: int
    person: str

    @property
    def variables(self) -> tuple[Variable, ...]:
        return cast(tuple[Variable, ...], cast(Any, super()).variables)

    @property
    def rounds_per_step(self) -> dict[str, int]:
        """The round count of each step. The noise is calibrated for these plus `retries`."""
        raise NotImplementedError

    @property
    def is_well_formed(self) -> bool:
        """False if a round's failure would depend on who is sampled, or rows would be mixed."""
        raise NotImplementedError

    def find_uncovered_options(self) -> list[str]:
        """Return each option that the guarantee does not cover, with its remedy."""
        if len(self.bounds) == len(self.variables) and all(low < high for low, high in self.bounds):
            return []
        return ["Privacy requires bounds (low, high) with low < high for each column."]

    def get_privacy(self) -> Privacy:
        return self.privacy

    def with_retries(self, retries: int) -> Self:
        return cast(Self, msgspec.structs.replace(cast(Any, self), retries=retries))

    def find_violations(self, request: RequestMessage, person_column: str) -> list[str]:
        mistyped = [v.name for v in self.variables if not _matches_column_type(v, request)]
        person_key = normalize_name(person_column)
        rules = {
            "The request's round counts differ from those that its noise is calibrated for.": (
                {step.name: step.rounds for step in request.steps} == self.rounds_per_step
            ),
            f"The noise allows for {format_count(self.retries, 'retry', 'retries')}, but the "
            f"request has retries={request.retries}.": request.retries <= self.retries,
            "Privacy does not cover per_site counts.": not any(s.per_site for s in request.steps),
            # If two people are merged into one ID, the sensitivity to either doubles.
            f"The site's person column is {repr(person_column) if person_column else 'not set'}, "
            "and privacy requires the same one at every site. Ask the owners to add the data with "
            "the same --person.": (
                normalize_name(self.person) == person_key
                and not any(
                    f.spellings for f in request.columns if normalize_name(f.name) == person_key
                )
            ),
            "The plan's model is incompatible with its features and target.": self.is_well_formed,
            f"The plan has the wrong type for columns: {format_list(mistyped)}.": not mistyped,
        }
        return self.find_uncovered_options() + list_violations(rules)

    def describe(self) -> dict[str, str]:
        unit = f"person, by {self.person}" if self.person else "row"
        lines: dict[str, str] = cast(Any, super()).describe()
        lines["Privacy"] = (
            f"Differential privacy with epsilon {self.privacy.epsilon:g} and delta "
            f"{self.privacy.delta:g} for each {unit}, over all rounds and "
            f"{format_count(self.retries, 'retry', 'retries')}. "
            "Each site works out and adds all of its own noise."
        )
        ranges = [
            f"{v.name} {low:.6g} to {high:.6g}{' days from 1970' * (v.kind == 'date')}"
            for v, (low, high) in zip(self.variables, self.bounds, strict=False)
            if v.kind != "category"
        ]
        return lines | ({"Bounds": format_list(ranges, None)} if ranges else {})


def _matches_column_type(variable: Variable, request: RequestMessage) -> bool:
    """Parsing text as a number fails on some values only, so the failure would reveal them."""
    field = next(field for field in request.columns if field.name == variable.name)
    if tuple(field.shape) != variable.shape or (variable.shape and variable.kind != "number"):
        return False
    if variable.kind == "category" and all(isinstance(level, str) for level in variable.levels):
        return True
    if variable.kind == "date":
        return field.dtype in (DATE, EMPTY)
    return field.dtype not in (TEXT, DATE)
