"""Local checks of whether uncertainty rises on perturbed or out-of-distribution samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score, roc_curve

from datasite.core.text import format_count
from datasite_crypto import Array
from researcher.errors import StudyError, public_api
from researcher.models.model import Model
from researcher.models.perturbation import encode_targets, perturb, select_labelled_rows
from researcher.models.prediction import MEASURES, Prediction
from researcher.models.uncertainty_plots import plot_detection, plot_perturbed_images
from researcher.reporting.result import Result, Section

FALSE_POSITIVE_RATE = 0.05
_MAX_PLOTTED_IMAGES = 10


@dataclass(frozen=True, eq=False, repr=False)
class RobustnessResult(Result):
    """The result of `check_robustness`.

    Attributes:
        study_facts: The report's heading and a description of the model.
        table: A row for each epsilon, and a row "foreign" for the out-of-distribution samples. It
            has the accuracy or RMSE and, for each uncertainty measure, the AUROC against the clean
            rows and the best true-positive rate at a false-positive rate of at most 5%.
        out_of_distribution_curves: For each measure, the ROC curve of their detection.
        images: For each epsilon, the first perturbed images and their predicted labels.
        excluded_row_count: The number of rows that were excluded for a missing target.
    """

    study_facts: Mapping[str, str]
    table: pd.DataFrame
    out_of_distribution_curves: Mapping[str, pd.DataFrame]
    images: Mapping[float, tuple[Array, Array]]
    excluded_row_count: int

    def build_sections(self) -> list[Section]:
        draw = partial(plot_detection, self.table, self.out_of_distribution_curves)
        excluded = format_count(self.excluded_row_count, "row")
        note = f"Left out, with no target: {excluded}." if self.excluded_row_count else ""
        sections = [
            Section("Robustness", self.table, draw, note=note, missing_text="-", in_summary=True)
        ]
        if len(self.images) > 1:
            draw_images = partial(plot_perturbed_images, self.images)
            sections.append(Section("Perturbed inputs", draw=draw_images))
        return sections


@public_api
def check_robustness(
    model: Model,
    data: Any,
    *,
    epsilons: Sequence[float] = (),
    foreign: Any = None,
    steps: int = 10,
    samples: int | None = None,
) -> RobustnessResult:
    """Measure how well uncertainty detects perturbed and out-of-distribution samples.

    This runs locally, and contacts no site.

    Args:
        model: A model that was trained with a `method`.
        data: The clean rows, as a DataFrame or a dict of arrays. `epsilons` needs their target.
        epsilons: The perturbation sizes to test. See `perturb`.
        foreign: Out-of-distribution samples, in any form that `Model.predict` accepts.
        steps: The number of gradient steps of each perturbation.
        samples: Monte Carlo samples per gradient step.

    Raises:
        StudyError: The model has no `method`, or neither `epsilons` nor `foreign` is set.
    """
    if not model.model_spec.method:
        raise StudyError("This model has no uncertainty estimates. Train it with a `method`.")
    if foreign is None and not any(epsilons):
        raise StudyError("Pass epsilons=[...], out-of-distribution samples as foreign=, or both.")
    row_count = model.create_encoder(data).row_count
    data = select_labelled_rows(model, data) if len(epsilons) else data
    clean, table, images = model.predict(data), dict[Any, dict[str, float]](), {}
    for epsilon in sorted({0.0, *map(float, epsilons)}) if len(epsilons) else ():
        rows = perturb(model, data, epsilon, steps=steps, samples=samples) if epsilon else data
        prediction = model.predict(rows) if epsilon else clean
        table[epsilon] = _score_prediction(model, prediction, encode_targets(model, data))
        table[epsilon] |= _score_detection(clean, prediction)[0] if epsilon else {}
        if (feature := model.model_spec.features[0]).is_image and len(feature.image_shape) == 3:
            pixels = model.create_encoder(rows)[feature][:_MAX_PLOTTED_IMAGES]
            if pixels.ndim > 3:  # convert to greyscale
                pixels = pixels.mean(axis=-1 if feature.channels_last else 1)
            images[epsilon] = pixels, prediction.label[:_MAX_PLOTTED_IMAGES]
    curves: dict[str, pd.DataFrame] = {}
    if foreign is not None:
        table["foreign"], curves = _score_detection(clean, model.predict(foreign))
    facts = {"Purpose": "Robustness checks", "Model": repr(model)}
    frame = pd.DataFrame.from_dict(table, "index").rename_axis("epsilon")
    return RobustnessResult(facts, frame, curves, images, row_count - len(clean))


def _score_prediction(model: Model, prediction: Prediction, targets: Array) -> dict[str, float]:
    if model.classes:
        return {"accuracy": float((prediction.probabilities.argmax(axis=1) == targets).mean())}
    errors = prediction.mean - model.scaling[0, -1] - targets / model.scaling[1, -1]
    return {"rmse": float(np.sqrt((errors**2).mean()))}


def _score_detection(
    clean: Prediction, other: Prediction
) -> tuple[dict[str, float], dict[str, pd.DataFrame]]:
    is_other = np.repeat([False, True], [len(clean), len(other)])
    metrics, curves = {}, {}
    for name in MEASURES:
        scores = np.concatenate([getattr(clean, name), getattr(other, name)])
        fpr, tpr, _ = roc_curve(is_other, scores, drop_intermediate=False)
        metrics[f"{name}_auroc"] = float(roc_auc_score(is_other, scores))
        metrics[f"{name}_tpr"] = float(tpr[fpr <= FALSE_POSITIVE_RATE].max())
        curves[name] = pd.DataFrame({"fpr": fpr, "tpr": tpr})
    return metrics, curves
