"""An end-to-end demo: four real daemons train one model on breast cancer data."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import train_test_split
from torch import nn

import researcher
from datasite import Contribution
from researcher.client.study import Study
from researcher.reporting.progress import Progress

ROW_FRACTIONS = {"north": 0.4, "east": 0.3, "south": 0.2, "west": 0.1}
ROUND_COUNT = 30


def build_network() -> nn.Module:
    # Batch normalisation scales the inputs, so the study needs no second request for that.
    return nn.Sequential(
        nn.BatchNorm1d(30, momentum=0.5), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2)
    )


def train(data: pd.DataFrame, params: dict[str, Any], epochs: int) -> Contribution:
    """Evaluate the global model on a held-out quarter of the rows, then train it on the rest."""
    x = torch.tensor(data.drop(columns="malignant").to_numpy(), dtype=torch.float32)
    y = torch.tensor(data["malignant"].to_numpy())
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.25, random_state=0)
    model = build_network()
    model.load_state_dict(params)
    predicted = model.eval()(x_test).argmax(dim=1)
    confusion = torch.bincount(2 * y_test + predicted, minlength=4).reshape(2, 2)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.2)
    for _ in range(epochs):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x_train), y_train).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return Contribution(mean=model.state_dict(), weight=len(y_train), sum={"confusion": confusion})


def run_demo(plot_path: Path) -> None:
    cancer = load_breast_cancer(as_frame=True)
    rows = cancer.data.assign(malignant=1 - cancer.target).sample(frac=1, random_state=0)
    offsets = (np.cumsum([0, *ROW_FRACTIONS.values()]) * len(rows)).round().astype(int)
    partitions = {n: rows.iloc[offsets[i] : offsets[i + 1]] for i, n in enumerate(ROW_FRACTIONS)}
    print("Partitioning scikit-learn's Wisconsin breast cancer data across four hospitals.")
    with researcher.local_cluster(partitions, dataset="cancer") as cluster:
        for name, site in cluster.sites.items():
            row_count = len(partitions[name])
            print(f"  {name:<5}  {row_count:>3} patients  daemon at {site.address}, over TLS")
        torch.manual_seed(0)
        initial_params = build_network().state_dict()
        print("\nDry-running the job on mock data, then submitting it to each owner.")
        study: Study[Any] = cluster.sites.submit(
            train,
            dataset="cancer",
            rounds=ROUND_COUNT,
            purpose="Classify breast masses as malignant or benign",
            example={"params": initial_params, "epochs": 3},
        )
        for name in cluster.sites:
            cluster.approve(study, [name])
            print(f"  {name:<5}  request {study.request.short_id} is {study.status()[name].status}")
        print("\nTraining. Each hospital sends only a masked share, and we see only their sum.")
        confusion_matrices = _run_rounds(study, initial_params)
    test_count = confusion_matrices[-1].sum()
    accuracy = confusion_matrices[-1].trace() / test_count
    print(f"\nAccuracy on {test_count} held-out patients of all four hospitals: {accuracy:.1%}")
    _plot_results(confusion_matrices).savefig(plot_path, dpi=130)
    print(f"Plot: {plot_path.resolve()}")


def _run_rounds(study: Study[Any], params: dict[str, Any]) -> list[Any]:
    confusion_matrices = []
    with contextlib.closing(Progress()) as progress:
        for number in range(1, ROUND_COUNT + 1):
            total = study.round(params=params, epochs=3)
            params = total.mean
            confusion_matrices.append(confusion := total.sum["confusion"].numpy())
            accuracy = confusion.trace() / confusion.sum()
            progress.update_bar("Training", number, ROUND_COUNT, f"accuracy {accuracy:.1%}")
    return confusion_matrices


def _plot_results(confusion_matrices: list[Any]) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    curve, matrix = figure.subplots(1, 2, width_ratios=[3, 2])
    accuracies = [confusion.trace() / confusion.sum() for confusion in confusion_matrices]
    curve.plot(accuracies, marker=".")
    curve.set(title="Held-out patients of all four hospitals", xlabel="Rounds of training")
    curve.set(ylabel="Accuracy", ylim=(None, 1))
    curve.grid(alpha=0.3)
    display = ConfusionMatrixDisplay(confusion_matrices[-1], display_labels=["benign", "malignant"])
    display.plot(ax=matrix, cmap="Blues", colorbar=False)
    matrix.set(title="In the last round")
    return figure
