"""Times the researcher's features on four real daemons, beside their single-machine baselines.

    python benchmarks/plans.py [FEATURE ...] [--tables usual large huge wide levels]

The rows are synthetic. A study is timed from its approval to its result, with its workers' start.
Its baseline gets the pooled rows in memory, and trains the same network on as many rows.
"""

import argparse
import copy
import functools
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import opacus
import pandas as pd
import statsmodels.api as sm
import torch
import torch._dynamo
from matplotlib.figure import Figure
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset

import researcher
from datasite import Contribution, layers

SITES, ROUNDS, PASSES, BATCH = 4, 20, 5, 128
TABLES = {  # rows over all sites, numbers, categories, and the levels of each
    "usual": (20_000, 20, 4, 5),
    "large": (200_000, 20, 4, 5),
    "huge": (2_000_000, 20, 4, 5),
    "wide": (20_000, 500, 4, 5),
    "levels": (40_000, 20, 4, 150),
}
METHODS = {
    "training": {},
    "dropout": {"method": researcher.MCDropout()},
    "mfvi": {"method": researcher.MFVI()},
    "ensemble": {"method": researcher.Ensemble()},
    "sngp": {"method": researcher.SNGP()},
    "privacy": {"privacy": researcher.Privacy(3), "model": researcher.MLP((32,), 0)},
}


def make_table(rows, numbers, categories, levels):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, numbers))).add_prefix("x")
    names = pd.array([f"level {n}" for n in range(levels)])
    kinds = {f"c{n}": names[random.integers(levels, size=rows)] for n in range(categories)}
    return table.assign(**kinds, y=1 * (table["x0"] + table["x1"] > random.logistic(size=rows)))


def time_call(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def time_best_call(work):
    """The best of three, unless one takes long enough to trust."""
    first = time_call(work)[0]
    return first if first > 2 else min(first, time_call(work)[0], time_call(work)[0])


def encode_inputs(rows):
    """What `Model.encode` does, in pandas."""
    numbers, text = rows.filter(like="x"), rows.filter(like="c")
    kinds = {name: pd.CategoricalDtype([*text[name].unique(), "other"]) for name in text}
    parts = [(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(text.astype(kinds))]
    return torch.tensor(np.hstack([part.to_numpy(np.float32) for part in parts]))


def predict_probabilities(network, rows):
    with torch.no_grad():
        return network.eval()(encode_inputs(rows)).sigmoid().numpy().ravel()


def compute_scores(truth, probability):
    for score in (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss):
        score(truth, probability)
    return metrics.matthews_corrcoef(truth, probability > 0.5)


def run_torch_loop(network, rows, private):
    training, test = rows[len(rows) // 4 :], rows[: len(rows) // 4]
    examples = TensorDataset(
        encode_inputs(training), torch.tensor(training[["y"]].to_numpy("float32"))
    )
    loader = DataLoader(examples, 16_384 if private else BATCH, shuffle=True)
    optimizer = torch.optim.Adam(network.train().parameters())
    if private:
        network, optimizer, loader = opacus.PrivacyEngine(accountant="rdp").make_private(
            module=network,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=1,
            max_grad_norm=1,
        )
    for _ in range(PASSES):
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(network(x), y)
            (loss + layers.kl_divergence(network) / len(training)).backward()
            optimizer.step()
    return compute_scores(test["y"], predict_probabilities(network, test))


def count(data):
    return Contribution(sum=len(data))


class Features:
    """Each public method returns our seconds, and those of the baseline."""

    def __init__(self, cluster, rows, directory):
        self._cluster, self._rows, self._folder = cluster, rows, directory

    def _submit(self, job, **spec):
        return self._cluster.sites.submit(job, dataset="rows", purpose="A benchmark", **spec)

    def _approved(self, job, **spec):
        study = self._submit(job, **spec)
        self._cluster.approve(study)
        return study

    def _run(self, plan):
        return time_call(functools.partial(self._approved(plan).run, progress=False))

    def _plan(self, **options):
        return researcher.Training("y", rounds=ROUNDS, epochs=PASSES / ROUNDS, **options)

    @functools.cached_property
    def _trained(self):
        return self._run(researcher.Training("y", rounds=2, epochs=0.1))[1]

    def submit(self):
        return time_best_call(lambda: self._submit(researcher.Training("y")).withdraw()), None

    def first_round(self):
        self._rows.to_parquet(path := self._folder / "rows.parquet")
        return time_call(self._approved(count).round)[0], time_best_call(
            lambda: pd.read_parquet(path)
        )

    def later_round(self):
        study = self._approved(count, rounds=4)
        study.round()
        return time_best_call(study.round), None

    def describe(self):
        def plain(rows=self._rows):
            counts = [rows[name].value_counts() for name in rows.filter(like="c")]
            return rows.describe(), rows.corr(numeric_only=True), counts

        return self._run(researcher.Describe(correlations=True))[0], time_best_call(plain)

    def regression(self):
        def plain(rows=self._rows):
            x = sm.add_constant(
                pd.get_dummies(rows.drop(columns="y"), drop_first=True, dtype=float)
            )
            return sm.Logit(rows["y"], x).fit(disp=False).conf_int()

        return self._run(researcher.Regression("y"))[0], time_best_call(plain)

    def train(self, options):
        datasite_seconds, result = self._run(self._plan(**options))
        network = copy.deepcopy(result.model.network)
        members = list(network) if isinstance(network, torch.nn.ModuleList) else [network]
        private = "privacy" in options
        return datasite_seconds, time_call(
            lambda: [run_torch_loop(m, self._rows, private) for m in members]
        )[0]

    def evaluation(self):
        model, rows = self._trained.model, self._rows
        datasite_seconds = self._run(researcher.Evaluation(model))[0]
        return datasite_seconds, time_best_call(
            lambda: compute_scores(rows["y"], predict_probabilities(model.network, rows))
        )

    def prediction(self):
        model, rows = self._trained.model, self._rows
        return time_best_call(lambda: model.predict(rows)), time_best_call(
            lambda: predict_probabilities(model.network, rows)
        )

    def report(self):
        result = self._trained

        def plain():
            """As many pictures and panels, of one line each."""
            for panels in (3, 1, 2, 2):
                figure = Figure((3.6 * panels, 3.3), layout="constrained")
                for axes in figure.subplots(1, panels, squeeze=False).flat:
                    axes.plot(np.linspace(0, 1, 100))
                figure.savefig(self._folder / "plot.png", dpi=150)

        return time_best_call(lambda: result.report(self._folder / "report.html")), time_best_call(
            plain
        )

    def save_and_load(self):
        result, path = self._trained, self._folder / "model.pt"

        def plain():
            torch.save(result.model.network.state_dict(), path)
            result.model.network.load_state_dict(torch.load(path))

        return time_best_call(lambda: researcher.load(result.save(self._folder))), time_best_call(
            plain
        )


FEATURES = {name: work for name, work in vars(Features).items() if name[0] != "_"}
FEATURES |= {name: functools.partial(Features.train, options=o) for name, o in METHODS.items()}
del FEATURES["train"]


def measure(table, names):
    rows = make_table(*TABLES[table])
    sites = {f"site{n}": rows[n::SITES] for n in range(SITES)}
    with (
        researcher.local_cluster(sites, "rows") as cluster,
        tempfile.TemporaryDirectory() as directory,
    ):
        features = Features(cluster, rows, Path(directory))
        features.later_round()  # the workers' parent is still importing torch
        for name in names:
            datasite_seconds, plain = FEATURES[name](features)
            baseline = f"{plain:.3f} | {datasite_seconds / plain:.1f}" if plain else " | "
            print(f"| {table} | {name} | {datasite_seconds:.3f} | {baseline} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["usual", "large"])
    options = parser.parse_args()
    names = options.features or list(FEATURES)
    if unknown := [name for name in names if name not in FEATURES]:
        parser.error(f"there is no feature {unknown[0]}")
    warnings.simplefilter("ignore", UserWarning)  # Opacus's advice
    print("| Table | Feature | Seconds | On one machine | Ratio |\n" + "| --- " * 5 + "|")
    for table in options.tables:
        measure(table, names)


if __name__ == "__main__":
    main()
