"""Conversion of an evaluation's pooled sums to metrics, confidence intervals and tables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from datasite.models.metric_sums import COVERAGE_LEVELS
from datasite_crypto import Array
from researcher.models.model import Model
from researcher.plans.evaluation import metrics
from researcher.plans.evaluation.metrics import Interval, Ranking


@dataclass(frozen=True, eq=False)
class Scores:
    model: Model
    sums: Mapping[str, Any]
    per_site: Mapping[str, Mapping[str, Array | None]]
    rankings: list[Ranking]

    @cached_property
    def estimates(self) -> tuple[dict[str, float], dict[str, Interval]]:
        """The metrics and their 95% intervals, each by name."""
        sums, rows = self.sums, self.sums["rows"]
        values, intervals = metrics.compute_basic_metrics(sums, self.model.scaling), {}
        loss = values.pop("loss")
        if self.model.classes:
            intervals["accuracy"] = metrics.compute_wilson_interval(values["accuracy"], rows)
            rankings = [ranking for ranking in self.rankings if ranking.is_defined]
            class_counts = [min(r.positives.sum(), r.negatives.sum()) for r in rankings]
            min_class_count = int(min(class_counts, default=0))
            for name in ("auroc", "auprc"):
                areas = [getattr(ranking, f"compute_{name}")() for ranking in rankings]
                values[name], intervals[name] = metrics.average_areas(areas, min_class_count)
            _, predicted_sum, observed_sum = sums["calibration"]
            values |= {"nll": loss, "brier": metrics.safe_divide(sums["brier"], rows)}
            values["ece"] = metrics.safe_divide(np.abs(predicted_sum - observed_sum).sum(), rows)
        elif "covered" in sums:
            log_factor = math.log(self.model.scaling[1, -1])
            values["nll"] = metrics.safe_divide(sums["nll"], rows) - log_factor
            coverage = self.build_calibration().set_index("predicted")["observed"]
            values["coverage"] = float(coverage[0.95])
            values["ece"] = float((coverage - coverage.index).abs().mean())
            intervals["coverage"] = metrics.compute_wilson_interval(values["coverage"], rows)
        return values, intervals

    def label_confusion(self, counts: Array) -> pd.DataFrame:
        table = pd.DataFrame(counts, self.model.classes, self.model.classes)
        return table.rename_axis(index="true", columns="predicted")

    def build_curves(self) -> dict[str | float, pd.DataFrame]:
        classes = self.model.classes[-len(self.rankings) :] if self.rankings else []
        pairs = zip(classes, self.rankings, strict=True)
        return {name: pd.DataFrame(r.compute_curve()) for name, r in pairs if r.is_defined}

    def build_referral(self) -> pd.DataFrame:
        bins = self.sums["by_doubt"]
        rows, errors = bins[:, bins[0] > 0].cumsum(axis=1)[:, ::-1]
        metric = {"accuracy": 1 - errors / rows}
        if not self.model.classes:
            metric = {"rmse": np.sqrt(errors / rows) / self.model.scaling[1, -1]}
        return pd.DataFrame({"handed_over": 1 - rows / rows[0], **metric, "rows": rows.astype(int)})

    def build_calibration(self) -> pd.DataFrame:
        if not self.model.classes:
            rows = self.sums["rows"]
            observed = self.sums["covered"] / rows
            return pd.DataFrame({"predicted": COVERAGE_LEVELS, "observed": observed, "rows": rows})
        bins = self.sums["calibration"]
        rows, predicted_sum, observed_sum = bins[:, bins[0] > 0]
        columns = {"predicted": predicted_sum / rows, "observed": observed_sum / rows}
        return pd.DataFrame(columns | {"rows": rows.astype(int)})
