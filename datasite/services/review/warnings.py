"""Heuristics that flag risks in a request. The absence of warnings does not prove a job safe."""

import ast
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from sqlalchemy import Connection

from datasite.core.text import escape_lines, format_count, format_list
from datasite.data.columns import TEXT, normalize_name
from datasite.data.dataset import Dataset
from datasite.policy import rosters
from datasite.privacy.spec import Privacy
from datasite.request.document import Request
from datasite.services.review.changes import split_source


class WarningKind(StrEnum):
    LARGE_EPSILON = auto()
    LARGE_DELTA = auto()
    LARGE_OUTPUT = auto()
    LARGE_TOTAL_OUTPUT = auto()
    IDENTIFYING_COLUMNS = auto()
    CHANGED_DATA = auto()
    EXPOSED_SITES = auto()
    OPTIONAL_SITES = auto()
    UNVERIFIED_PER_SITE_COUNTS = auto()
    VARIABLE_PER_SITE_COUNTS = auto()
    INVALID_SYNTAX = auto()
    INVISIBLE_CHARACTERS = auto()
    LONG_LINE = auto()
    NON_ASCII_NAME = auto()
    DYNAMIC_CODE = auto()
    SYSTEM_ACCESS = auto()
    ROW_SELECTION = auto()


@dataclass(frozen=True)
class ReviewWarning:
    kind: WarningKind
    message: str
    line_numbers: tuple[int, ...] = ()  # in the request's code


_CODE_DESCRIPTIONS = {
    WarningKind.INVISIBLE_CHARACTERS: "holds invisible characters, shown here as escapes",
    WarningKind.LONG_LINE: "runs very long, so read it to its end",
    WarningKind.NON_ASCII_NAME: "has a name with letters that may only look like others",
    WarningKind.DYNAMIC_CODE: "builds or loads code that you cannot read here",
    WarningKind.SYSTEM_ACCESS: "accesses files, processes or the network, which the sandbox blocks",
    WarningKind.ROW_SELECTION: "picks out single rows or extremes, which a sum may not hide",
}
_DYNAMIC_BUILTINS = ["eval", "exec", "compile", "__import__", "__builtins__", "globals"]
_LOADER_MODULES = ["importlib", "pickle", "marshal", "base64", "ctypes", "zlib"]
_SYSTEM_NAMES = ["open", "os", "subprocess", "socket", "urllib", "requests"]
_FLAGGED_NAMES = {
    **dict.fromkeys(_DYNAMIC_BUILTINS + _LOADER_MODULES, WarningKind.DYNAMIC_CODE),
    **dict.fromkeys(_SYSTEM_NAMES, WarningKind.SYSTEM_ACCESS),
}
_ROW_SELECTORS = {"iat", "at", "head", "tail", "nlargest", "nsmallest", "idxmax", "idxmin"}
_MAX_LINE_LENGTH = 200
_LARGE_OUTPUT_FRACTION = 0.5
_MAX_EPSILON = 10
_MAX_DELTA_TIMES_PEOPLE = 0.1


def find_warnings(
    db: Connection, request: Request, dataset: Dataset | None
) -> Iterator[ReviewWarning]:
    if request.plan and (privacy := request.plan.get_privacy()):
        # Differential privacy bounds every risk that the other checks look for.
        yield from _check_privacy(privacy, dataset)
        return
    if dataset:
        yield from _check_output_size(request, dataset)
        yield from _check_columns(request, dataset)
    yield from _check_roster(db, request)
    yield from _check_per_site_counts(request)
    yield from _check_code(request.message.source)


def _check_privacy(privacy: Privacy, dataset: Dataset | None) -> Iterator[ReviewWarning]:
    if privacy.epsilon > _MAX_EPSILON:
        text = f"An epsilon of {privacy.epsilon:g} promises little. Ask for {_MAX_EPSILON} or less."
        yield ReviewWarning(WarningKind.LARGE_EPSILON, text)
    if dataset and privacy.delta * dataset.people > _MAX_DELTA_TIMES_PEOPLE:
        yield ReviewWarning(
            WarningKind.LARGE_DELTA,
            f"A delta of {privacy.delta:g} is large for {dataset.people:,} people. Ask for one "
            "well below 1 divided by their number.",
        )


def _check_output_size(request: Request, dataset: Dataset) -> Iterator[ReviewWarning]:
    message = request.message
    input_size = dataset.rows * sum(math.prod(field.shape) for field in message.columns)
    sizes = [sum(tensor.size for tensor in step.outputs) for step in request.steps]
    total_size = message.retries * max(sizes)
    total_size += sum(size * step.rounds for size, step in zip(sizes, request.steps, strict=True))
    if max(sizes) >= _LARGE_OUTPUT_FRACTION * input_size:
        advice = "check how it is made."
        if request.plan:
            advice = "ask for fewer columns, a smaller model or, with SNGP, fewer `features`."
        yield ReviewWarning(
            WarningKind.LARGE_OUTPUT,
            f"The output is large beside your data: {format_count(max(sizes), 'number')} a round, "
            f"from {format_count(input_size, 'value')}. There is room in it for rows, so {advice}",
        )
    elif total_size >= input_size and (message.source or not request.plan):
        yield ReviewWarning(
            WarningKind.LARGE_TOTAL_OUTPUT,
            f"Over all rounds, {format_count(total_size, 'number')} can leave, from "
            f"{format_count(input_size, 'value')}. "
            "That is usual in training; check that the code trains, and does not copy rows.",
        )


def _check_columns(request: Request, dataset: Dataset) -> Iterator[ReviewWarning]:
    requested = {normalize_name(field.name) for field in request.message.columns}
    identifying = []
    for column in dataset.description.columns:
        name = column.field.name
        if name == dataset.description.person:
            is_identifying = not request.plan  # a plan uses the person column only to count people
        else:
            is_identifying = column.field.dtype == TEXT and not column.levels
        if is_identifying and normalize_name(name) in requested:
            identifying.append(name)
    if identifying:
        yield ReviewWarning(
            WarningKind.IDENTIFYING_COLUMNS,
            f"The job sees {format_list(identifying)}, which may identify people. Does it need to?",
        )


def _check_roster(db: Connection, request: Request) -> Iterator[ReviewWarning]:
    if changed := rosters.find_changed_sites(db, request):
        yield ReviewWarning(
            WarningKind.CHANGED_DATA,
            f"The data at {format_list(changed)} has changed since your last approval. The "
            "difference between the old sum and the new can show the rows that changed.",
        )
    if exposed := rosters.find_exposed_sites(db, request):
        text = f"Beside earlier sums, this one can show the statistics of {format_list(exposed)}."
        yield ReviewWarning(WarningKind.EXPOSED_SITES, text)
    if request.message.min_sites:
        yield ReviewWarning(
            WarningKind.OPTIONAL_SITES,
            "Rounds may go on without some sites, and two sums that differ by one site show that "
            "site. Approve only if you would let the researcher see your own statistics.",
        )


def _check_per_site_counts(request: Request) -> Iterator[ReviewWarning]:
    steps = [step for step in request.steps if step.per_site]
    if steps and not request.plan:
        text = "Check that the per-site statistics are counts of rows or people, as claimed."
        yield ReviewWarning(WarningKind.UNVERIFIED_PER_SITE_COUNTS, text)
    if any(step.inputs or step.ranges for step in steps):
        yield ReviewWarning(
            WarningKind.VARIABLE_PER_SITE_COUNTS,
            "The per-site statistics depend on what the researcher sends. Each round is checked "
            "alone, so the difference between two rounds can be a small count.",
        )


def _check_code(source: str) -> Iterator[ReviewWarning]:
    line_numbers: dict[WarningKind, set[int]] = defaultdict(set)
    for number, line in enumerate(split_source(source), 1):
        if escape_lines(line) != line.expandtabs():
            line_numbers[WarningKind.INVISIBLE_CHARACTERS].add(number)
        if len(line) > _MAX_LINE_LENGTH:
            line_numbers[WarningKind.LONG_LINE].add(number)
    try:
        with warnings.catch_warnings(action="ignore"):  # they would print the source unescaped
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        nodes = []
        text = "The code is not valid Python, so it cannot have run on the mock."
        yield ReviewWarning(WarningKind.INVALID_SYNTAX, text)
    for node in nodes:
        if kind := _classify_node(node):
            line_numbers[kind].add(getattr(node, "lineno", 1))
    for kind, numbers in line_numbers.items():
        ordered = tuple(sorted(numbers))
        location = f"{'line' if len(ordered) == 1 else 'lines'} {format_list(map(str, ordered))}"
        yield ReviewWarning(kind, f"At {location}, the code {_CODE_DESCRIPTIONS[kind]}.", ordered)


def _classify_node(node: ast.AST) -> WarningKind | None:
    match node:
        case ast.Name(id=name) if not name.isascii():
            return WarningKind.NON_ASCII_NAME
        case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return _FLAGGED_NAMES.get(name.partition(".")[0])
        case ast.Attribute(attr=attribute) if attribute in _ROW_SELECTORS:
            return WarningKind.ROW_SELECTION
        case ast.Call(func=ast.Attribute(attr="max" | "min"), args=[], keywords=[]):
            return WarningKind.ROW_SELECTION
        case ast.Subscript(
            value=ast.Attribute(attr="iloc" | "loc"),
            slice=ast.Constant() | ast.UnaryOp(op=ast.USub()),
        ):
            return WarningKind.ROW_SELECTION
    return None
