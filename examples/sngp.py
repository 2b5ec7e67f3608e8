"""SNGP on four sites, each of which holds one strip of the data: two moons, a curve and a surface.

python examples/sngp.py [--quick]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from sklearn.metrics import roc_auc_score

import researcher

RANDOM = np.random.default_rng(0)


def train(rows, **options):
    ordered = rows.sort_values("x")
    strips = np.array_split(np.arange(len(rows)), 4)
    sites = {f"strip{n}": ordered.iloc[strip] for n, strip in enumerate(strips)}
    plan = researcher.Training("target", method=researcher.SNGP(), **options)
    with researcher.local_cluster(sites, dataset="points") as cluster:
        study = cluster.sites.submit(plan, dataset="points", purpose="Show doubt far from the data")
        cluster.approve(study)
        return study.run()


def plot_surfaces(figure, model, xs, ys, panels):
    """Draw each of the prediction's `panels` over a rectangle. Return the axes."""
    x, y = np.meshgrid(np.linspace(*xs, 140), np.linspace(*ys, 100))
    prediction = model.predict({"x": x.ravel(), "y": y.ravel()})
    axes = figure.subplots(1, len(panels))
    for one, (title, (pick, colours)) in zip(axes, panels.items(), strict=True):
        figure.colorbar(one.pcolormesh(x, y, pick(prediction).reshape(x.shape), cmap=colours))
        one.set(title=title, aspect=1)
    return axes


def make_moon_rows(seed):
    points, target = make_moons(1000, noise=0.1, random_state=seed)
    points += np.where(target[:, None], [0.1, -0.2], [-0.1, 0.2])
    return pd.DataFrame(points, columns=["x", "y"]).assign(target=target)


def run_moons(figure, **options):
    rows, fresh = make_moon_rows(0), make_moon_rows(1)
    ood_rows = pd.DataFrame(RANDOM.normal([2.5, -1.75], 0.1, (500, 2)), columns=["x", "y"])
    result = train(
        rows, model=researcher.MLP(hidden=[128] * 5, dropout=0.1), test_share=0, **options
    )
    inside, outside = result.predict(fresh), result.predict(ood_rows)
    auroc = roc_auc_score([0] * 1000 + [1] * 500, [*inside.variance, *outside.variance])
    accuracy = (inside.label == fresh["target"]).mean()
    print(f"Moons: accuracy {accuracy:.3f} on new points; AUROC {auroc:.3f} for the outsiders")
    panels = {
        "Probability": (lambda prediction: prediction.probabilities[:, 1], "RdBu"),
        "Variance": (lambda prediction: prediction.variance, "viridis"),
    }
    for one in plot_surfaces(figure, result.model, (-3.5, 3.5), (-2.5, 2.5), panels):
        one.scatter(rows["x"], rows["y"], 1, np.where(rows["target"], "cyan", "orange"))
        one.scatter(ood_rows["x"], ood_rows["y"], 1, "black")


def report(name, result, inside, outside):
    ratio = np.median(result.predict(outside).total) / np.median(result.predict(inside).total)
    rmse, covered = result.metrics["rmse"], result.metrics["coverage"]
    print(
        f"{name}: RMSE {rmse:.4f}; 95% intervals cover {covered:.1%}; "
        f"variance far outside is {ratio:,.0f} times that inside"
    )


def run_curve(figure, **options):
    x = np.linspace(-10_000, 10_000, 8000)
    y = x**3 + x - np.log(x**2)
    all_rows = pd.DataFrame({"x": x / x.std(), "target": (y - y.mean()) / y.std()})
    rows = all_rows[2000:6000].assign(
        target=lambda rows: rows["target"] + RANDOM.normal(0, 0.01, 4000)
    )
    result = train(rows, model=researcher.MLP(hidden=[64], dropout=0), **options)
    report("Curve", result, rows, all_rows[np.abs(x) > 8000])
    prediction, axes = result.predict(all_rows), figure.subplots()
    axes.fill_between(
        all_rows["x"], prediction.low, prediction.high, alpha=0.25, label="95% interval"
    )
    axes.scatter(rows["x"], rows["target"], 1, "grey", label="Data")
    axes.plot(all_rows["x"], prediction.mean, label="Fit")
    axes.plot(all_rows["x"], all_rows["target"], "k:", label="Truth")
    axes.set(ylim=(-1, 1), title="A curve, seen only in the middle")
    axes.legend()


def run_surface(figure, **options):
    rows = pd.DataFrame(RANDOM.uniform([-10, -10], [0, 10], (80_000, 2)), columns=["x", "y"])
    rows["target"] = np.sin(np.hypot(rows["x"], rows["y"])) + RANDOM.normal(0, 0.01, len(rows))
    result = train(rows, model=researcher.MLP(hidden=[128], dropout=0), **options)
    report("Surface", result, rows[:2000], rows[:2000].assign(x=lambda rows: 5 - rows["x"] / 2))
    panels = {
        "Fit of sin(r) from x < 0, cut at ±2": (
            lambda prediction: prediction.mean.clip(-2, 2),
            "RdBu",
        ),
        "Variance, log10": (lambda prediction: np.log10(prediction.total), "viridis"),
    }
    plot_surfaces(figure, result.model, (-10, 10), (-10, 10), panels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default=Path("sngp.png"))
    parser.add_argument("--quick", action="store_true", help="3 short rounds for each task")
    options = parser.parse_args()
    plot, length = options.plot, {"rounds": 3, "epochs": 0.2} if options.quick else {}
    figure = Figure(figsize=(10, 11), layout="constrained")
    for task, part in zip([run_moons, run_curve, run_surface], figure.subfigures(3), strict=True):
        task(part, **length)
    figure.savefig(plot, dpi=110)
    print(f"Plot: {plot}")


if __name__ == "__main__":
    main()
