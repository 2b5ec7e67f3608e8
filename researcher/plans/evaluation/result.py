"""The result of `Evaluation`, which is also the base of the result of `Training`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from datasite.core.text import format_list
from datasite.plans.base import PlanSpec
from datasite.privacy.spec import Privacy
from researcher.errors import StudyError
from researcher.models import uncertainty_plots
from researcher.models.model import Model
from researcher.plans.evaluation.metrics import Interval
from researcher.plans.evaluation.scores import Scores
from researcher.reporting import plots
from researcher.reporting.result import Result, Section

METRIC_LABELS = {
    "coverage": "Coverage of 95% intervals",
    "accuracy": "Accuracy",
    "brier": "Brier score",
    "ece": "Calibration error",
    "r2": "R²",
    **{name: name.upper() for name in ("mcc", "auroc", "auprc", "nll", "rmse", "mae", "kl")},
}


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationResult(Result):
    """A model's metrics on the pooled rows.

    Properties that do not apply to the model or the study raise `StudyError`.

    Attributes:
        study_facts: The study's purpose, request ID, dataset and sites.
        spec: The spec that the owners approved.
        model: The model that was scored.
        scores: The pooled sums behind the metrics, or None if no rows were scored.
        rows: The row counts by use, such as scored or left out. With privacy, noisy person counts.
    """

    study_facts: Mapping[str, str]
    spec: PlanSpec
    model: Model
    scores: Scores | None
    rows: Mapping[str, int]

    @property
    def metrics(self) -> dict[str, float]:
        """The pooled metrics by name. An undefined metric is NaN."""
        return self.scores.estimates[0] if self.scores else {}

    @property
    def intervals(self) -> dict[str, Interval]:
        """95% intervals, for the metrics that have one."""
        return self.scores.estimates[1] if self.scores else {}

    @property
    def privacy(self) -> Privacy | None:
        """The privacy cost of the study at each site, or None without differential privacy."""
        return self.spec.get_privacy()

    @property
    def table(self) -> pd.DataFrame:
        """A row for each metric, with its `value` and its 95% interval from `low` to `high`."""
        rows = {n: [v, *self.intervals.get(n, [np.nan] * 2)] for n, v in self.metrics.items()}
        return pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high"])

    @property
    def confusion(self) -> pd.DataFrame:
        """The pooled confusion matrix: true classes in rows, predicted classes in columns."""
        return self._class_scores.label_confusion(self._class_scores.sums["confusion"])

    @property
    def site_confusions(self) -> dict[str, pd.DataFrame | None]:
        """With `per_site`, each site's confusion matrix, or None if the site withheld it."""
        scores = self._class_scores
        by_site = scores.per_site.get("confusion", {}).items()
        return {site: None if c is None else scores.label_confusion(c) for site, c in by_site}

    @property
    def curves(self) -> dict[str | float, pd.DataFrame]:
        """For each class against the rest: `fpr`, `tpr` (which is recall) and `precision`."""
        return self._class_scores.build_curves()

    @property
    def calibration(self) -> pd.DataFrame:
        """Predicted against observed frequencies: of classes, or of a regression's intervals."""
        return self._uncertainty_scores.build_calibration()

    @property
    def referral(self) -> pd.DataFrame:
        """The accuracy or RMSE on the remaining rows, as the most uncertain ones are referred."""
        return self._uncertainty_scores.build_referral()

    @property
    def _uncertainty_scores(self) -> Scores:
        if self.privacy:
            raise StudyError("A study with privacy does not release this table. See `metrics`.")
        if not (self.scores and "by_doubt" in self.scores.sums):
            raise StudyError("This table requires scored rows and, for regression, a `method`.")
        return self.scores

    @property
    def _class_scores(self) -> Scores:
        if not (self.scores and self.model.classes):
            raise StudyError("This table requires a classifier and scored rows. See `metrics`.")
        return self.scores

    def build_sections(self) -> list[Section]:
        rows = format_list((f"{n:,} {kind}" for kind, n in self.rows.items() if n), None)
        row_facts = {"People, roughly" if self.privacy else "Rows": rows}
        sections = [Section("Method", facts=self.spec.describe() | row_facts)]
        if not self.scores:
            return [*sections, *self._build_uncertainty_sections()]
        table = self.table.rename(index=METRIC_LABELS).astype(object)
        table.loc[[name not in self.intervals for name in self.metrics], ["low", "high"]] = ""
        note = "low and high bound a 95% interval."
        if self.privacy:
            note += " It allows for the noise. Each person counts once."
        elif self.spec.person:
            note += " It assumes independent rows, so repeated rows of a person make it too narrow."
        if len(self.model.classes) > 2:
            note += " AUROC and AUPRC are means over the classes, each against the rest."
        count = self.scores.sums["rows"]
        scored = f"roughly {count:,} people" if self.privacy else f"{count:,} rows"
        title = f"Scores on {scored}"
        if not self.intervals:
            return [*sections, Section(title, table[["value"]], in_summary=True)]
        sections.append(Section(title, table, note=note, in_summary=True))
        last_sections = self._build_uncertainty_sections()
        if not self.privacy:
            draw = partial(uncertainty_plots.plot_reliability, self.calibration, self.referral)
            last_sections.insert(0, Section("Calibration and referral", draw=draw))
        if not self.model.classes:
            return sections + last_sections
        draw_confusion = partial(plots.plot_confusions, {"All sites": self.confusion})
        sections.append(Section("Confusion matrix", draw=draw_confusion, in_summary=True))
        if self.site_confusions:
            draw = partial(plots.plot_confusions, self.site_confusions)
            sections.append(Section("Confusion matrix at each site", draw=draw))
        sections.append(Section("Discrimination", draw=partial(plots.plot_curves, self.curves)))
        return sections + last_sections

    def _build_uncertainty_sections(self) -> list[Section]:
        features = uncertainty_plots.select_plot_features(self.model)[:2]
        if not (self.model.model_spec.method and features):
            return []
        note = "Other numeric features are at their mean, and categories at their mode."
        draw = partial(uncertainty_plots.plot_uncertainty_map, self.model, features)
        has_fixed_features = len(self.model.features) > len(features)
        return [Section("Uncertainty", draw=draw, note=note if has_fixed_features else "")]
