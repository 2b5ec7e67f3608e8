"""Runs the approved source on the approved columns inside the worker, once per round."""

import __future__

import errno
import linecache
import numbers
import re
import sys
import traceback
import types
from functools import cached_property
from typing import Any

import pandas as pd

from datasite.core import tensor_trees
from datasite.core.contribution import Contribution
from datasite.core.tensor_trees import LayoutMismatchError
from datasite.data import frames
from datasite.data.columns import get_raw_bytes, unpack_columns
from datasite.plans.registry import create_site, decode_spec
from datasite.request.steps import Step
from datasite.worker import shared_memory
from datasite_crypto import Array
from datasite_proto.v1.request_pb2 import Failure, Output, Request
from datasite_proto.v1.worker_pb2 import Call, Reply

FILENAME = "<job>"


class Job:
    def __init__(self, request: Request, data_file: int, tensor_file: int) -> None:
        self._request, self._data_file, self._tensor_file = request, data_file, tensor_file
        self._steps = [Step(step) for step in request.steps]

    @cached_property
    def _data(self) -> frames.Data:
        with open(self._data_file, "rb") as file:
            columns = unpack_columns(file.read())
        return frames.columns_to_data(columns, self._request.columns, self._request.arrays)

    @cached_property
    def _module(self) -> types.ModuleType:
        source = self._request.source
        lines = [line + "\n" for line in re.split(r"\r\n|\r|\n", source)]
        linecache.cache[FILENAME] = (len(source), None, lines, FILENAME)
        module = sys.modules["job"] = types.ModuleType("job")
        # Annotations are not evaluated, since they may name types that are not imported.
        code = compile(source, FILENAME, "exec", __future__.annotations.compiler_flag, True)
        exec(code, vars(module))  # the only place where submitted code is executed
        return module

    @cached_property
    def _site_plan(self) -> object:
        spec = decode_spec(self._request.plan, self._request.plan_version)
        custom_model = spec.custom_model
        return create_site(
            spec, self._data, getattr(self._module, custom_model.name) if custom_model else None
        )

    def handle_call(self, call: Call) -> Reply:
        step = self._steps[call.step]
        try:
            inputs = shared_memory.allocate_arrays(step.inputs)
            shared_memory.read_arrays(self._tensor_file, inputs)
            layout = step.message.arguments
            arguments = tensor_trees.build_tree(layout, iter(inputs), iter(call.ranged))
            return self._write_result(step, self._invoke_step(step.name, arguments))
        except LayoutMismatchError as error:
            print(error, file=sys.stderr)
            return Reply(failure=Failure(reason=Failure.WRONG_OUTPUT, tensor=error.name))
        except BaseException as error:
            return Reply(failure=_report_exception(error))

    def _invoke_step(self, name: str, arguments: dict[str, Any]) -> Any:
        if self._request.plan:
            return getattr(self._site_plan, name)(**arguments)
        # Copy each round, so that in-place changes by the job do not accumulate.
        return getattr(self._module, name)(_copy_data(self._data), **arguments)

    def _write_result(self, step: Step, result: Any) -> Reply:
        if not isinstance(result, Contribution):
            raise LayoutMismatchError(
                "The result",
                f"is a {type(result).__name__}. Return datasite.Contribution(mean=..., "
                "weight=..., sum=...).",
            )
        weight: Any = result.weight
        if getattr(weight, "ndim", None) == 0:
            weight = weight.item()
        if not isinstance(weight, numbers.Real):
            raise LayoutMismatchError("weight", f"is a {type(weight).__name__}. Use one number.")
        if not step.message.HasField("output"):
            return Reply(output=infer_output_layout(result))
        tensors = flatten_contribution(step, result)
        shared_memory.write_buffers(self._tensor_file, map(get_raw_bytes, tensors))
        return Reply(weight=float(weight))


def flatten_contribution(step: Step, contribution: Contribution) -> list[Array]:
    """Return the contribution's tensors, in the order of the step's outputs."""
    tensors: list[Array] = []
    tensor_trees.flatten_tree(step.message.output.mean, contribution.mean, "mean", tensors, [])
    tensor_trees.flatten_tree(step.message.output.sum, contribution.sum, "sum", tensors, [])
    return tensors


def infer_output_layout(result: Contribution) -> Output:
    return Output(
        mean=tensor_trees.infer_layout(result.mean, "mean", arguments=False),
        sum=tensor_trees.infer_layout(result.sum, "sum", arguments=False),
        whole_weight=isinstance(getattr(result.weight, "item", lambda: result.weight)(), int),
    )


def _copy_data(data: frames.Data) -> frames.Data:
    if isinstance(data, pd.DataFrame):
        return data.copy()
    return {name: array.copy() for name, array in data.items()}


def _report_exception(error: BaseException) -> Failure:
    """Print the traceback for the owner. Return only a reason and a line number."""
    stack = error.__traceback__
    while stack and stack.tb_frame.f_code.co_filename != FILENAME:
        stack = stack.tb_next
    traceback.print_exception(type(error), error, stack)
    lines = [n for frame, n in traceback.walk_tb(stack) if frame.f_code.co_filename == FILENAME]
    reason = Failure.RAISED
    code = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or code == errno.ENOMEM or _is_torch_out_of_memory(error):
        reason = Failure.OUT_OF_MEMORY
    elif code in (errno.EFBIG, errno.ENOSPC):
        reason = Failure.OUT_OF_SPACE
    elif code in (errno.EPERM, errno.EACCES):
        reason = Failure.FORBIDDEN
    return Failure(reason=reason, line=lines[-1] if lines else 0)


def _is_torch_out_of_memory(error: BaseException) -> bool:
    message = str(error.args[:1]) if isinstance(error, RuntimeError) else ""
    return "can't allocate memory" in message or "out of memory" in message
