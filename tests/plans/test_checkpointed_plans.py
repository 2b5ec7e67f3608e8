"""An interrupted plan resumes from its checkpoint. The sites' steps run in the test process."""

import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from datasite.data import frames
from datasite.data.describe import describe_table
from datasite.privacy import noise
from researcher import Privacy, StudyError, Training
from researcher.backends.in_process import InProcessBackend
from researcher.client import checkpoints
from researcher.plans.base import get_driver
from researcher.plans.run import PlanRun
from researcher.plans.schema import FederatedSchema
from researcher.reporting.progress import Progress
from support.patients import make_patients

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = make_patients(300)
PRIVACY_BY_KIND = {"training": None, "private-training": Privacy(8)}
parametrize_kind = pytest.mark.parametrize("kind", PRIVACY_BY_KIND)


class ResumableStudy:
    """A checkpointed training study. Noise is disabled, so private models are comparable too."""

    def __init__(self, kind, checkpoint):
        plan = Training(
            "ill", ["age", "ward"], model="linear", rounds=16, privacy=PRIVACY_BY_KIND[kind]
        )
        self.spec = plan.build_spec(
            FederatedSchema({"a": describe_table(frames.frame_to_table(ROWS), "", 10)})
        )
        self.checkpoint, self.round_counts = checkpoint, Counter()

    def run(self, rounds=None, start=None):
        """Run the plan, and raise KeyboardInterrupt once `rounds` rounds have run in total."""
        backend = InProcessBackend(
            self.spec, {name: ROWS[n::3] for n, name in enumerate("abc")}, None
        )

        def run_round(step, number, *rest):
            if self.round_counts.total() == rounds:
                raise KeyboardInterrupt
            self.round_counts[step, number] += 1
            return backend.run_round(step, number, *rest)

        state = checkpoints.load_checkpoint(self.checkpoint) or {}
        run = PlanRun(
            SimpleNamespace(run_round=run_round),
            list("abc"),
            {},
            {"start": start},
            Progress(False),
            state=state,
        )
        run.save = lambda: checkpoints.save_checkpoint(self.checkpoint, state)
        return get_driver(self.spec).run_plan(self.spec, run)


@pytest.fixture(autouse=True)
def disable_noise(monkeypatch):
    monkeypatch.setattr(noise, "add_noise", lambda total, _: total * 1.0)


@parametrize_kind
def test_run_with_start_weights_resumes_from_any_step_without_them(kind, tmp_path, capsys):
    start = {"0.weight": torch.full((1, 5), 3.0), "0.bias": torch.ones(1)}
    uninterrupted, interrupted = (
        ResumableStudy(kind, tmp_path / "uninterrupted"),
        ResumableStudy(kind, tmp_path / "interrupted"),
    )
    expected = uninterrupted.run(start=start)
    assert expected.model.digest != ResumableStudy(kind, tmp_path / "seeded").run().model.digest
    for rounds in (0, 1, 2, 3, 9, uninterrupted.round_counts.total() - 2):
        with pytest.raises(KeyboardInterrupt):
            interrupted.run(rounds, None if rounds else start)
    resumed = interrupted.run(start=start)
    assert "resumes from its checkpoint" in capsys.readouterr().err
    assert (resumed.model.digest, resumed.metrics) == (expected.model.digest, expected.metrics)
    assert resumed.history.equals(expected.history)
    assert interrupted.round_counts == uninterrupted.round_counts
    assert not [
        name for name in checkpoints.load_checkpoint(interrupted.checkpoint) if "moments 1" in name
    ]


def test_mismatched_start_weights_are_rejected_before_any_round(tmp_path):
    study = ResumableStudy("training", tmp_path / "checkpoint")
    with pytest.raises(StudyError, match="start does not fit"):
        study.run(start=torch.nn.Linear(2, 1))
    assert not study.round_counts and not study.checkpoint.exists()


@parametrize_kind
def test_training_resumes_from_checkpoint_of_earlier_release(kind, tmp_path):
    """The fixtures are checkpoints from after round 10."""
    study = ResumableStudy(kind, Path(shutil.copy(FIXTURES / f"{kind}-1.safetensors", tmp_path)))
    result = study.run()
    trained_rounds = [
        n for step, n in study.round_counts if "score" not in step and step != "gradient"
    ]
    assert trained_rounds == list(range(11, 17))
    assert result.history["sites"].tolist() == [("a", "b", "c")] * 16
    assert result.metrics["auroc"] > 0.7
