"""The result of `Training`."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from researcher.models.prediction import Prediction
from researcher.plans.evaluation.result import METRIC_LABELS, EvaluationResult
from researcher.plans.privacy import build_privacy_section
from researcher.reporting import plots
from researcher.reporting.result import Section


@dataclass(frozen=True, eq=False, repr=False)
class TrainingResult(EvaluationResult):
    """A trained model, with the metrics of an `EvaluationResult` on the held-out rows.

    Attributes:
        history: A row for each round: the held-out metrics, the `training_` metrics measured
            during training, and the `sites` that took part. With privacy, only `sites`.
        site_history: With `per_site`, accuracy and MCC by round and site. Otherwise None.
    """

    history: pd.DataFrame
    site_history: pd.DataFrame | None

    def predict(self, data: Any) -> Prediction:
        """Return the model's predictions for `data`. See `Model.predict`."""
        return self.model.predict(data)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Save the model in `folder`, and return its path. See `Model.save`."""
        return self.model.save(folder)

    def build_sections(self) -> list[Section]:
        sections = super().build_sections()
        names = ["loss", "accuracy", "mcc"] if self.model.classes else ["loss", "rmse", "r2"]
        names += ["kl"] * ("kl" in self.history)
        titles = {name: METRIC_LABELS.get(name, "Loss") for name in names}
        draw = partial(plots.plot_history, self.history, titles)
        metrics, sites = self.history.drop(columns="sites"), self.history["sites"]
        last_row = None if self.scores else metrics.tail(1).dropna(axis=1)
        by_round = [Section("By round", last_row, draw, in_summary=True)]
        if self.privacy:  # a private study releases no metrics by round
            by_round = [build_privacy_section(self.privacy)]
        if self.site_history is not None:
            by_site = partial(plots.plot_site_histories, self.site_history)
            by_round.append(Section("By round, at each site", draw=by_site))
        if sites.nunique() > 1:
            round_counts = sites.explode().value_counts(sort=False).to_frame("rounds")
            by_round.append(Section("Participation", round_counts, in_summary=True))
        return [*sections[:2], *by_round, *sections[2:]]
