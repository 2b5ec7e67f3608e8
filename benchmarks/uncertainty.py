"""Each method for uncertainty, federated beside pooled, on MNIST and on the heart data.

    python benchmarks/uncertainty.py --mnist DIR --heart DIR [--only TEXT] [--out DIR]

It keeps each finished row in --out, so it can be stopped, and run in parts side by side. A pooled
run is the same plan and code, with one set of rows in place of the sites. Time is CPU time.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from in_process import run_plan_in_process
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split

import researcher

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import heart_data
import mnist

METHODS = {
    "dropout": researcher.MCDropout(),
    "mfvi": researcher.MFVI(),
    "sngp": researcher.SNGP(),
    "ensemble": researcher.Ensemble(researcher.MFVI()),
}
HEART_SEEDS = 2


def train_pooled(rows, plan):
    return run_plan_in_process(plan, {"all": rows})


def time_call(train, rows, plan):
    before = sum(os.times()[:4])  # the daemons and workers count once they have ended
    return train(rows, plan), sum(os.times()[:4]) - before


def compute_metrics(model, test, truth, ood_rows, seconds):
    prediction, other = model.predict(test), model.predict(ood_rows)
    confidence, is_correct = prediction.probabilities.max(axis=1), prediction.label == truth
    bins = np.minimum(confidence * 10, 9).astype(int)
    is_ood = np.repeat([0, 1], [len(prediction), len(other)])
    return {
        "accuracy": is_correct.mean(),
        "NLL": log_loss(truth, prediction.probabilities),
        "calibration error": np.abs(np.bincount(bins, confidence - is_correct)).sum()
        / len(is_correct),
        "detection, total": roc_auc_score(is_ood, [*prediction.total, *other.total]),
        "detection, epistemic": roc_auc_score(is_ood, [*prediction.epistemic, *other.epistemic]),
        "seconds": seconds,
    }


def measure_mnist(directory, name, split, out):
    rows, test, fashion = (
        mnist.read_images(directory, part)
        for part in ("mnist_train", "mnist_test", "fashion_test_2000")
    )
    sites, random = np.arange(len(rows["labels"])) % 4, np.random.default_rng(0)
    for label, shares in enumerate(random.dirichlet([0.5] * 4, 10)) if split == "skewed" else ():
        own = rows["labels"] == label
        sites[own] = random.choice(4, own.sum(), p=shares)
    plan = mnist.plan((METHODS | mnist.METHODS)[name])
    if split == "pooled":
        result, seconds = time_call(train_pooled, rows, plan)
    else:
        result, seconds = time_call(mnist.train, mnist.partition_rows(rows, sites), plan)
    result.save(out / split / name)
    result.plots()["By round"].savefig(out / split / f"{name}-rounds.png")
    return compute_metrics(result.model, test, test["labels"], fashion, seconds)


def measure_heart(directory, name, split, _):
    """Foreign rows are test rows with the heart rate, cholesterol and pressure in other units."""
    tables = {
        site: heart_data.read_with_diagnosis(path)
        for site, path in heart_data.find_files(directory).items()
    }
    runs = []
    for seed in range(HEART_SEEDS):
        parts = {site: train_test_split(table, random_state=seed) for site, table in tables.items()}
        rows, test = ({site: part[side] for site, part in parts.items()} for side in (0, 1))
        plan = researcher.Training("disease", method=METHODS[name], test_share=0, seed=seed)
        train, rows = (train_pooled, pd.concat(rows)) if split == "pooled" else (mnist.train, rows)
        if split == "pooled":
            rows = rows.reset_index(drop=True)
        result, seconds = time_call(train, rows, plan)
        test = pd.concat(test)
        units = {"thalach": 60, "chol": 38.67, "trestbps": 7.5}
        ood_rows = test.assign(**{column: test[column] / unit for column, unit in units.items()})
        runs.append(compute_metrics(result.model, test, test["disease"], ood_rows, seconds))
    return pd.DataFrame(runs).mean().to_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--heart", type=Path, required=True)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--out", type=Path, default=Path("uncertainty"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    tasks = {
        "MNIST": (measure_mnist, options.mnist, ["pooled", "even", "skewed"]),
        "heart": (measure_heart, options.heart, ["pooled", "hospitals"]),
    }
    table = {}
    for data, (measure, directory, splits) in tasks.items():
        for name, split in ((name, split) for name in METHODS for split in splits):
            path = options.out / f"{data}-{name}-{split}.json"
            if options.only in path.name and not path.exists():
                path.write_text(json.dumps(measure(directory, name, split, options.out)))
            if path.exists():
                table[data, name, split] = json.loads(path.read_text())
    print(pd.DataFrame.from_dict(table, "index").round(4).to_string())


if __name__ == "__main__":
    main()
