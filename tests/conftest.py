import os

import pytest
from hypothesis import HealthCheck, settings
lazy import pandas as pd

lazy import researcher
lazy from support.cluster import ClusterFixture, make_constant_table

pytest_plugins = ["support.skip_policy", "pytester"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Threads that spin while they wait would starve the daemons, which share these cores.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"


@pytest.fixture(scope="session")
def federation():
    """Four real daemons that tests share. Each test adds a dataset of its own."""
    frames = {name: pd.DataFrame({"x": range(12)}) for name in "abcd"}
    with researcher.local_cluster(frames, "unused", settings={"pending_requests": 1000}) as local:
        yield ClusterFixture(local)


@pytest.fixture(scope="module")
def isolated_cluster():
    """Three daemons for one module. Restoring a home ends its open requests, so none is shared."""
    tables = {site: make_constant_table(x=1) for site in "abc"}
    with researcher.local_cluster(tables, "unused") as cluster:
        yield ClusterFixture(cluster)
