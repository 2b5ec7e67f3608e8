"""Converts a finished aggregation to the round's Total or to an error, for every backend."""

from datasite.core import tensor_trees
from datasite.policy import per_site
from datasite.request.steps import Step
from datasite_crypto import (
    AggregationError,
    Aggregator,
    DtypeOverflowError,
    MaskMismatchError,
    ZeroWeightError,
)
from researcher.errors import StudyError
from researcher.plans.run import Total

_ADVICE: dict[type[AggregationError], str] = {
    ZeroWeightError: "Check the weight that the job returns.",
    DtypeOverflowError: "Return it in a wider dtype, such as int64 or float64, and submit again.",
    MaskMismatchError: "The sites received different keys, or one is faulty. Run the round again.",
}


def decode_total(step: Step, sites: list[str], aggregator: Aggregator) -> Total:
    """Return the result of `aggregator`, which holds the shares of `sites` for `step`."""
    arrays, weight = aggregator.decode_result()
    output, remaining = step.message.output, iter(arrays)
    return Total(
        mean=tensor_trees.build_tree(output.mean, remaining, iter(())),
        sum=tensor_trees.build_tree(output.sum, remaining, iter(())),
        weight=int(weight) if output.whole_weight and weight.is_integer() else weight,
        per_site=per_site.read_table(step, next(remaining), sites) if step.per_site else {},
        sites=sites,
    )


def explain_aggregation_error(error: AggregationError, round_number: int) -> StudyError:
    return StudyError(f"Round {round_number} failed: {error}. {_ADVICE[type(error)]}")
