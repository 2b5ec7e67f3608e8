"""Training metrics by round, stored in the run's state. Round 0 is the untrained model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datasite.plans.training.spec import TrainingSpec
from datasite_crypto import Array
from researcher.plans.evaluation import metrics
from researcher.plans.run import PlanRun

_SITE_METRICS = ["accuracy", "mcc", "training_accuracy", "training_mcc"]


def list_participants(roster: Sequence[str], participation: Array) -> list[tuple[str, ...]]:
    """Return the names of the sites that are True in each row of `participation`."""
    names = np.array(roster)
    return [tuple(names[row].tolist()) for row in participation]


class History:
    def __init__(self, spec: TrainingSpec, run: PlanRun, scaling: Array) -> None:
        self._spec, self._sites, self._scaling = spec, run.roster, scaling
        shape, metric_count = (spec.rounds + 1, len(run.roster)), len(_SITE_METRICS) * spec.per_site
        self._columns: dict[str, Array] = run.state.setdefault("history", {})
        self._participation = run.state.setdefault("took_part", np.zeros(shape, bool))
        self._by_site = run.state.setdefault("by_site", np.full((*shape, metric_count), np.nan))

    def __getitem__(self, name: str) -> Array:
        if name not in self._columns:
            self._columns[name] = np.full(self._spec.rounds + 1, np.nan)
        return self._columns[name]

    def record_metrics(
        self, number: int, prefix: str, sums: Mapping[str, Any], per_site: Any
    ) -> None:
        """Record round `number`. `prefix` is "training_", or "" for test rows."""
        selected = {n.removeprefix(prefix): v for n, v in sums.items() if n.startswith(prefix)}
        for name, value in metrics.compute_basic_metrics(selected, self._scaling).items():
            self[prefix + name][number] = value
        for site, confusion in per_site.get(f"{prefix}confusion", {}).items():
            if confusion is not None:
                row = self._by_site[number, self._sites.index(site)]
                for name, value in metrics.compute_confusion_metrics(confusion).items():
                    row[_SITE_METRICS.index(prefix + name)] = value

    def record_sites(self, number: int, sites: Sequence[str]) -> None:
        self._participation[number] = np.isin(self._sites, sites)

    def get_row(self, number: int) -> dict[str, float]:
        return {"round": number} | {n: float(column[number]) for n, column in self._columns.items()}

    def format_latest(self) -> str:
        metric = "accuracy" if self._spec.model_spec.classes else "rmse"
        for name in (metric, f"training_{metric}"):
            if len(recorded := np.flatnonzero(~np.isnan(self._columns.get(name, [])))):
                return f"{name.replace('_', ' ')} {self[name][recorded[-1]]:.4g}"
        return ""

    def build_tables(self) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Return the pooled metrics by round, and each site's if the spec has `per_site`."""
        pooled, by_site = pd.DataFrame(self._columns).rename_axis("round"), None
        pooled["sites"] = list_participants(self._sites, self._participation)
        if self._spec.per_site:
            index = pd.MultiIndex.from_product([pooled.index, self._sites], names=["round", "site"])
            values = self._by_site.reshape(len(index), -1)
            by_site = pd.DataFrame(values, index, _SITE_METRICS).loc[1:]
        return pooled.loc[1:], by_site
