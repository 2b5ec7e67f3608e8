"""The UCI Heart Disease data, as the heart examples use it: one file for each hospital.

Collected by Andras Janosi, M.D. (Hungarian Institute of Cardiology, Budapest); William
Steinbrunn, M.D. (University Hospital, Zurich); Matthias Pfisterer, M.D. (University Hospital,
Basel); and Robert Detrano, M.D., Ph.D. (V.A. Medical Center, Long Beach, and Cleveland Clinic
Foundation). CC BY 4.0. Download it from https://archive.ics.uci.edu/dataset/45.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
COLUMNS = [
    *["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"],
    *["thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"],
]


def create_parser(description: str, seeds: int) -> argparse.ArgumentParser:
    """The options that both examples take."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds processed.*.data")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--quick", action="store_true", help="one seed, and few rounds")
    return parser


def find_files(directory: Path) -> dict[str, Path]:
    paths = {name: directory / f"processed.{name}.data" for name in HOSPITALS}
    if absent := [path.name for path in paths.values() if not path.is_file()]:
        sys.exit(f"{directory} lacks {', '.join(absent)}.\n\n{__doc__}")
    return paths


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, names=COLUMNS, na_values="?")


def read_with_diagnosis(path: Path) -> pd.DataFrame:
    """The 13 features, and whether there is any disease."""
    rows = read_table(path)
    return rows.drop(columns="num").assign(disease=(rows["num"] > 0).astype(int))
