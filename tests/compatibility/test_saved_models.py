"""Models saved by earlier releases still load. Each fixture was trained on synthetic rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import researcher

MODEL_DIRECTORIES = sorted((Path(__file__).parents[1] / "fixtures").glob("model-*/*/"))


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=lambda path: path.name)
def test_saved_model_of_each_format_reproduces_its_predictions(directory):
    rows = pd.read_csv(directory.parent / "rows.csv")
    actual = researcher.load(directory).predict(rows).table
    expected = pd.read_csv(directory / "predicted.csv")
    assert list(actual) == list(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
