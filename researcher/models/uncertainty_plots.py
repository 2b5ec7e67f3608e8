"""Plots of a model's uncertainty."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from datasite.features.variables import get_labels, iter_slot_slices
from datasite_crypto import Array
from researcher.models.model import Model
from researcher.reporting.plots import ROC_AXIS_LABELS, create_panels, escape_label, set_unit_square

_MAP_RADIUS = 4.5  # standard deviations on each side of the mean


def plot_reliability(calibration: pd.DataFrame, referral: pd.DataFrame) -> Figure:
    figure, (left, right) = create_panels(2, 3.8, 3.4)
    left.plot(calibration["predicted"], calibration["observed"], linewidth=1)
    sizes = 10 + 150 * calibration["rows"] / calibration["rows"].max()
    is_classifier = "accuracy" in referral
    left.scatter(calibration["predicted"], calibration["observed"], sizes if is_classifier else 15)
    xlabel = "Predicted probability" if is_classifier else "Level of the interval"
    set_unit_square(left, title="Reliability", xlabel=xlabel, ylabel="Observed frequency")
    plotted = referral[referral["handed_over"] <= 0.9]  # beyond this, few rows remain
    right.plot(plotted["handed_over"], plotted["accuracy" if is_classifier else "rmse"], marker=".")
    right.set(title="Referral of uncertain rows", xlabel="Fraction referred", xlim=(-0.03, 0.93))
    right.set_ylabel(f"{'Accuracy' if is_classifier else 'RMSE'} on the rest")
    right.grid(alpha=0.3)
    return figure


def _get_typical_values(model: Model) -> tuple[dict[str, Any], dict[str, float]]:
    """Return each feature's mean or mode, and the standard deviation of each continuous one."""
    values, stds = {}, {}
    for feature, slots in iter_slot_slices(model.model_spec.features):
        centre, factor = model.scaling[:, slots]
        values[feature.name] = np.full(feature.shape, np.nan) if feature.shape else None
        if feature.levels:
            values[feature.name] = get_labels(feature)[centre[: len(feature.levels)].argmax()]
        elif feature.kind == "number" and not feature.shape:
            values[feature.name] = centre[0]
            is_flag = abs(centre[0] * (1 - centre[0]) * factor[0] ** 2 - 1) < 1e-6
            if factor[0] and not is_flag:
                stds[feature.name] = 1 / factor[0]
    return values, stds


def select_plot_features(model: Model) -> list[str]:
    """Return the continuous scalar features, which an uncertainty map can vary."""
    return list(_get_typical_values(model)[1])


def plot_uncertainty_map(model: Model, features: Sequence[str]) -> Figure:
    """Plot the prediction and its uncertainty over one or two features, beyond their range."""
    typical, stds = _get_typical_values(model)
    steps = np.linspace(-_MAP_RADIUS, _MAP_RADIUS, 300 if len(features) == 1 else 70)
    grid = np.meshgrid(*(typical[name] + stds[name] * steps for name in features))
    rows = {name: np.array([value] * grid[0].size) for name, value in typical.items()}
    prediction = model.predict(rows | {n: g.ravel() for n, g in zip(features, grid, strict=True)})
    title, predicted = escape_label(model.model_spec.target.name), prediction.mean
    if len(model.classes) == 2:
        title = f"P({title} = {escape_label(model.classes[1])})"
        predicted = prediction.probabilities[:, 1]
    elif model.classes:
        title = "Probability of the predicted class"
        predicted = prediction.probabilities.max(axis=1)
    figure, axes = create_panels(2, 4.6, 3.6)
    layers = [(title, predicted), ("Epistemic uncertainty", prediction.epistemic)]
    for panel, (name, values) in zip(axes, layers, strict=True):
        panel.set(title=name, xlabel=escape_label(features[0]))
        if len(features) == 1:
            panel.plot(grid[0], values)
        else:
            colormap = "viridis" if values is predicted else "magma"
            figure.colorbar(panel.pcolormesh(*grid, values.reshape(grid[0].shape), cmap=colormap))
            panel.set_ylabel(escape_label(features[1]))
    if len(features) == 1 and not model.classes:
        axes[0].fill_between(grid[0], *prediction.interval(), alpha=0.25, label="95% interval")
        axes[0].legend()
    return figure


def plot_detection(table: pd.DataFrame, curves: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot accuracy and detection rate against epsilon, and the out-of-distribution ROC."""
    perturbed = table[[isinstance(label, float) for label in table.index]]
    figure, axes = create_panels(2 * (len(perturbed) > 1) + bool(curves), 3.6, 3.3)
    if len(perturbed) > 1:
        sizes, metric = perturbed.index.astype(float), perturbed.columns[0]
        axes[0].plot(sizes, perturbed[metric], "k", marker=".")
        axes[0].set(title="Under perturbation", xlabel="ε", ylabel=metric)
        for column in perturbed.filter(like="_tpr"):
            axes[1].plot(sizes[1:], perturbed[column].iloc[1:], marker=".", label=str(column)[:-4])
        axes[1].set(title="Detection at 5% FPR", xlabel="ε", ylabel="True-positive rate")
        axes[1].set_ylim(-0.03, 1.03)
    for name, curve in curves.items():
        axes[-1].plot(curve["fpr"], curve["tpr"], label=name)
        set_unit_square(axes[-1], title="Out of distribution", **ROC_AXIS_LABELS)
    for panel in axes:
        panel.grid(alpha=0.3)
    axes[-1].legend()
    return figure


def plot_perturbed_images(images: Mapping[float, tuple[Array, Array]]) -> Figure:
    """Draw a row of images for each ε, each under the label that the model gave it."""
    column_count = len(next(iter(images.values()))[0])
    figure = Figure((0.8 * column_count + 0.6, 0.95 * len(images)), layout="constrained")
    rows = figure.subplots(len(images), column_count, squeeze=False)
    for row, (epsilon, (batch, names)) in zip(rows, images.items(), strict=True):
        for panel, image, name in zip(row, batch, names, strict=True):
            panel.imshow(image, cmap="gray")
            panel.set(xticks=[], yticks=[])
            panel.set_title(escape_label(name), size=8, pad=2)
        row[0].set_ylabel(f"ε {epsilon:g}", size=9)
    return figure
