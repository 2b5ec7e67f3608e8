"""What a request document fixes, as plain values that can be displayed and compared."""

import math
from dataclasses import dataclass

from datasite.core import tensor_trees
from datasite.plans.base import PlanSpec
from datasite.request.document import Request
from datasite.request.steps import Step
from datasite_crypto import Tensor
from datasite_proto.v1.request_pb2 import Branch, Node


@dataclass(frozen=True)
class Constant:
    literal: str  # Python source, so that 1, 1.0 and True compare as different


@dataclass(frozen=True)
class NumberRange:
    """A number that the researcher chooses each round, from `low` to `high`."""

    low: float
    high: float
    is_integer: bool


@dataclass(frozen=True)
class TensorInput:
    """Tensors that the researcher chooses each round."""

    element_count: int


@dataclass(frozen=True)
class Container:
    keys: list[str] | None  # literals for a dict, None for a sequence
    items: list[Argument]


type Argument = Constant | NumberRange | TensorInput | Container


@dataclass(frozen=True)
class StepSummary:
    name: str
    round_count: int
    arguments: dict[str, Argument]
    outputs: list[Tensor]
    per_site_outputs: list[Tensor]


@dataclass(frozen=True)
class PlanSummary:
    """A built-in plan. The spec supplies the text, because its options differ by plan."""

    name: str
    version: int
    description: dict[str, str]
    releases: dict[str, str]  # by step name
    caveat: str


@dataclass(frozen=True)
class RequestSummary:
    """The contents of a request as they apply to one site."""

    purpose: str
    plan: PlanSummary | None
    dataset: str
    dataset_version: int
    columns: list[str]
    partners: list[str]
    min_site_count: int | None  # None if every round needs every site
    steps: list[StepSummary]
    retry_limit: int
    code: str

    @property
    def site_count(self) -> int:
        return len(self.partners) + 1


def summarize_request(request: Request, site_name: str) -> RequestSummary:
    message = request.message
    return RequestSummary(
        purpose=message.purpose,
        plan=_summarize_plan(request.plan, message.plan_version) if request.plan else None,
        dataset=message.dataset,
        dataset_version=next(m.dataset_version for m in message.roster if m.name == site_name),
        columns=[field.name for field in message.columns],
        partners=[name for name in request.sites if name != site_name],
        min_site_count=message.min_sites or None,
        steps=[*map(_summarize_step, request.steps)],
        retry_limit=message.retries,
        code=message.source,
    )


def _summarize_plan(plan: PlanSpec, version: int) -> PlanSummary:
    return PlanSummary(plan.name, version, plan.describe(), dict(plan.STEPS), plan.CAVEAT)


def _summarize_step(step: Step) -> StepSummary:
    children = tensor_trees.get_children(step.message.arguments)
    arguments = {str(name): _summarize_argument(node) for name, node in children}
    per_site_outputs = [step.outputs[index] for index in step.per_site.values()]
    return StepSummary(step.name, step.rounds, arguments, step.outputs, per_site_outputs)


def _summarize_argument(node: Node) -> Argument:
    """Keep every constant in full, because the code may branch on it."""
    if node.HasField("constant"):
        return Constant(repr(tensor_trees.decode_scalar(node.constant)))
    if node.HasField("range"):
        return NumberRange(node.range.low, node.range.high, node.range.whole)
    leaves = [leaf for _, leaf in tensor_trees.iter_leaves(node, "")]
    if leaves and all(leaf.HasField("tensor") for leaf in leaves):
        return TensorInput(sum(math.prod(leaf.tensor.shape) for leaf in leaves))
    children = tensor_trees.get_children(node)
    keys = [repr(key) for key, _ in children] if node.branch.kind == Branch.DICT else None
    return Container(keys, [_summarize_argument(child) for _, child in children])
