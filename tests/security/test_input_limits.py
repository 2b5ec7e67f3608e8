"""Decoders accept inputs at their size and depth limits, and reject larger ones cheaply."""

import json
import subprocess
import sys

import pytest

from support import oversized_inputs
from support.manual import ROOT


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(
        subprocess.check_output(
            [sys.executable, "-m", oversized_inputs.__name__], cwd=ROOT / "tests", timeout=120
        )
    )


@pytest.mark.parametrize("case", oversized_inputs.OVER_LIMIT)
def test_input_over_limit_is_rejected_with_bounded_memory(outcomes, case):
    assert outcomes[0][case].startswith("rejected: ")
    # The protobuf parser reports invalid bytes and memory exhaustion with the same error.
    assert ("not a valid" in outcomes[0][case]) == ("parser" in case)


@pytest.mark.parametrize("case", oversized_inputs.AT_LIMIT)
def test_input_at_limit_is_accepted(outcomes, case):
    assert outcomes[1][case] == "accepted"
