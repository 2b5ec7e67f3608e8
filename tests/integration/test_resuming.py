"""A study resumes from its checkpoint after any interruption."""

import contextlib
import resource
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch

from datasite import Contribution
from datasite.core.errors import DatasiteError
from researcher import Linear, StudyError, Training
from researcher.client import checkpoints
from support.cluster import wait_until
from support.faults import digit_job, get_round_attempts, has_ended
from support.manual import ROOT, get_block_texts

SOAK = runpy.run_path(str(ROOT / "benchmarks/soak.py"))
FIXTURE = ROOT / "tests/fixtures/checkpoint-1.safetensors"
PLAN = Training("ill", model=Linear(), rounds=8, epochs=1)
STATE = {
    "round": 7,
    "weights": {"fc": torch.tensor([[1.5, -2]]), "half": torch.ones(2, dtype=torch.bfloat16)},
    "losses": [0.5, float("inf")],
    "arrays": (np.arange(6).reshape(2, 3).T, np.zeros((0, 2), bool), np.array(3.0)),
    3: ["Zürich", None, True],
}


def update_params(data, params):
    return Contribution(mean=params / 2 + data["site"].mean(), weight=len(data))


def interrupt_at_round(number):
    def callback(row):
        if row["round"] == number:
            raise KeyboardInterrupt

    return callback


def test_study_survives_random_kills_and_never_reuses_mask(federation):
    statistics = SOAK["run_soak_test"](
        federation.cluster, federation.add(SOAK["make_tables"]()), kills=6, seed=0
    )
    assert [statistics["kills"][victim] for victim in ("daemon", "worker", "coordinator")] == [
        2
    ] * 3
    assert statistics["largest difference"] <= 1e-6
    assert statistics["masks"] == statistics["shares"] > 6 * statistics["rounds"]


def test_reopened_plan_resumes_and_gives_same_model(federation, capsys):
    expected = federation.approved(PLAN, SOAK["make_tables"]()).run(progress=False)
    study = federation.approved(PLAN, SOAK["make_tables"](), retries=0)
    with pytest.raises(KeyboardInterrupt):
        study.run(callback=interrupt_at_round(4))
    assert "Stopped. To resume, call run() again while the local" in capsys.readouterr().err
    for _ in range(2):  # the second time it has finished, and runs nothing
        result = federation.sites.study(study.id).run(progress=False)
        assert result.model.digest == expected.model.digest
        assert result.history.equals(expected.history)


def test_plan_rejects_concurrent_run_and_missing_checkpoint(federation):
    study = federation.approved(PLAN, SOAK["make_tables"]())

    def run_concurrently(row):
        with pytest.raises(StudyError, match="already running"):
            federation.sites.study(study.id).run()
        interrupt_at_round(5)(row)

    with pytest.raises(KeyboardInterrupt):
        study.run(callback=run_concurrently, progress=False)
    for misuse in (study.restore, lambda: study.checkpoint({})):
        with pytest.raises(StudyError, match="built-in plan"):
            misuse()
    attempt_count = len(get_round_attempts(federation, "a", study))
    (federation.cluster.researcher_home / f"studies/{study.id}.safetensors").unlink()
    with pytest.raises(
        StudyError, match=rf"a has run {attempt_count} rounds .* checkpoint is not at"
    ):
        study.run(progress=False)
    assert len(get_round_attempts(federation, "a", study)) == attempt_count


def test_documented_loop_resumes_from_checkpoint(federation, capsys):
    start = np.zeros(2)
    study = federation.approved(update_params, example={"params": start}, rounds=6, retries=2)
    params = study.restore(start)
    for number in range(1, 5):
        params = study.round(params=params).mean
        if number <= 2:
            study.checkpoint(params)
    namespace = {"study": federation.sites.study(study.id), "start": start}
    exec(get_block_texts("docs/recovery.md", "python", "Resuming your own loop")[0], namespace)
    assert namespace["params"].tolist() == [2 - 2**-5] * 2  # six times, x / 2 + 1
    assert "Rounds 3 to 4 ran after the last checkpoint" in capsys.readouterr().err
    assert [row.round for row in get_round_attempts(federation, "a", study)] == [
        1,
        2,
        3,
        4,
        3,
        4,
        5,
        6,
    ]


@contextlib.contextmanager
def start_script(source):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_stops_script_and_prints_resume_hint(federation, tmp_path):
    study = federation.approved(digit_job)
    (tmp_path / "sites").symlink_to(federation.cluster.researcher_home / "sites")
    reopen = f"researcher.connect({str(tmp_path)!r}).study({study.request.short_id!r})"
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a CI may ignore it
    federation.cluster.kill("c")
    try:
        with start_script(f"import researcher, signal; {handler}; {reopen}.round()") as process:
            assert process.stderr.readline() == "Waiting for c (unreachable).\n"
            process.send_signal(signal.SIGINT)
            stderr = process.communicate()[1]
    finally:
        federation.cluster.start("c")
    assert f"call round() again, or in a new process:\n    {reopen}\n" in stderr
    assert "asyncio" not in stderr
    assert "threading" not in stderr
    assert study.round().sum == 111


def test_killed_process_leaves_no_cluster_processes_or_data():
    program = (
        "import researcher, time\n"
        "cluster = researcher.local_cluster({s: {'x': [1, 2] * 9} for s in 'abc'}, 'rows')\n"
        "print(cluster.researcher_home.parent, flush=True); time.sleep(600)"
    )
    with start_script(program) as process:
        directory = Path(process.stdout.readline().strip())
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert len(descendants) >= 5
        assert (directory / "sites/a").is_dir()
    wait_until(lambda: all(map(has_ended, descendants)) and not directory.exists())


def test_new_and_fixture_checkpoints_load_unchanged(tmp_path):
    checkpoints.save_checkpoint(tmp_path / "new", STATE)
    for path in (tmp_path / "new", FIXTURE):
        assert repr(checkpoints.load_checkpoint(path)) == repr(STATE)


def test_full_disk_leaves_previous_checkpoint_intact(tmp_path):
    path = tmp_path / "checkpoint"
    checkpoints.save_checkpoint(path, STATE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))  # the write fails halfway
    try:
        with pytest.raises(StudyError, match=r"Cannot write the checkpoint .* Any earlier one"):
            checkpoints.save_checkpoint(path, np.ones(2**20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert repr(checkpoints.load_checkpoint(path)) == repr(STATE)
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("state", [{"model": object()}, {"x" * 2000: 1}, {"seed": 2**100}])
def test_unloadable_state_is_rejected_on_save(tmp_path, state):
    checkpoints.save_checkpoint(tmp_path / "checkpoint", 1)
    with pytest.raises(DatasiteError):
        checkpoints.save_checkpoint(tmp_path / "checkpoint", state)
    assert checkpoints.load_checkpoint(tmp_path / "checkpoint") == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "Cannot read the checkpoint"),
        (lambda _: b"", "Cannot read the checkpoint"),
        (lambda _: safetensors.numpy.save({}), "Cannot read the checkpoint"),
        (lambda _: safetensors.numpy.save({}, {"format": "2"}), "from a newer Datasite"),
    ],
)
def test_damaged_or_newer_checkpoint_is_rejected_and_unmodified(tmp_path, damage, message):
    path, data = tmp_path / "checkpoint", damage(FIXTURE.read_bytes())
    path.write_bytes(data)
    with pytest.raises(StudyError, match=message):
        checkpoints.load_checkpoint(path)
    assert path.read_bytes() == data
