"""Real daemons with sandboxed workers, on a real NVIDIA GPU."""

import numpy as np
import pytest
import torch

import datasite
import researcher
from support import sandbox_probes
from support.patients import make_patients, run_plan
from support.sandbox_probes import targets  # noqa: F401

pytestmark = pytest.mark.gpu
DEVICE_TYPE = "cuda"


def make_images(count=600):
    """The bright half, top or bottom, gives the class."""
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, count)
    image = rng.normal(size=(count, 1, 12, 12)).astype(np.float32)
    image[label == 0, :, :6] += 1
    image[label == 1, :, 6:] += 1
    return {"image": image, "label": label}


# Without dropout, whose noise differs from one kind of device to another.
STUDIES = {
    "table": ("ill", ["age", "pressure", "ward"], researcher.MLP(dropout=0), make_patients()),
    "images": ("label", ["image"], researcher.CNN(dropout=0), make_images()),
}


def train_model(federation, name, gpu_sites, model=None):
    target, features, default_model, rows = STUDIES[name]
    plan = researcher.Training(target, features, model=model or default_model, rounds=8, seed=1)
    with (
        federation.settings("abc", device="cpu"),
        federation.settings(gpu_sites, device=DEVICE_TYPE),
    ):
        return run_plan(federation, plan, rows)


def flatten_weights(result):
    return torch.cat([value.flatten() for value in result.model.network.state_dict().values()])


@pytest.mark.parametrize("choice", ["auto", "cuda", "cuda:0"])
def test_custom_job_uses_the_gpu_in_consecutive_rounds(federation, choice):
    def job(data):
        device = datasite.device()
        ones = torch.ones(1, 1, 8, 8, pin_memory=device.type == "cuda").to(device)
        blurred = torch.nn.functional.conv2d(ones, torch.ones(1, 1, 3, 3, device=device))[0, 0]
        on_gpu = int(blurred.is_cuda and torch.ones(1).cuda().device == device)
        return datasite.Contribution(sum={"value": (blurred @ blurred).mean(), "on_gpu": on_gpu})

    with federation.settings("abc", device=choice):
        study = federation.approved(job, rounds=2)
        for _ in range(2):  # the workers are frozen in between
            total = study.round().sum
            assert (total["value"], total["on_gpu"]) == (3 * 9 * 9 * 6, 3)


@pytest.mark.parametrize("name", STUDIES)
def test_training_learns_on_the_gpu_and_the_same_seed_gives_the_same_model(federation, name):
    model = researcher.CNN(dropout=0.2) if name == "images" else researcher.MLP(dropout=0.2)
    first, second = (train_model(federation, name, "abc", model) for _ in range(2))
    assert first.metrics["auroc"] > 0.8
    assert torch.equal(flatten_weights(first), flatten_weights(second))


@pytest.mark.parametrize("name", STUDIES)
def test_mixed_gpu_and_cpu_training_approximates_cpu_training(federation, name):
    mixed, cpu_only = train_model(federation, name, "a"), train_model(federation, name, "")
    assert (flatten_weights(mixed) - flatten_weights(cpu_only)).norm() < 0.05 * flatten_weights(
        cpu_only
    ).norm()
    assert mixed.metrics["auroc"] == pytest.approx(cpu_only.metrics["auroc"], abs=0.01)


def test_job_using_the_gpu_is_sandboxed(federation, targets, tmp_path):
    probes = (
        sandbox_probes.READS
        | sandbox_probes.WRITES
        | sandbox_probes.SENDS
        | sandbox_probes.DAEMON_ACCESS
        | sandbox_probes.LIMIT_EVASION
    )
    on_gpu = f"assert torch.ones(2, device={DEVICE_TYPE!r}).sum().item() == 2"
    sandbox_probes.assert_all_refused(probes, federation, targets, tmp_path, first=on_gpu)
