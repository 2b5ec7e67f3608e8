"""Each example runs with --quick, on generated data in the format of its real data."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from support.manual import ROOT


def write_heart_data(directory, random):
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        disease = random.integers(0, 2, 120)
        table = pd.DataFrame(random.integers(0, 4, (120, 14)))
        table[[0, 3, 4, 7, 9]] = random.normal(100 + 20 * disease[:, None], 15, (120, 5)).round()
        table[1], table[13] = random.integers(0, 2, 120), disease
        table.loc[::9, 4] = np.nan
        table.to_csv(
            directory / f"processed.{hospital}.data", header=False, index=False, na_rep="?"
        )


def write_pressure_data(directory, random):
    recording, frame_index = np.repeat([1, 2, 3], 14), np.tile(np.arange(14), 3)
    for subject in range(1, 14):
        frames = random.integers(0, 100, (42, 64, 32), np.uint16)
        frames[np.arange(42), 16 * recording] += 900
        np.savez(
            directory / f"S{subject}", frames=frames, recording=recording, frame_index=frame_index
        )


def write_digits(directory, random):
    for name, count in {"mnist_train": 480, "mnist_test": 6, "fashion_test_2000": 6}.items():
        labels = (np.arange(count) // 4 % 2).astype(np.uint8)
        images = random.integers(0, 50, (count, 28, 28), np.uint8)
        images[labels == 1, :14] += 200
        np.savez(directory / name, images=images, labels=labels)


# For each example: its data, a line that it prints, and a file that it writes.
EXAMPLES = {
    "heart": (write_heart_data, r"test MCC \S+, (0.0e\+00|\S+e-0[6-9]) from a plain", "heart.png"),
    "heart_plans": (write_heart_data, r"mean +0\.9", "heart.html"),
    "pressure": (write_pressure_data, r"Unseen S1, S2, S3: mean accuracy \d", "pressure.png"),
    "mnist": (write_digits, r"ensemble: accuracy \d", "mnist/quick/ensemble-detection.png"),
    "sngp": (None, r"Surface: RMSE \d", "sngp.png"),
}


def test_every_example_is_listed():
    scripts = [path for path in ROOT.glob("examples/*.py") if "__main__" in path.read_text()]
    assert {path.stem for path in scripts} == EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_with_no_warning(name, tmp_path):
    write_data, expected_line, output_file = EXAMPLES[name]
    command = [sys.executable, ROOT / f"examples/{name}.py", "--quick"]
    if write_data:
        write_data(tmp_path, np.random.default_rng(0))
        command += ["--data", tmp_path]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert completed.returncode == 0 and "Warning" not in completed.stderr, completed.stderr
    assert re.search(expected_line, completed.stdout), completed.stdout
    assert (tmp_path / output_file).stat().st_size
