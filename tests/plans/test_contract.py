"""What every registered plan must do, from dry run to report, at real daemons."""

import pytest

from datasite.plans.registry import get_entry, load_registry
from researcher import Describe, Evaluation, Privacy, Regression, Result, Training
from researcher.backends.grpc import GrpcBackend
from support.in_process import run_plan_in_process
from support.owner import collapse_whitespace, run_owner_command
from support.patients import make_patients, partition_rows

ROWS = make_patients(1500)[["age", "pressure", "ward", "ill"]]
TRAINING = Training("ill", model="linear", rounds=2)
# An example of each plan, by its directory.
PLAN_FACTORIES = {
    "describe": Describe,
    "evaluation": lambda: Evaluation(run_plan_in_process(TRAINING, ROWS).model),
    "private_describe": lambda: Describe(privacy=Privacy(3)),
    "private_training": lambda: Training("ill", model="linear", rounds=2, privacy=Privacy(3)),
    "regression": lambda: Regression("ill", ["age", "ward"]),
    "training": lambda: TRAINING,
}


@pytest.mark.parametrize("entry", load_registry().values(), ids=lambda entry: entry.directory)
def test_a_plan_passes_dry_run_review_approval_resume_and_report(
    federation, entry, tmp_path, monkeypatch
):
    plan = PLAN_FACTORIES[entry.directory]()
    study = federation.submit(plan, partition_rows(ROWS), retries=0)
    spec = study.request.plan
    assert get_entry(spec) == entry

    home = federation.homes["a"]
    run_owner_command(home, "requests", "try", study.id)
    review = collapse_whitespace(run_owner_command(home, "requests", "show", study.id))
    for step in study.request.steps:
        assert spec.STEPS[step.name] in review
    assert next(iter(spec.describe().values())) in review
    for site in study.sites:
        run_owner_command(federation.homes[site], "requests", "approve", study.id, "--yes")

    # Interrupt before every second round. With no retries, a repeated round would be refused.
    run_round, calls = GrpcBackend.run_round, []

    def run_round_or_interrupt(backend, step, number, *arguments):
        calls.append((step, number))
        if len(calls) % 2:
            raise KeyboardInterrupt
        return run_round(backend, step, number, *arguments)

    monkeypatch.setattr(GrpcBackend, "run_round", run_round_or_interrupt)
    result, model = None, plan.model if isinstance(plan, Evaluation) else None
    while result is None:
        try:
            result = federation.sites.study(study.id).run(progress=False, model=model)
        except KeyboardInterrupt:
            continue
    assert calls[::2] == calls[1::2]
    assert len(set(calls)) == len(federation.history("a", study))

    assert isinstance(result, Result)
    assert repr(result).strip()
    assert study.id in result.report(tmp_path / "report.html").read_text()
