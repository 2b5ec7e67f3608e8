"""Formats the fields of a review as labelled lines of English. The lines are not yet escaped."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from datasite.core import tensor_trees
from datasite.core.text import escape_lines, format_count, format_list, format_time, to_single_line
from datasite.services.review import summary
from datasite.services.review.builder import PrivacyCost, Review
from datasite.services.review.changes import Comparison, diff_lines
from datasite.services.review.summary import RequestSummary
from datasite_crypto import Tensor
from datasite_proto.v1.request_pb2 import Range

type Sections = dict[str, list[str]]

_SIMPLE_ENTRY_NAME = re.compile(r"(?:mean|sum)\['([\w.-]+)'\]")
_MAX_NAMES_PER_SHAPE = 12
_TOO_LONG_TO_DIFF = "  The two are too long to compare. Read this one in full."


def format_headline(review: Review) -> str:
    """Return one sentence for the prompt, because long code scrolls the sections off screen."""
    request = review.request
    rounds = format_count(sum(step.round_count for step in request.steps), "round")
    sites = f"as few as {request.min_site_count}" if request.min_site_count else request.site_count
    cost = f", at a cost of {review.privacy.cost}" if review.privacy else ""
    return (
        f"{review.researcher} asks for {rounds} on {request.dataset}, "
        f"summed over {sites} sites{cost}."
    )


def format_sections(review: Review) -> Sections:
    request, usage = review.request, review.usage
    sections = {"Who": [f"{review.researcher}, on {format_time(review.received)}"]}
    sections |= _format_request(request, _MAX_NAMES_PER_SHAPE)
    if size := review.dataset_size:
        sections["Data"][0] += f": {format_count(size.row_count, 'row')}"
        if size.person_count is not None:
            sections["Data"][0] += f" of {format_count(size.person_count, 'person', 'people')}"
        count, total = len(request.columns), size.column_count
        fraction = f"{count:,} of {total:,}" if count < total else f"All {count:,}"
        sections["Columns"] = [f"{fraction}: {sections['Columns'][0]}"]
    if unpinned := review.unpinned_partners:
        sections["Partners"][-1] += f". You have NOT pinned {format_list(unpinned)}."
    else:
        sections["Partners"][-1] += ", all pinned by you."
    if review.is_first_roster:
        sections["Partners"].append(
            f"Approving fixes these partners for all studies of {request.dataset}."
        )
    if any(step.per_site_outputs for step in request.steps):
        sections["Per site"].append(
            "They are withheld in any round where one is, or gives away, a count of under "
            f"{review.small_count} people."
        )
    if review.privacy:
        sections["Cost"] = _format_cost(review.privacy, request.dataset)
    if usage.rounds_started:
        sections["So far"] = [
            f"{format_count(usage.rounds_started, 'round')} started and {usage.rounds_answered:,} "
            f"answered; {format_count(usage.retries_left, 'retry', 'retries')} left"
            + (f", after you added {usage.retries_added:,}." if usage.retries_added else ".")
        ]
    sections["Until"] = [format_time(review.expires)]
    if review.reason:
        sections["Reason"] = [review.reason]
    return sections


def format_changes(request: RequestSummary, comparison: Comparison) -> Iterator[str]:
    """Yield the changed fields and code lines, each prefixed with "- " or "+ "."""
    previous = replace(request, **{change.field: change.old for change in comparison.field_changes})
    section_changes = diff_lines(_flatten_request(previous), _flatten_request(request))
    for changes, is_code in ((section_changes, False), (comparison.code_changes, True)):
        if changes is None:
            yield _TOO_LONG_TO_DIFF
        for change in changes or ():
            text = change.text
            if is_code:
                text = f"{change.line_number:>3}  {escape_lines(text)}"
            yield f"{'+' if change.is_added else '-'} {text}"


def _flatten_request(request: RequestSummary) -> list[str]:
    sections = _format_request(request, max_names=None)
    return [f"{label}: {line.strip()}" for label, lines in sections.items() for line in lines]


def _format_request(request: RequestSummary, max_names: int | None) -> Sections:
    """Format the fields of the document. At most `max_names` tensors per shape are named."""
    plan, steps = request.plan, request.steps
    sections = {"Why": [to_single_line(request.purpose)]}
    sections |= {label: [line] for label, line in plan.description.items()} if plan else {}
    sections["Data"] = [f"{request.dataset}, version {request.dataset_version}"]
    sections["Columns"] = [format_list(request.columns, None)]
    sections["Partners"] = [format_list(request.partners, None)]
    if request.min_site_count:
        sections["Partners"].insert(0, f"Any {request.min_site_count - 1} or more of:")
    sections["Comes in"] = _format_inputs(request)
    sections["Leaves"] = [*_format_outputs(request, max_names)]
    if plan:
        sections["Runs"] = [f"This site's own installed code, plan version {plan.version}."]
        if request.code:
            sections["Runs"].append("It builds the model from the code below.")
    if per_site_outputs := [tensor for step in steps for tensor in step.per_site_outputs]:
        sections["Per site"] = ["Your site's OWN counts also leave, not hidden in the sum:"]
        sections["Per site"] += _format_tensors(per_site_outputs, None)
    rounds = [
        format_count(step.round_count, "round") + (f" of {step.name}" if len(steps) > 1 else "")
        for step in steps
    ]
    retries = "no retries."
    if request.retry_limit:
        limit = format_count(request.retry_limit, "retry", "retries")
        retries = f"up to {limit}. A retry can give one more sum."
    sections["How often"] = [f"{format_list(rounds, None)}, and {retries}"]
    return sections


def _format_inputs(request: RequestSummary) -> list[str]:
    if request.plan:
        return ["Only numbers, which the researcher works out from earlier sums."]
    return [
        (f"{step.name}: " if len(request.steps) > 1 else "") + f"{name} = {_format_argument(value)}"
        for step in request.steps
        for name, value in step.arguments.items()
    ] or ["Nothing."]


def _format_argument(argument: summary.Argument) -> str:
    match argument:
        case summary.Constant(literal):
            return literal
        case summary.NumberRange(low, high, is_integer):
            return tensor_trees.format_range(Range(low=low, high=high, whole=is_integer))
        case summary.TensorInput(element_count):
            return f"<{format_count(element_count, 'number')} that the researcher picks each round>"
        case summary.Container(keys, items):
            if keys is None:
                return f"[{', '.join(map(_format_argument, items))}]"
            entries = (f"{k}: {_format_argument(v)}" for k, v in zip(keys, items, strict=True))
            return f"{{{', '.join(entries)}}}"


def _format_outputs(request: RequestSummary, max_names: int | None) -> Iterator[str]:
    if request.min_site_count:
        yield (
            f"Your share of a sum over {request.min_site_count} to {request.site_count} sites. "
            "By running a round with and without you, the researcher COULD WORK OUT your site's "
            "own statistics."
        )
    else:
        yield f"Your share of a sum over {request.site_count} sites. Only the sum can be read."
    for step in request.steps:
        size = format_count(sum(tensor.size for tensor in step.outputs), "number")
        if request.plan:
            yield f"  {step.name}: {request.plan.releases.get(step.name, 'sums')} ({size} a round)"
            continue
        yield f"Each round of {step.name}() gives a weight and {size}."
        for is_averaged, heading in ((True, "Averaged by weight:"), (False, "Added up:")):
            if tensors := [tensor for tensor in step.outputs if tensor.averaged == is_averaged]:
                yield heading
                yield from _format_tensors(tensors, max_names)
    if request.plan and request.plan.caveat:
        yield request.plan.caveat


def _format_tensors(tensors: list[Tensor], max_names: int | None) -> list[str]:
    names_by_type = defaultdict(list)
    for tensor in tensors:
        shape = " x ".join(map(str, tensor.shape)) or "1"
        match = _SIMPLE_ENTRY_NAME.fullmatch(tensor.name)
        names_by_type[f"{shape} {tensor.dtype}"].append(match[1] if match else tensor.name)
    return [
        f"  {format_list(names, max_names)}: {tensor_type}{' each' * (len(names) > 1)}"
        for tensor_type, names in names_by_type.items()
    ]


def _format_cost(privacy: PrivacyCost, dataset: str) -> list[str]:
    ratio = math.exp(privacy.cost.epsilon)
    guarantee = (
        f"This study costs {privacy.cost}: one person's data can make any result at most "
        f"{ratio:,.{3 if ratio < 100 else 6}g} times as likely, apart from a chance of delta."
    )
    if not privacy.budget:
        balance = f"{dataset} has no budget. Studies with privacy have taken {privacy.charged}."
        return [guarantee, balance]
    balance = f"Of the budget of {privacy.budget}, {privacy.remaining} are left."
    if remaining := privacy.remaining_after_approval:
        balance += f" Approving leaves {remaining}."
        if remaining.epsilon and not remaining.delta:
            balance += " With no delta, no later study could run. Ask for a smaller delta."
    return [guarantee, balance]
