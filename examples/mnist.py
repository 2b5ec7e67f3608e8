"""Three Bayesian networks on MNIST over four sites, tested on perturbed and unfamiliar images.

    python examples/mnist.py --data FOLDER [--quick]

FOLDER holds mnist_train.npz, mnist_test.npz and fashion_test_2000.npz, each with `images` and
`labels` as bytes. MNIST is by Yann LeCun, Corinna Cortes and Christopher J. C. Burges (CC BY-SA
3.0), and Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf at Zalando Research (MIT).
Each model is saved as it finishes, and a second run goes on with those that are left.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import researcher

MFVI = researcher.MFVI(prior=1, start=0.02, beta=1, samples=5)
METHODS = {
    "dropout": researcher.MCDropout(0.1, samples=5),
    "mfvi": MFVI,
    "ensemble": researcher.Ensemble(MFVI, members=5),
}
EPSILONS = [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4]


def read_images(directory, name, count=None):
    if not (path := directory / f"{name}.npz").is_file():
        sys.exit(f"There is no {path}.\n\n{__doc__}")
    with np.load(path) as file:
        return {
            "images": file["images"][:count] / np.float32(255),
            "labels": file["labels"][:count],
        }


def partition_rows(rows, sites):
    """`sites` gives each row's site, from 0."""
    return {f"site{s}": {name: array[sites == s] for name, array in rows.items()} for s in range(4)}


def plan(method, rounds=60, epochs=1 / 30):
    # Many short rounds keep the sites together: 30 of them make an epoch.
    network = researcher.CNN(channels=(32, 64, 128), hidden=())
    return researcher.Training(
        "labels", model=network, method=method, rounds=rounds, epochs=epochs, test_share=0
    )


def train(sites, plan):
    with researcher.local_cluster(sites, dataset="digits") as cluster:
        study = cluster.sites.submit(plan, dataset="digits", purpose="Read handwritten digits")
        cluster.approve(study)
        return study.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--quick", action="store_true", help="a tenth of the images, in 6 rounds")
    parser.add_argument("--out", type=Path, default=Path("mnist"))
    options = parser.parse_args()
    quick, out = options.quick, options.out / ("quick" if options.quick else "full")
    rows = read_images(options.data, "mnist_train", 6000 if quick else None)
    test = read_images(options.data, "mnist_test", 1000 if quick else None)
    fashion = read_images(options.data, "fashion_test_2000", 200 if quick else None)
    attacked = {name: array[: 50 if quick else 1000] for name, array in test.items()}
    for name, method in METHODS.items():
        if not (out / name / "model.json").exists():
            training = plan(method, rounds=6, epochs=1 / 3) if quick else plan(method)
            result = train(partition_rows(rows, np.arange(len(rows["labels"])) % 4), training)
            result.save(out / name)
            result.plots()["By round"].savefig(out / f"{name}-rounds.png")
    for name in METHODS:
        model = researcher.load(out / name)
        accuracy = (model.predict(test).label == test["labels"]).mean()
        checks = researcher.check_robustness(
            model,
            attacked,
            epsilons=EPSILONS,
            foreign=fashion,
            samples=1 if name == "ensemble" else 2,
        )
        print(f"\n{name}: accuracy {accuracy:.4f} on {len(test['labels']):,} test images\n{checks}")
        plots = checks.plots()
        plots["Robustness"].savefig(out / f"{name}-detection.png")
        plots["Perturbed inputs"].savefig(out / f"{name}-digits.png")
    print(f"\nThe models and pictures are in {out}.")


if __name__ == "__main__":
    main()
