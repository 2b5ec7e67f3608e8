"""What privacy costs in quality, on heart and MNIST, judged on rows that no site holds.

    python benchmarks/privacy.py --heart DIRECTORY --mnist DIRECTORY

The directories are those of examples/heart.py and examples/mnist.py. The sites' steps run in this
process, with the same noise as at a site.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from in_process import run_plan_in_process
from sklearn.metrics import roc_auc_score

import researcher

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import heart_data


def train(sites, target, epsilon, **options):
    privacy = researcher.Privacy(epsilon) if epsilon else None
    return run_plan_in_process(researcher.Training(target, privacy=privacy, **options), sites)


def heart(directory, epsilon, seed):
    """AUROC on a quarter of each hospital's rows. The study trains on the rest."""
    sites, test = {}, []
    for index, path in enumerate(heart_data.find_files(directory).values()):
        rows = heart_data.read_table(path)
        rows = rows.assign(ill=1 * (rows["num"] > 0)).drop(columns="num")
        test.append(rows.sample(frac=0.25, random_state=seed))
        sites[str(index)] = rows.drop(test[-1].index)
    test = pd.concat(test)
    result = train(sites, "ill", epsilon, seed=seed, test_share=0)
    return roc_auc_score(test["ill"], result.predict(test).probabilities[:, 1])


def mnist(directory, epsilon, seed):
    """Accuracy on the 10,000 test images, after training on 60,000 at four sites."""
    rows, test = (dict(np.load(directory / f"mnist_{part}.npz")) for part in ("train", "test"))
    sites = {str(s): {name: rows[name][s::4] for name in ("images", "labels")} for s in range(4)}
    result = train(sites, "labels", epsilon, seed=seed, test_share=0)
    return (result.predict(test).label == test["labels"]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--heart", type=Path, metavar="DIRECTORY")
    parser.add_argument("--mnist", type=Path, metavar="DIRECTORY")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 3, 8, 0], help="0: none")
    options = parser.parse_args()
    if not (options.heart or options.mnist):
        parser.error("give --heart, --mnist or both")
    torch.set_num_threads(1)
    for measure, directory, seeds in ((heart, options.heart, 10), (mnist, options.mnist, 1)):
        for epsilon in options.epsilons if directory else ():
            scores = [measure(directory, epsilon, seed) for seed in range(seeds)]
            spread = f" ({min(scores):.3f} to {max(scores):.3f}, {seeds} seeds)" * (seeds > 1)
            label = f"{measure.__name__}, " + (f"epsilon {epsilon:g}" if epsilon else "no privacy")
            print(f"{label}: {np.mean(scores):.3f}{spread}", flush=True)


if __name__ == "__main__":
    main()
