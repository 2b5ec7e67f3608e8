"""Runs a plan's steps in the test process, so that a test can inspect a site's values."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd

from datasite.data import frames
from datasite.data.describe import describe_table
from datasite.privacy import noise
from researcher.backends.in_process import InProcessBackend
from researcher.plans.base import get_driver
from researcher.plans.run import PlanRun
from researcher.plans.schema import FederatedSchema
from researcher.reporting.progress import Progress


def build_test_spec(plan, rows, person=""):
    table = (
        frames.frame_to_table(rows)
        if isinstance(rows, pd.DataFrame)
        else frames.arrays_to_table(rows)
    )
    schema = FederatedSchema({"a": describe_table(table, person, 10)})
    spec = plan.build_spec(schema)
    schema.raise_problems()
    return spec


def get_example_arguments(spec):
    return {name: step.example for name, step in get_driver(spec).build_steps(spec, {}).items()}


def run_plan_in_process(plan, rows, person=""):
    spec = build_test_spec(plan, rows, person)
    sites = {name: rows[index::3] for index, name in enumerate("abc")}
    backend = InProcessBackend(spec, sites)
    run = PlanRun(backend, list(sites), {"Purpose": "A test"}, {}, Progress(False))
    return get_driver(spec).run_plan(spec, run)


@contextlib.contextmanager
def capture_noise_inputs():
    """Disable noise, and yield a list of each total divided by its noise standard deviation."""
    scaled_totals = []

    def record_total(total, std):
        scaled_totals.append(np.ravel(total) / std)
        return np.asarray(total, float)

    with mock.patch.object(noise, "add_noise", record_total):
        yield scaled_totals
