"""The guide to adding a plan, followed in a copy of the source."""

import os
import re
import shutil
import subprocess
import sys

from support.manual import ROOT

REGISTRY = "datasite/plans/registry.py"


def test_a_plan_needs_one_directory_on_each_side_and_one_registration(tmp_path):
    for package in ("datasite", "researcher"):
        shutil.copytree(ROOT / package, tmp_path / package)
    page = (ROOT / "docs/add-a-plan.md").read_text()
    files = dict(re.findall(r'(?ms)^```python title="(.*?)"\n(.*?)^```', page))
    assert len(files) == page.count("```python")

    registration, script = files.pop(REGISTRY), files.pop("try_prevalence.py")
    assert len(registration.splitlines()) == 1
    registry = tmp_path / REGISTRY
    registry.write_text(
        registry.read_text().replace("_PLANS = {\n", f"_PLANS = {{\n{registration}")
    )
    directories = {os.path.dirname(name) for name in files}
    assert directories == {"datasite/plans/prevalence", "researcher/plans/prevalence"}
    for directory in directories:
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "__init__.py").touch()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    (tmp_path / "try_prevalence.py").write_text(script)
    import_paths = [tmp_path, ROOT / "crypto", ROOT / "proto"]
    completed = subprocess.run(
        [sys.executable, "try_prevalence.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, import_paths))},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert re.search(r"prevalence +0\.25\n", completed.stdout), completed.stderr
