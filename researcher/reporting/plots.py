"""The plots in results and reports. Names from the data are escaped, never parsed as TeX."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from datasite.core.text import escape_text

ROC_AXIS_LABELS: dict[str, Any] = {"xlabel": "False-positive rate", "ylabel": "True-positive rate"}
_MAX_ANNOTATED_ROWS = 20


def create_panels(
    count: int, width: float = 3.4, height: float = 3.1, **subplot_options: Any
) -> tuple[Figure, Any]:
    column_count = min(count, 4)
    row_count = math.ceil(count / column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **subplot_options).reshape(-1)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def escape_label(name: Any) -> str:
    text = escape_text(str(name))
    return (text if len(text) <= 30 else text[:29] + "…").replace("$", r"\$")


def _plot_by_round(axes: Any, history: pd.DataFrame, name: str) -> None:
    for column, label in ((f"training_{name}", "while training"), (name, "held out")):
        if column in history and history[column].notna().any():
            color = "C0" if column == name else "C7"
            axes.plot(history[column], color, label=label, marker="." if len(history) < 30 else "")
    axes.set_xlabel("Round")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)


def plot_history(history: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    figure, axes = create_panels(len(titles))
    for panel, (name, title) in zip(axes, titles.items(), strict=True):
        _plot_by_round(panel, history, name)
        panel.set_title(title)
    axes[0].legend()
    return figure


def plot_site_histories(history: pd.DataFrame) -> Figure:
    sites = history.index.unique("site")
    figure, axes = create_panels(len(sites), 2.7, 2.7, sharey=True)
    for panel, site in zip(axes, sites, strict=True):
        site_history = pd.DataFrame(history.xs(site, level="site"))
        _plot_by_round(panel, site_history, "mcc")
        panel.set_title(escape_label(site))
        if not panel.lines:
            _draw_placeholder(panel, "withheld or undefined")
    axes[0].set_ylabel("MCC")
    for labelled in [panel for panel in axes if panel.lines][:1]:
        labelled.legend()
    return figure


def _draw_placeholder(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", color="grey", transform=axes.transAxes)


def _draw_heatmap(axes: Any, table: pd.DataFrame, format_spec: str, **color_options: Any) -> Any:
    image = axes.imshow(table.to_numpy(float), **color_options)
    if len(table) <= 3 * _MAX_ANNOTATED_ROWS:
        positions, names = range(len(table)), [*map(escape_label, table.index)]
        label_options = {"rotation": 45, "ha": "right"} if sum(map(len, names)) > 20 else {}
        axes.set_xticks(positions, names, **label_options)
        axes.set_yticks(positions, names)
    for (row, column), value in np.ndenumerate(table) if len(table) <= _MAX_ANNOTATED_ROWS else ():
        if not np.isnan(value):
            color = "white" if abs(value) > 0.6 * image.norm.vmax else "black"
            size = 11 if len(table) < 6 else 8
            text = format(value, format_spec)
            axes.text(column, row, text, ha="center", va="center", c=color, size=size)
    return image


def plot_confusions(matrices: Mapping[str, pd.DataFrame | None]) -> Figure:
    class_count = max((len(m) for m in matrices.values() if m is not None), default=2)
    side = min(9, (2.2 if len(matrices) > 1 else 2.8) + 0.27 * class_count)
    figure, axes = create_panels(len(matrices), side, side)
    for panel, (site, matrix) in zip(axes, matrices.items(), strict=True):
        panel.set_title(escape_label(site))
        if matrix is None:
            _draw_placeholder(panel, "withheld")
            panel.set(xticks=[], yticks=[], aspect=1)
        else:
            _draw_heatmap(panel, matrix, ",", cmap="Blues", vmin=0)
            panel.set(xlabel="Predicted", ylabel="True")
    return figure


def plot_curves(by_class: Mapping[Any, pd.DataFrame]) -> Figure:
    figure, (roc, pr) = create_panels(2, 3.8, 3.4)
    for name, curve in by_class.items():
        roc.plot(curve["fpr"], curve["tpr"], label=f"class {escape_label(name)}")
        pr.step(curve["tpr"], curve["precision"], where="pre")
    if not by_class:
        _draw_placeholder(roc, "undefined: one class")
    elif 1 < len(by_class) <= 10:
        roc.legend(fontsize="small", loc="lower right")
    set_unit_square(roc, title="ROC", **ROC_AXIS_LABELS)
    set_unit_square(pr, False, title="Precision and recall", xlabel="Recall", ylabel="Precision")
    return figure


def set_unit_square(axes: Any, diagonal: bool = True, **labels: str) -> None:
    if diagonal:
        axes.plot([0, 1], [0, 1], ":", color="grey", zorder=0)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), **labels)
    axes.grid(alpha=0.3)


def plot_correlations(matrix: pd.DataFrame) -> Figure:
    side = min(10, 3 + 0.36 * len(matrix))
    figure, [axes] = create_panels(1, side + 1, side)
    figure.colorbar(_draw_heatmap(axes, matrix, ".2f", cmap="RdBu_r", vmin=-1, vmax=1), shrink=0.7)
    return figure


def plot_coefficients(table: pd.DataFrame) -> Figure:
    figure, [axes] = create_panels(1, 7, 1 + 0.28 * len(table))
    positions = range(len(table))
    axes.errorbar(table["coef"], positions, xerr=table["high"] - table["coef"], fmt="o", capsize=3)
    axes.axvline(0, color="grey", linestyle=":")
    axes.set_yticks(positions, [*map(escape_label, table.index)])
    axes.set(xlabel="Coefficient, with its 95% interval", ylim=(len(table) - 0.5, -0.5))
    return figure
