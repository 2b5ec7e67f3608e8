"""Heart disease at four hospitals, as a researcher's own code: one request to scale, one to train.

    python examples/heart.py --data DIRECTORY [--quick]

Since the data is public, it also repeats the training in a plain loop, and compares the two.
"""

from pathlib import Path
from typing import Annotated

import heart_data
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay, matthews_corrcoef
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import researcher
from datasite import Contribution, Range

MEASURED = ["trestbps", "chol", "thalach", "oldpeak"]
CODED = ["cp", "fbs", "restecg", "exang", "slope", "ca", "thal"]
CODES = 8
ROUNDS = 75


def split_rows(data):
    """Hold out a quarter, stratified by sex and diagnosis unless a group has one patient."""
    groups = 2 * data["sex"] + (data["num"] > 0)
    groups = groups if groups.value_counts().min() > 1 else None
    return train_test_split(data, random_state=12345, stratify=groups)


def sum_moments(data):
    """All that the scaling needs, from training rows alone."""
    rows, _ = split_rows(data)
    values = rows[MEASURED + CODED]
    codes = [np.bincount(rows[name].dropna().astype(int), minlength=CODES) for name in CODED]
    sums = [values.count(), values.sum(), (values**2).sum()]
    return Contribution(weight=len(rows), sum={"moments": np.array(sums), "codes": np.array(codes)})


def compute_scaling(total):
    """Return each feature's imputed value, and its mean and standard deviation after imputation."""
    count, first, second = total.sum["moments"]
    fill = np.concatenate([(first / count)[: len(MEASURED)], total.sum["codes"].argmax(axis=1)])
    missing_counts = total.weight - count
    mean = (first + missing_counts * fill) / total.weight
    std = np.sqrt((second + missing_counts * fill**2) / total.weight - mean**2)
    return np.array([fill, mean, std])


def build_network():
    layers = [nn.Linear(11, 22), nn.Sigmoid(), nn.Linear(22, 11), nn.Sigmoid(), nn.Linear(11, 1)]
    return nn.Sequential(*layers, nn.Sigmoid(), nn.Flatten(0))


def encode_tensors(rows, scaling):
    fill, mean, std = scaling
    x = rows[MEASURED + CODED].to_numpy(float)
    x = (np.where(np.isnan(x), fill, x) - mean) / std
    return torch.tensor(x, dtype=torch.float32), torch.tensor(rows["num"].to_numpy() > 0)


def count_confusion(model, x, y):
    return torch.bincount(2 * y + (model(x) > 0.5), minlength=4).reshape(2, 2)


def train(data, params, scaling, seed: Annotated[int, Range(0, 10**6)]):
    """Score the shared model, then train it for five epochs."""
    training, test = (encode_tensors(rows, scaling) for rows in split_rows(data))
    model = build_network()
    model.load_state_dict(params)
    scores = {"training": count_confusion(model, *training), "test": count_confusion(model, *test)}
    x, y = training
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    shuffle = torch.Generator().manual_seed(seed)
    for _ in range(5):
        for batch in torch.randperm(len(y), generator=shuffle).split(200):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(model(x[batch]), y[batch].float()).backward()
            optimizer.step()
    return Contribution(mean=model.state_dict(), weight=len(y), sum=scores)


def compute_mcc(matrix):
    return matthews_corrcoef([0, 0, 1, 1], [0, 1, 0, 1], sample_weight=matrix.flatten().numpy())


def train_federated(cluster, start, scaling, seed, round_count):
    """Return the trained parameters, and the scores after 0, 1, 2... rounds."""
    study = cluster.sites.submit(
        train,
        dataset="heart",
        columns=[*MEASURED, *CODED, "sex", "num"],
        rounds=round_count + 1,  # one more, to score the last model
        purpose="Predict heart disease from eleven clinical findings",
        example={"params": start, "scaling": scaling, "seed": 0},
    )
    cluster.approve(study)
    following, scores = start, []
    for number in trange(round_count + 1, desc=f"seed {seed}", leave=False, disable=None):
        params = following
        total = study.round(params=params, scaling=scaling, seed=1000 * seed + number)
        following = total.mean
        scores.append(total.sum)
    return params, scores


def train_in_process(tables, params, scaling, seed, round_count):
    for number in range(round_count):
        parts = [train(table, params, scaling, 1000 * seed + number) for table in tables]
        rows = sum(part.weight for part in parts)
        params = {
            name: (sum(part.weight * part.mean[name].double() for part in parts) / rows).float()
            for name in params
        }
    return params


def plot_results(runs):
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, matrix = figure.subplots(1, 2, width_ratios=[3, 2])
    for colour, part in enumerate(["training", "test"]):
        by_seed = np.array([[compute_mcc(scores[part]) for scores in run] for run in runs])
        curves.plot(by_seed.T, f"C{colour}", alpha=0.25, linewidth=1)
        curves.plot(by_seed.mean(axis=0), f"C{colour}", label=f"{part} rows")
    curves.set(title="All four hospitals: each seed, and the mean", xlabel="Round", ylabel="MCC")
    curves.legend(loc="lower right")
    last = runs[0][-1]["test"].numpy()
    display = ConfusionMatrixDisplay(last, display_labels=["healthy", "disease"])
    display.plot(ax=matrix, cmap="Blues", colorbar=False)
    matrix.set(title="Test rows, first seed")
    return figure


def main():
    parser = heart_data.create_parser(__doc__, seeds=3)
    parser.add_argument("--plot", type=Path, default=Path("heart.png"))
    options = parser.parse_args()
    files = heart_data.find_files(options.data)
    tables = [heart_data.read_table(path) for path in files.values()]
    torch.set_num_threads(1)
    seed_count, round_count = (1, 5) if options.quick else (options.seeds, ROUNDS)
    runs = []
    with researcher.local_cluster(
        files, dataset="heart", columns=heart_data.COLUMNS, missing="?"
    ) as cluster:
        study = cluster.sites.submit(
            sum_moments, dataset="heart", purpose="Put features on one scale"
        )
        cluster.approve(study)
        scaling = compute_scaling(study.round())
        for seed in range(seed_count):
            torch.manual_seed(seed)
            start = build_network().state_dict()
            params, scores = train_federated(cluster, start, scaling, seed, round_count)
            plain = train_in_process(tables, start, scaling, seed, round_count)
            error = max((params[name] - plain[name]).abs().max() for name in params)
            print(
                f"Seed {seed}: test MCC {compute_mcc(scores[-1]['test']):.3f}, "
                f"{error:.1e} from a plain loop"
            )
            runs.append(scores)
    mean = np.mean([compute_mcc(run[-1]["test"]) for run in runs])
    print(f"Mean MCC on {runs[0][-1]['test'].sum()} test patients: {mean:.3f}")
    plot_results(runs).savefig(options.plot, dpi=130)
    print(f"Plot: {options.plot}")


if __name__ == "__main__":
    main()
