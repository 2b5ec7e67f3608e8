"""Times the owner's commands at a typical size and at ten times that, against baselines.

    python benchmarks/owner.py [FEATURE ...] [--repeats 3] [--inputs DIR]

Each command and each baseline runs in a new process, so both times include start-up. They
alternate, and the fastest run is reported. A feature that stores data gets a new home each run.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import researcher
from datasite import Contribution
from datasite.data import frames
from datasite.data.dataset import prepare_dataset
from datasite.request.document import Request
from datasite.services import imports
from datasite.store import audit_log, requests
from datasite.store.home import Home, find_free_address

DATASITE = Path(sys.executable).with_name("datasite")
# A child's peak memory starts at its parent's, so a small intermediate process measures it.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, input=b"q")
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / 2 ** (20 if sys.platform == "darwin" else 10))
sys.exit(done.returncode)
"""
TO_SQL = "import pandas; pandas.{}.to_sql('data', sqlite3.connect('plain.db'), index=False)"
ROWS = "sqlite3.connect('home/site.db').execute('SELECT * FROM {}')"
COPY = "import shutil; shutil.copy({!r}, 'copy'); os.sync()"
BASELINES = {
    "csv": ("pandas", TO_SQL.format("read_csv('data.csv')")),
    "xlsx": ("pandas", TO_SQL.format("read_excel('data.xlsx', engine='calamine')")),
    "parquet": ("pandas", TO_SQL.format("read_parquet('data.parquet')")),
    "npz": ("NumPy", "import numpy; numpy.savez('copy', **numpy.load('data.npz')); os.sync()"),
    "list": ("sqlite3", f"print(chr(10).join(map(str, {ROWS.format('requests')})))"),
    "log": ("sqlite3", f"print(chr(10).join(map(str, {ROWS.format('record')})))"),
    "verify": (
        "hashlib",
        f"import hashlib\nfor r in {ROWS.format('record')}: hashlib.sha256(repr(r).encode())",
    ),
    "backup": (
        "a copy",
        "import shutil; shutil.copytree('home', 'copied', dirs_exist_ok=True); os.sync()",
    ),
    "restore": ("a copy", COPY.format("backup.zip")),
}


def make_table(rows, width_factor=1):
    """30 columns: an id, a date, 4 categorical, 8 integer and 16 float."""
    rng = np.random.default_rng(rows)
    levels = np.array(["none", "mild", "moderate", "severe"])
    missing_offsets = np.array([0] * 19 + [np.nan])
    return pd.DataFrame(
        {
            "patient": np.strings.zfill(np.arange(rows).astype(str), 8),
            "admitted": np.datetime64("2015-01-01") + rng.integers(0, 3650, rows).astype("m8[D]"),
            **{f"grade_{i}": rng.choice(levels, rows) for i in range(4 * width_factor)},
            **{f"count_{i}": rng.integers(0, 300, rows) for i in range(8 * width_factor)},
            **{
                f"lab_{i}": rng.normal(100, 30, rows).round(2) + rng.choice(missing_offsets, rows)
                for i in range(16 * width_factor)
            },
        }
    )


def make_images(rows):
    pixels = np.random.default_rng(0).integers(0, 256, (rows, 28, 28), np.uint8)
    return {"image": pixels, "label": pixels[:, 0, 0] % 10}


def measure_command(directory, *command):
    """Return the seconds that a command takes, and its peak memory in MiB."""
    line = [sys.executable, "-S", "-c", MEASURE_SCRIPT, *map(str, command)]
    result = subprocess.run(line, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Command failed: {command}\n{result.stderr}")
    return tuple(map(float, result.stdout.split()))


def write_csv(directory, rows):
    make_table(rows).to_csv(directory / "data.csv", index=False)
    make_table(200).to_csv(directory / "mock.csv", index=False)


def write_xlsx(directory, rows):
    make_table(rows).to_excel(directory / "data.xlsx", index=False)


def write_parquet(directory, rows):
    make_table(rows).to_parquet(directory / "data.parquet")


def write_npz(directory, rows):
    np.savez(directory / "data.npz", **make_images(rows))


def make_home(directory, data):
    with Home.create(directory / "home", "a") as home:
        imports.add_dataset(home, "data", prepare_dataset(data, None, "", 10), data, None)


def make_wide_home(directory, columns):
    make_home(directory, frames.frame_to_table(make_table(1000, columns // 28)))


def make_large_home(directory, megabytes):
    make_home(directory, frames.arrays_to_table(make_images(megabytes * 2**20 // 28**2)))
    measure_command(directory, DATASITE, "backup", "backup.zip", "--home", "home")


def add_mean_age(data, params):
    return Contribution(mean=params + np.float32(data["age"].mean()), weight=len(data))


def submit_study(cluster, values, rounds=1):
    example = {"params": np.zeros(values, np.float32)}
    options = {"dataset": "data", "purpose": "A benchmark", "rounds": rounds, "example": example}
    return cluster.sites.submit(add_mean_age, **options)


def start_cluster(**settings):
    sources = {name: pd.DataFrame({"age": range(20)}) for name in "abc"}
    return researcher.local_cluster(sources, "data", settings=settings)


def make_old_home(directory, count):
    """One pending request after many approved ones, and ten audit log entries for each."""
    with start_cluster() as cluster:
        cluster.approve(first := submit_study(cluster, 1))
        (directory / "pending").write_text(submit_study(cluster, 2).id)
        cluster.kill("a")
        shutil.copytree(cluster.homes["a"], directory / "home")
    with Home(directory / "home") as home, home.write() as db:
        message = requests.load_document(db, first.id).message
        sql = db.exec_driver_sql
        row = sql("SELECT * FROM requests WHERE id = ?", (first.id,)).one()
        members = sql("SELECT members FROM rosters").scalar()
        for number in range(count - 2):
            message.nonce = number.to_bytes(16)
            copy = Request(message.SerializeToString())
            sql(f"INSERT INTO requests VALUES (?{', ?' * (len(row) - 1)})", (copy.id, *row[1:]))
            sql("INSERT INTO documents VALUES (?, ?)", (copy.id, copy.document))
            sql("INSERT INTO rosters VALUES (NULL, 'data', ?, ?)", (copy.id, members))
            for round_ in range(10):
                audit_log.append_entry(
                    db, "round ended", request=copy.id, number=round_, outcome="answered"
                )


# For each feature: its input factory, the typical size and its unit, and the command.
FEATURES = {
    "help": (make_wide_home, 0, "", "--help"),
    "csv": (write_csv, 100_000, "rows", "data add data data.csv --yes"),
    "mock": (write_csv, 100_000, "rows", "data add data data.csv --mock mock.csv --yes"),
    "xlsx": (write_xlsx, 10_000, "rows", "data add data data.xlsx --yes"),
    "parquet": (write_parquet, 100_000, "rows", "data add data data.parquet --yes"),
    "npz": (write_npz, 60_000, "images", "data add data data.npz --yes"),
    "data": (make_wide_home, 280, "columns", "data show data"),
    "list": (make_old_home, 1000, "requests", "requests list"),
    "show": (make_old_home, 1000, "requests", "requests show ID"),
    "review": (make_old_home, 1000, "requests", "review"),
    "try": (make_old_home, 1000, "requests", "requests try ID"),
    "approve": (make_old_home, 1000, "requests", "requests approve ID --yes"),
    "log": (make_old_home, 10_000, "entries", "log"),
    "verify": (make_old_home, 10_000, "entries", "log --verify"),
    "status": (make_old_home, 1000, "requests", "status"),
    "doctor": (make_large_home, 50, "MiB", "doctor"),
    "backup": (make_large_home, 50, "MiB", "backup copy.zip"),
    "restore": (make_large_home, 50, "MiB", "restore backup.zip"),
}


@contextlib.contextmanager
def run_in_background(ready_text, *arguments):
    with subprocess.Popen([DATASITE, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any(ready_text in line for line in process.stderr):
                sys.exit(f"Command failed: {arguments}")
            yield
        finally:
            process.terminate()


def prepare_inputs(inputs, create_input, size):
    directory = inputs / f"{create_input.__name__}-{size}"
    if not directory.exists():
        with tempfile.TemporaryDirectory(dir=inputs) as temporary_directory:
            create_input(Path(temporary_directory), size)
            Path(temporary_directory).rename(directory)
    return directory


def time_command(name, source, command):
    """Return the cost of the command and that of its baseline, in a copy of the inputs."""
    with (
        tempfile.TemporaryDirectory(dir=source.parent) as temporary_directory,
        contextlib.ExitStack() as stack,
    ):
        directory, home = Path(temporary_directory), Path(temporary_directory, "home")
        for path in source.iterdir():
            if path.name != "home":
                (directory / path.name).symlink_to(path)
            elif name != "restore":
                shutil.copytree(path, home)
        if command.startswith("data add"):
            Home.create(home, "a").database.close()
        if "ID" in command:
            command = command.replace("ID", (source / "pending").read_text())
        if name == "status":
            stack.enter_context(run_in_background("serving", "serve", "--home", home))
        os.sync()
        cost = measure_command(
            directory, DATASITE, *command.split(), *["--home", home] * (name != "help")
        )
        if name not in BASELINES:
            return cost, None
        return cost, measure_command(
            directory, sys.executable, "-c", f"import os, sqlite3\n{BASELINES[name][1]}"
        )


def time_rounds(values, rounds, **settings):
    with start_cluster(**settings) as cluster:
        cluster.approve(study := submit_study(cluster, values, rounds + 1))
        params, timestamps = np.zeros(values, np.float32), []
        for _ in range(rounds + 1):
            params = study.round(params=params).mean
            timestamps.append(time.perf_counter())
    np.testing.assert_allclose(params, 9.5 * len(timestamps), rtol=1e-6)
    return np.diff(timestamps).min(), None


def print_row(title, size, cost, baseline="", baseline_cost=None):
    cells = [
        "" if cost is None else f"{cost[0]:.2f} s" + (f", {cost[1]:,.0f} MiB" if cost[1] else "")
        for cost in (cost, baseline_cost)
    ]
    ratio = f"{cost[0] / baseline_cost[0]:.1f}" if baseline_cost else ""
    print(f"| {title} | {size} | {cells[0]} | {baseline} | {cells[1]} | {ratio} |", flush=True)


def main():
    names = [*FEATURES, "relay"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(names))
    parser.add_argument("--repeats", type=int, default=3, help="0 only creates the inputs")
    parser.add_argument("--inputs", type=Path, metavar="DIR", help="cache the inputs here")
    options = parser.parse_args()
    if unknown := set(options.features) - set(names):
        parser.error(f"{min(unknown)} is not a feature")
    print("| Command | Size | Datasite | Baseline | Baseline cost | Ratio |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        (inputs := Path(options.inputs or temporary_directory).resolve()).mkdir(exist_ok=True)
        for name in options.features or names:
            if name == "relay":
                time_relay(options.repeats)
                continue
            create_input, typical_size, unit, command = FEATURES[name]
            for size in sorted({typical_size, 10 * typical_size}):
                source = prepare_inputs(
                    inputs, create_input, size // 10 if unit == "entries" else size
                )
                if measurements := [
                    time_command(name, source, command) for _ in range(options.repeats)
                ]:
                    cost, baseline_cost = zip(*measurements, strict=True)
                    baseline = (BASELINES[name][0], min(baseline_cost)) if name in BASELINES else ()
                    print_row(f"`{command}`", f"{size:,} {unit}" * bool(size), min(cost), *baseline)


def time_relay(rounds):
    with run_in_background("Relaying", "relay", "--address", address := find_free_address()):
        for values in (1_000_000, 10_000_000) if rounds else ():
            relayed = time_rounds(values, rounds, relay=address)
            direct = time_rounds(values, rounds)
            print_row(
                "A round of 3 sites, relayed", f"{values:,} values", relayed, "direct", direct
            )


if __name__ == "__main__":
    main()
