import sys
from pathlib import Path

import pytest
import torch

sys.path += [str(Path(__file__).parents[1] / "confinement")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
