"""Starts a local cluster. Slow imports are lazy, so that the cluster's processes start first."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasite.cluster.daemons import DaemonGroup
from datasite.data.sources.options import ReadOptions
from researcher.errors import public_api
lazy from datasite.cluster.homes import Source
lazy from researcher.simulation.cluster import LocalCluster


@public_api
def local_cluster(
    sites: Mapping[str, Source],
    dataset: str,
    *,
    person: str = "",
    columns: Sequence[str] = (),
    missing: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    **read_options: Any,
) -> LocalCluster:
    """Start one daemon per site on this machine, import its data, and join it.

    Args:
        sites: Each site's data by site name: a file path, a DataFrame or a dict of arrays.
        dataset: The name of the dataset at every site.
        person: The column that identifies a person, if one can have several rows.
        columns: The columns to import. Defaults to all.
        missing: The cell values that denote a missing value.
        settings: Site settings, applied to every site.
        **read_options: Other options of `datasite data add`, such as `sheet` or `encoding`.

    Returns:
        The running cluster. Closing it stops the daemons and deletes their data.

    Raises:
        StudyError: A site's data cannot be imported, or a setting is invalid.
    """
    missing_values = [missing] if isinstance(missing, str) else missing
    options = ReadOptions(columns, missing_values, **read_options)
    daemons = DaemonGroup()  # its processes import torch while this one imports the rest

    return LocalCluster(daemons, sites, dataset, options, person, settings or {})
