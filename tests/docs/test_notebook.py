"""Studies from a notebook, and from one process to the next."""

import re

import nbformat
from nbclient import NotebookClient

from datasite import Contribution
from support.cluster import run_command, run_in_process
from support.manual import ROOT

CELLS = [
    "import numpy as np\nfrom datasite import Contribution",
    "OFFSET = 1",
    "OFFSET = 100",
    "class Scaler:\n    def apply(self, x):\n        return 2 * x + OFFSET",
    "def helper(data):\n    return np.sum(Scaler().apply(data['benign'].to_numpy()))",
    "def job(data):\n    return Contribution(sum=helper(data))",
    "study = cluster.sites.submit(job, dataset='cancer', purpose='From a notebook')",
    "import sys\nhome = cluster.homes['west']",
    "!{sys.executable} -m datasite requests show {study.id} --home {home}",
    "cluster.approve(study)\nstudy.wait_for_approval()\nprint(study.round().sum)",
]


def test_the_tour_shows_tables_and_pictures_and_a_job_can_span_several_cells(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    notebook.cells[-1:-1] = added = [*map(nbformat.v4.new_code_cell, CELLS)]  # before it closes
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "AUROC" in pages and "<img" in pages and "epistemic" in pages
    shown, total = ("".join(output.text for output in cell.outputs) for cell in added[-2:])
    assert int(total) == 2 * 357 + 100 * 569  # of the 569 masses, 357 are benign
    shown = re.sub(r"\x1b\[[\d;]*m", "", shown)
    for line in ("import numpy as np", "OFFSET = 100", "class Scaler:", "def helper(data):"):
        assert line in shown


def test_a_study_goes_on_in_a_new_process(federation):
    def job(data):
        return Contribution(sum=len(data))

    study = federation.approved(job, rounds=2)
    study.round()
    program = (
        "import researcher; "
        f"sites = researcher.connect({str(federation.cluster.researcher_home)!r}); "
        f"print(sites.study({study.id[:8]!r}).round().sum)"
    )
    assert run_command("python", "-c", program).stdout == "36\n"
    assert study.status()["a"].status == "finished"
    listed = run_in_process(
        "researcher", "studies", "--home", federation.cluster.researcher_home
    ).stdout
    assert study.id[:8] in listed
