"""Runs a plan with the sites' steps in this process, for measuring quality and not time."""

from datasite.data import frames
from datasite.data.describe import describe_table
from researcher.backends.in_process import InProcessBackend
from researcher.plans.base import get_driver
from researcher.plans.run import PlanRun
from researcher.plans.schema import FederatedSchema
from researcher.reporting.progress import Progress


def run_plan_in_process(plan, sites):
    """`sites` holds a DataFrame or a dict of arrays for each."""
    descriptions = {}
    for name, rows in sites.items():
        table = (
            frames.arrays_to_table(rows) if isinstance(rows, dict) else frames.frame_to_table(rows)
        )
        descriptions[name] = describe_table(table, "", 10)
    schema = FederatedSchema(descriptions)
    spec = plan.build_spec(schema)
    schema.raise_problems()
    run = PlanRun(
        InProcessBackend(spec, sites), list(sites), {}, plan.run_arguments, Progress(False)
    )
    return get_driver(spec).run_plan(spec, run)
