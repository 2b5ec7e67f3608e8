"""Converts a researcher's function to the source and the step of a request."""

import annotationlib
import inspect
import os
import runpy
import tokenize
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from datasite import Range
from datasite.core import tensor_trees
from datasite.core.text import escape_text
from datasite_proto.v1 import request_pb2 as pb
from researcher.client.source import extract_source
from researcher.client.source.definitions import treat_as_own_code
from researcher.errors import StudyError
from researcher.plans.base import Plan

Job = Callable[..., Any] | str | os.PathLike[str]


def load_job(job: Job) -> tuple[str, Callable[..., Any], str]:
    """Return the job's name, its function, and the source that sites will run."""
    if isinstance(job, str | os.PathLike):
        return _load_file(os.fspath(job))
    if isinstance(job, type) and issubclass(job, Plan):
        raise StudyError(f"{job.__name__} is a plan class. Instantiate it: {job.__name__}(...).")
    if not inspect.isfunction(inspect.unwrap(job)):
        raise StudyError(
            f"A job is a function of your own, or 'file.py:function', and this is a "
            f"{type(job).__name__}. Write `def job(data, ...)`, and return a Contribution."
        )
    name = job.__name__ if job.__name__.isidentifier() else "job"
    with treat_as_own_code(job):
        return name, job, extract_source(**{name: job})


def _load_file(reference: str) -> tuple[str, Callable[..., Any], str]:
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    if not name.isidentifier() or not path.is_file():
        raise StudyError(f"{reference!r} names no function in a file. Write 'file.py:function'.")
    try:
        with tokenize.open(path) as stream:
            source = stream.read()
        function = runpy.run_path(str(path), run_name="job").get(name)
    except Exception as error:
        problem = escape_text(f"{type(error).__name__}: {error}")
        raise StudyError(f"{path} cannot be imported. Correct this: {problem}") from None
    if not callable(function):
        raise StudyError(f"{path} defines no function {name}. Check its name.")
    return name, function, source


def build_step(
    name: str, function: Callable[..., Any], example: Mapping[str, Any], rounds: int
) -> pb.Step:
    """Return the step without its output layout, which the dry run infers."""
    # An annotation may name a type that only a type checker imports.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    if "timeout" in example:
        raise StudyError("`round` reserves the argument name timeout. Rename that argument.")
    try:
        signature.bind(None, **example)
    except TypeError as error:
        raise StudyError(
            f"{name} cannot be called with the data and this example: {error}. "
            "Pass example={...} with a value for each argument after the first."
        ) from None
    ranges = {
        parameter.name: value_range
        for parameter in signature.parameters.values()
        if (value_range := _get_range(function, parameter))
    }
    example = {name: signature.parameters[name].default for name in ranges} | dict(example)
    arguments = tensor_trees.infer_layout(example, "", arguments=True)
    for key, node in zip(example, arguments.branch.children, strict=True):
        if key in ranges:
            ranges[key].example = tensor_trees.check_range(ranges[key], example[key], key)
            node.range.CopyFrom(ranges[key])
    return pb.Step(name=name, arguments=arguments, rounds=rounds)


def iter_strings(layout: pb.Node) -> Iterator[str]:
    """Yield the strings in an argument, including dict keys."""
    yield from (value.text for value in (layout.constant, *layout.branch.keys) if value.text)
    for child in layout.branch.children:
        yield from iter_strings(child)


def _get_range(function: Callable[..., Any], parameter: inspect.Parameter) -> pb.Range | None:
    annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    if isinstance(annotation, str) and "Annotated" in annotation:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        scope = inspect.unwrap(function).__globals__
        try:
            annotation = typing.get_type_hints(holder, scope, include_extras=True)["value"]
        except NameError as error:
            raise StudyError(
                f"In the annotation of {parameter.name}, {error}. Import it."
            ) from None
    for metadata in (annotation, *getattr(annotation, "__metadata__", ())):
        if isinstance(metadata, Range):
            is_integer = getattr(annotation, "__origin__", None) in (int, bool)
            return pb.Range(low=metadata.low, high=metadata.high, whole=is_integer)
    return None
