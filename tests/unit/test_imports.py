"""torch and pandas cost start-up time and memory, so only code that needs them imports them."""

import subprocess
import sys

import pytest

from support.manual import ROOT

PROGRAMS = {
    "daemon": "import datasite.daemon.forked, datasite.cli",
    "specs": "from datasite.plans.registry import load_registry; load_registry()",
    "statistical plans": (
        "import researcher; researcher.Describe, researcher.Regression, researcher.connect\n"
        "import datasite.plans.describe.site, datasite.plans.regression.site\n"
        "import researcher.plans.describe.driver, researcher.plans.regression.driver"
    ),
    "crypto tests": "assert pytest.main(['--collect-only', '-q', 'tests/unit/crypto']) == 0",
}


def is_imported_by(module, program):
    program = f"import sys, pytest\n{program}\nprint({module!r} in sys.modules)"
    completed = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert completed.returncode == 0, completed.stderr
    return not completed.stdout.endswith("False\n")


@pytest.mark.parametrize("name", PROGRAMS)
def test_torch_is_not_imported(name):
    assert not is_imported_by("torch", PROGRAMS[name])


def test_the_daemon_and_the_review_do_not_import_pandas():
    program = "import datasite.daemon.forked, datasite.services.review.builder\n"
    assert not is_imported_by("pandas", program + PROGRAMS["specs"])
