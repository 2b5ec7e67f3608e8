"""Builds a request from a job or a plan, with a dry run on the mocks before submission."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from datasite.core import tensor_trees
from datasite.core.errors import list_violations
from datasite.core.settings import Settings
from datasite.core.text import escape_lines
from datasite.data import frames
from datasite.plans.base import PlanSpec
from datasite.plans.registry import decode_spec, encode_spec
from datasite.request import status
from datasite.request.document import MAX_RETRIES
from datasite.request.steps import MAX_ROUNDS
from datasite.worker import sandbox
from datasite.worker.dry_run import run_on_mock
from datasite.worker.forkserver import ForkServer
from datasite_crypto import MIN_SITES, Array
from datasite_proto.v1 import request_pb2 as pb
from researcher.backends.in_process import InProcessBackend
from researcher.client import jobs
from researcher.client.columns import pool_mocks, reconcile_fields
from researcher.client.datasets import Dataset
from researcher.client.source import extract_source
from researcher.errors import StudyError
from researcher.plans.base import Plan, get_driver
from researcher.plans.schema import FederatedSchema

Datasets = Mapping[str, Dataset]
ForkServerFactory = Callable[[], ForkServer]
_MOCK_LIMITS = Settings("localhost:1", "localhost:1")


def check_options(
    site_count: int,
    purpose: Any,
    rounds: Any,
    example: Any,
    retries: Any,
    days: Any,
    min_sites: Any,
) -> None:
    """Validate the keyword arguments of `Sites.submit`, and report all violations together."""

    def is_in_range(value: Any, low: int, high: int) -> bool:
        return isinstance(value, Integral) and low <= int(value) <= high

    rules = {
        f"Secure aggregation needs at least {MIN_SITES} sites, and you have {site_count}. "
        "Join more.": site_count >= MIN_SITES,
        "purpose must be a non-empty string: a sentence or two for the owners.": (
            isinstance(purpose, str) and purpose.strip()
        ),
        f"rounds must be an integer from 1 to {MAX_ROUNDS:,}.": is_in_range(rounds, 1, MAX_ROUNDS),
        f"retries must be an integer from 0 to {MAX_RETRIES:,}.": (
            is_in_range(retries, 0, MAX_RETRIES)
        ),
        f"min_sites must be an integer from {MIN_SITES} to {site_count}.": (
            min_sites is None or is_in_range(min_sites, MIN_SITES, site_count)
        ),
        "days must be above 0, and at most 3,650.": (
            isinstance(days, Real) and 0 < float(days) <= 3650
        ),
        "example must be a dict with a value for each of the job's arguments after the data.": (
            isinstance(example, Mapping)
        ),
    }
    if violations := list_violations(rules):
        raise StudyError(" ".join(violations))


def parse_names(value: Any, keyword: str) -> list[str]:
    """Return an iterable of strings, such as a DataFrame's `columns`, as a list."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = list(value)
        if all(isinstance(name, str) for name in names):
            return names
    raise StudyError(f"{keyword} must be a list of names. Write {keyword}=['one', 'another'].")


def build_job_request(
    job: jobs.Job,
    datasets: Datasets,
    get_fork_server: ForkServerFactory,
    rounds: int,
    example: Mapping[str, Any],
    columns: Sequence[str] | None,
    per_site: Sequence[str],
) -> pb.Request:
    name, function, source = jobs.load_job(job)
    step = jobs.build_step(name, function, example, rounds)
    strings = [text for node in step.arguments.branch.children for text in jobs.iter_strings(node)]
    request = _create_request(datasets, columns, source, strings)
    request.steps.append(step)
    _infer_output_layouts(request, datasets, [example], get_fork_server)
    request.steps[0].per_site.extend(per_site)
    return request


def build_spec(plan: Plan[Any], datasets: Datasets) -> PlanSpec:
    schema = FederatedSchema({site: dataset.description for site, dataset in datasets.items()})
    spec = plan.build_spec(schema)
    if schema.person:
        schema.get_descriptions(schema.person)
    schema.raise_problems()
    return decode_spec(encode_spec(spec), spec.VERSION)  # round trip, as the sites decode it


def build_plan_request(
    plan: Plan[Any], datasets: Datasets, get_fork_server: ForkServerFactory, retries: int
) -> pb.Request:
    spec = build_spec(plan, datasets).with_retries(retries)
    step_specs = get_driver(spec).build_steps(spec, plan.run_arguments)
    custom_model = spec.custom_model
    source = extract_source(**{custom_model.name: plan.custom_class}) if custom_model else ""
    request = _create_request(datasets, spec.column_names, source)
    for name, step_spec in step_specs.items():
        arguments = tensor_trees.infer_layout(step_spec.example, "", arguments=True)
        request.steps.add(name=name, arguments=arguments, rounds=step_spec.rounds)
    dry_run_spec = spec.shorten_for_dry_run()
    request.plan, request.plan_version = encode_spec(dry_run_spec), spec.VERSION
    if custom_model:
        examples = [step_spec.example for step_spec in step_specs.values()]
        _infer_output_layouts(request, datasets, examples, get_fork_server)
    else:  # built-in code needs no sandboxed worker
        mock = pool_mocks([*datasets.values()], request.columns)
        data = frames.columns_to_data(mock, request.columns, request.arrays)
        backend = InProcessBackend(dry_run_spec, {"": data})
        for step in request.steps:
            step.output.CopyFrom(backend.infer_layout(step.name, step_specs[step.name].example))
    request.plan = encode_spec(spec)
    for step in request.steps:
        step.per_site.extend(step_specs[step.name].per_site)
    return request


def _create_request(
    datasets: Datasets, columns: Sequence[str] | None, source: str, strings: Iterable[str] = ()
) -> pb.Request:
    """Create a request with reconciled columns. `strings` select spellings as `source` does."""
    arrays = next(iter(datasets.values())).description.arrays
    code = "\n".join([source, *(f'"{text}"' for text in strings)])
    fields = reconcile_fields(datasets, columns, code)
    return pb.Request(arrays=arrays, columns=fields, source=source)


def _infer_output_layouts(
    request: pb.Request,
    datasets: Datasets,
    examples: Sequence[Mapping[str, Any]],
    get_fork_server: ForkServerFactory,
) -> None:
    """Run each step on the mock, sandboxed as at a site, and record its output layout."""
    mock = pool_mocks([*datasets.values()], request.columns)
    sandboxed = not sandbox.get_unavailable_reason()
    for index, (step, example) in enumerate(zip(request.steps, examples, strict=True)):
        inputs: list[Array] = []
        for name, node in tensor_trees.get_children(step.arguments):
            if name in example:
                tensor_trees.flatten_tree(node, example[str(name)], str(name), inputs, [])
        outcome, _ = run_on_mock(
            get_fork_server(), request, index, mock, inputs, _MOCK_LIMITS, confined=sandboxed
        )
        if outcome.reply.HasField("failure"):
            raise StudyError(_format_dry_run_failure(outcome.reply.failure, outcome.output))
        step.output.CopyFrom(outcome.reply.output)


def _format_dry_run_failure(failure: pb.Failure, output: str) -> str:
    description = status.describe_failure(failure)
    if failure.reason == pb.Failure.WRONG_OUTPUT:
        description = "the job returned a value that cannot be aggregated"
    elif failure.reason == pb.Failure.FORBIDDEN:
        description += (
            ". A job has no network, no other processes, and no files outside its directory"
        )
    output_tail = "\n".join(escape_lines(output.rstrip()).split("\n")[-30:])
    summary = f"On the mock, {description}. Nothing was submitted; correct it and retry."
    return f"{summary}\n{output_tail}".strip()
