"""Finds the source of a function or class in a file or notebook cell, and the names it uses."""

import ast
import contextlib
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from researcher.errors import StudyError

_Node = ast.FunctionDef | ast.ClassDef | ast.Lambda
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_OWN_PACKAGE = ContextVar("own package", default="")


@dataclass(frozen=True)
class Definition:
    node: _Node
    text: str
    scope: Mapping[str, Any]  # the namespace in which it was defined
    defaults: Mapping[str, Any]  # the values that names in default arguments had at definition


@contextlib.contextmanager
def treat_as_own_code(function: Any) -> Iterator[None]:
    """Count a job's package as the researcher's own code, even if it is installed."""
    token = _OWN_PACKAGE.set(str(getattr(function, "__module__", "")).partition(".")[0])
    try:
        yield
    finally:
        _OWN_PACKAGE.reset(token)


def is_library(module: ModuleType | None) -> bool:
    """Return whether sites import `module` themselves, instead of receiving its source."""
    if module is None or module.__name__ == "__main__":
        return False
    top = module.__name__.partition(".")[0]
    if top == _OWN_PACKAGE.get():
        return False
    if top in ("datasite", "datasite_crypto", *sys.builtin_module_names):
        return True
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), "")
    path, stdlib = Path(location), sysconfig.get_path("stdlib")
    return bool(_INSTALL_DIRECTORIES & {*path.parts}) or path.is_relative_to(stdlib)


def is_own_code(value: Any) -> bool:
    target = inspect.unwrap(value) if callable(value) else value
    if isinstance(target, FunctionType):
        return not is_library(sys.modules.get(target.__globals__.get("__name__", "")))
    return isinstance(target, type) and not is_library(sys.modules.get(target.__module__))


def find_definition(value: Any) -> Definition:
    target = value if isinstance(value, type) else inspect.unwrap(value)
    definition = _find_class(target) if isinstance(target, type) else _find_function(target)
    if definition is None:
        raise StudyError(
            f"Cannot find the source of {target.__qualname__} for owners to review. Define it "
            "with `def` or `class`, in a file or a notebook cell."
        )
    return definition


def find_global_names(text: str) -> tuple[list[str], list[str]]:
    """Return the global names that `text` needs at definition time, and those at call time."""
    definition_names: list[str] = []
    call_names: list[str] = []

    def visit(table: symtable.SymbolTable, deferred: bool) -> None:
        names = [s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()]
        (call_names if deferred else definition_names).extend(names)
        for child in table.get_children():
            visit(child, deferred or child.get_type() == "function")

    source = f"from __future__ import annotations\n{text}"
    try:
        visit(symtable.symtable(source, "job", "exec"), deferred=False)
    except SyntaxError as error:
        raise StudyError(f"This code is not valid at module level ({error.msg}):\n{text}") from None
    return definition_names, call_names


def _find_function(function: FunctionType) -> Definition | None:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    candidates = [
        node
        for _, node in _iter_definitions(lines)
        if not isinstance(node, ast.ClassDef)
        and getattr(node, "name", "<lambda>") == code.co_name
        and _get_first_line(node) == code.co_firstlineno
    ]
    if len(candidates) != 1:
        return None
    [node] = candidates
    keywords = function.__kwdefaults__ or {}
    default_nodes = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    default_values = [*(function.__defaults__ or ()), *keywords.values()]
    pairs = zip(default_nodes, default_values, strict=False)
    defaults = {name.id: value for name, value in pairs if isinstance(name, ast.Name)}
    enclosing_locals = _get_enclosing_locals(function.__qualname__)
    scope = ChainMap(_get_closure_variables(function), enclosing_locals, function.__globals__)
    return Definition(node, _get_source(lines, node), scope, defaults)


def _find_class(cls: type) -> Definition | None:
    methods = dict(_iter_methods(cls))
    module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    own_method = next((m for m in methods.values() if _is_method_of(m, cls)), None)
    if own_method:
        module = own_method.__globals__
        sources = [linecache.getlines(own_method.__code__.co_filename, module)]
    else:  # no method locates the class, so use its latest definition
        cells = [cell.splitlines(keepends=True) for cell in reversed(module.get("_ih", []))]
        sources = [*cells, linecache.getlines(module.get("__file__", ""), module)]
    for lines in sources:
        for qualified_name, node in reversed(list(_iter_definitions(lines))):
            if not isinstance(node, ast.ClassDef) or qualified_name != cls.__qualname__:
                continue
            # The implicit `__annotate__` of a class starts at its first decorator.
            span = range(_get_first_line(node), (node.end_lineno or 0) + 1)
            if own_method and own_method.__code__.co_firstlineno not in span:
                continue
            _check_unpatched(cls, node, methods)
            closures = map(_get_closure_variables, methods.values())
            scope = ChainMap(*closures, _get_enclosing_locals(qualified_name), module)
            pairs = zip(node.bases, vars(cls).get("__orig_bases__", cls.__bases__), strict=False)
            bases = {n.id: b for n, b in pairs if isinstance(n, ast.Name) and n.id not in scope}
            return Definition(node, _get_source(lines, node), scope.new_child(bases), {})
    return None


def _iter_methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    for name, member in vars(cls).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if callable(function) and not isinstance(function, type) and is_own_code(function):
            function = inspect.unwrap(function)
            if linecache.getlines(function.__code__.co_filename, function.__globals__):
                yield name, function


def _is_method_of(function: FunctionType, cls: type) -> bool:
    return function.__code__.co_qualname.rpartition(".")[0] == cls.__qualname__


def _check_unpatched(cls: type, node: ast.ClassDef, methods: Mapping[str, FunctionType]) -> None:
    assigned = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
    decorated = {n.name for n in node.body if isinstance(n, ast.FunctionDef) and n.decorator_list}
    for name, function in methods.items():
        if not _is_method_of(function, cls) and name not in assigned | decorated:
            raise StudyError(
                f"{cls.__name__}.{name} was set after the class was defined, so the sites would "
                "not get it. Move it into the class."
            )


def _get_closure_variables(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _get_enclosing_locals(qualified_name: str) -> dict[str, Any]:
    """Return the locals of the enclosing function, if it is still on the call stack."""
    outer = qualified_name.rpartition(".<locals>.")[0]
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != outer:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def _iter_definitions(lines: list[str]) -> Iterator[tuple[str, _Node]]:
    def walk(parent: ast.AST, prefix: str) -> Iterator[tuple[str, _Node]]:
        for node in ast.iter_child_nodes(parent):
            inner = prefix
            if isinstance(node, _Node):
                qualified_name = prefix + getattr(node, "name", "<lambda>")
                yield qualified_name, node
                inner = qualified_name + ("." if isinstance(node, ast.ClassDef) else ".<locals>.")
            yield from walk(node, inner)

    with contextlib.suppress(SyntaxError):  # a cell that never ran
        yield from walk(ast.parse("".join(lines)), "")


def _get_first_line(node: _Node) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _get_source(lines: list[str], node: _Node) -> str:
    """Return the node's original source, or unparse it if dedenting would change a string."""
    text = textwrap.dedent("".join(lines[_get_first_line(node) - 1 : node.end_lineno])).rstrip()
    with contextlib.suppress(SyntaxError):
        if [ast.dump(part) for part in ast.parse(text).body] == [ast.dump(node)]:
            return text
    return ast.unparse(node)
