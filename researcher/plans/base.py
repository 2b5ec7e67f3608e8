"""The base class of plans, and the lookup of a plan's driver."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, cast

from datasite.plans.base import PlanSpec
from datasite.plans.registry import get_entry
lazy from researcher.plans.run import PlanRun, StepSpec
lazy from researcher.plans.schema import FederatedSchema
lazy from researcher.reporting.result import Result


class Plan[ResultType: Result](ABC):
    """Base class of the built-in plans: a researcher's options, before defaults are resolved.

    `Sites.submit` turns a `Plan[R]` into a `Study[R]`, whose `run` returns an `R`.
    """

    @abstractmethod
    def build_spec(self, schema: FederatedSchema, /) -> PlanSpec:
        """Return the spec that the owners will approve.

        Args:
            schema: The sites' descriptions, from which defaults follow. Add each problem to it,
                so that the researcher sees all of them at once.
        """

    @property
    def run_arguments(self) -> dict[str, Any]:
        """The driver's arguments that are not part of the request."""
        return {"model": self.custom_class}

    @property
    def custom_class(self) -> Any:
        """The researcher's own `nn.Module` class, or None if the plan has none."""
        return None


class Driver(Protocol):
    """A plan's `driver` module. It works from the spec, so a study can resume in any process."""

    def build_steps(self, spec: Any, arguments: Mapping[str, Any], /) -> dict[str, StepSpec]:
        """Return the request's steps, in the order of the spec's STEPS."""

    def run_plan(self, spec: Any, run: PlanRun, /) -> Result:
        """Run the steps through `run`, and return the result."""


def get_driver(spec: PlanSpec) -> Driver:
    """Import and return the driver module of the plan that `spec` belongs to."""
    module_name = f"researcher.plans.{get_entry(spec).directory}.driver"
    return cast(Driver, importlib.import_module(module_name))
