"""Collects a function with the helpers, classes, constants and imports that it uses."""

import ast
import builtins
import contextlib
import dataclasses
import sys
from types import LazyImportType, ModuleType
from typing import Any

from researcher.client.source import constants, definitions
from researcher.client.source.definitions import Definition, is_library, is_own_code
from researcher.errors import StudyError


@dataclasses.dataclass
class _Block:
    text: str
    dependencies: list[str]  # names that must exist when the block itself runs

    @property
    def is_simple(self) -> bool:
        return "\n" not in self.text and not self.dependencies


def extract_source(**values: Any) -> str:
    """Return the source of a module that binds each keyword to its function or class."""
    collector = _Collector()
    for name, value in values.items():
        collector.bind(name, value)
    return collector.render_source()


class _Collector:
    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._blocks: dict[str, _Block] = {}

    def render_source(self) -> str:
        ordered: dict[str, str] = {}

        def emit_block(name: str) -> None:
            if block := pending.pop(name, None):
                for dependency in block.dependencies:
                    emit_block(dependency)
                ordered[name] = block.text

        pending = dict(self._blocks)
        for name in sorted(pending, key=lambda name: not pending[name].is_simple):
            emit_block(name)
        text = "\n".join(sorted(self._imports, key=lambda line: (line.startswith("from"), line)))
        previous = "\n"
        for block_text in ordered.values():
            text += "\n" * (3 if "\n" in previous + block_text else 1) + block_text
            previous = block_text
        return text.strip() + "\n"

    def bind(self, name: str, value: Any) -> None:
        value = _resolve_lazy_import(name, value)
        if not self._register_name(name, value):
            return
        if isinstance(value, ModuleType):
            self._import_module(name, value)
        elif is_own_code(value):
            self._add_definition(name, value)
        elif type(value) not in constants.LITERAL_TYPES and (location := _find_import(value, name)):
            module, attribute = location
            alias = "" if attribute == name else f" as {name}"
            self._imports.add(f"from {module} import {attribute}{alias}")
        elif type(value) is sentinel:
            # A sentinel is compared by identity, so further names alias its first definition.
            first = next(bound for bound, candidate in self._values.items() if candidate is value)
            if first == name:
                self._blocks[name] = _Block(f"{name} = sentinel({value.__name__!r})", [])
            else:
                self._blocks[name] = _Block(f"{name} = {first}", [first])
        else:
            dependencies: list[str] = []
            try:
                text = constants.format_expression(
                    value, lambda part: self._bind_reference(part, dependencies)
                )
                self._blocks[name] = _Block(f"{name} = {text}", dependencies)
            except constants.NotSerializableError, RecursionError:
                raise StudyError(
                    f"The job uses {name}, a {type(value).__name__}, which cannot be serialised "
                    "as source code. Create it inside the job, or pass it as an argument."
                ) from None

    def _register_name(self, name: str, value: Any) -> bool:
        """Register `name` and return whether it is new. A module can bind it to only one value."""
        if name not in self._values:
            self._values[name] = value
            return True
        other = self._values[name]
        same_constant = type(value) is type(other) in constants.LITERAL_TYPES and value == other
        if other is not value and not same_constant:
            raise StudyError(
                f"The job uses two different objects named {name}. Rename one of them; or, if you "
                "redefined it in a notebook, run the cells that use it again."
            )
        return False

    def _import_module(self, name: str, module: ModuleType) -> None:
        if not is_library(module):
            raise StudyError(
                f"The job uses your module {module.__name__}, which the sites do not have. Import "
                f"what it needs by name (from {module.__name__} import ...), and that is sent."
            )
        package, _, last = module.__name__.rpartition(".")
        if package and last == name:
            self._imports.add(f"from {package} import {name}")
        else:
            alias = "" if module.__name__ == name else f" as {name}"
            self._imports.add(f"import {module.__name__}{alias}")

    def _add_definition(self, name: str, value: Any) -> None:
        definition = definitions.find_definition(value)
        if isinstance(definition.node, ast.Lambda):
            text = f"{name} = {definition.text}"
        elif (defined_name := definition.node.name) != name:
            self.bind(defined_name, value)
            self._blocks[name] = _Block(f"{name} = {defined_name}", [defined_name])
            return
        else:
            text = definition.text
        definition_names, call_names = definitions.find_global_names(text)
        for used_name in definition_names:
            self._bind_from(definition, used_name, at_definition=True)
        for used_name in call_names:
            self._bind_from(definition, used_name)
        for used_name in _find_annotation_names(definition.node):
            with contextlib.suppress(StudyError):  # an annotation is never evaluated
                self._bind_from(definition, used_name)
        self._import_submodules(definition.node)
        self._blocks[name] = _Block(text, definition_names)

    def _bind_from(self, definition: Definition, name: str, at_definition: bool = False) -> None:
        if at_definition and name in definition.defaults:
            self.bind(name, definition.defaults[name])
        elif name in definition.scope and not name.startswith("__"):
            self.bind(name, definition.scope[name])
        elif hasattr(builtins, name) and not name.startswith("__"):
            self._register_name(name, getattr(builtins, name))

    def _import_submodules(self, node: ast.AST) -> None:
        """Import each submodule that `node` uses: `import sklearn.svm` binds only `sklearn`."""

        def resolve_module(part: ast.AST) -> ModuleType | None:
            module = None
            if isinstance(part, ast.Name):
                module = self._values.get(part.id)
            elif isinstance(part, ast.Attribute) and (parent := resolve_module(part.value)):
                with contextlib.suppress(AttributeError):
                    getattr(parent, part.attr)  # loads a submodule that was imported lazily
                module = sys.modules.get(f"{parent.__name__}.{part.attr}")
            return module if isinstance(module, ModuleType) else None

        for part in ast.walk(node):
            if isinstance(part, ast.Attribute) and (module := resolve_module(part)):
                top = module.__name__.partition(".")[0]
                if top not in ("numpy", "os") and module.__name__ in sys.modules:
                    self._register_name(top, sys.modules[top])
                    self._imports.add(f"import {module.__name__}")

    def _bind_reference(self, value: Any, dependencies: list[str]) -> str:
        """Bind a module, class or function that a constant holds, and return its name."""
        name = getattr(value, "__name__", "")
        if not is_own_code(value) and not isinstance(value, ModuleType):
            name = (_find_import(value, name) or ("", name if type(value) is sentinel else ""))[1]
        if name == "<lambda>":
            name = f"lambda_{len(self._values)}"
        if not name.isidentifier():
            raise constants.NotSerializableError
        if getattr(builtins, name, None) is not value:
            self.bind(name, value)
            dependencies.append(name)
        return name


def _resolve_lazy_import(name: str, value: Any) -> Any:
    """Return the imported object if `value` is a `lazy import` that has not been used yet."""
    try:
        return value.resolve() if type(value) is LazyImportType else value
    except ImportError as error:
        raise StudyError(
            f"The job uses {name}, whose lazy import fails: {error}. Install it, or correct the "
            "import."
        ) from None


def _find_import(value: Any, preferred: str) -> tuple[str, str] | None:
    """Return the shortest library module path that exports `value`, and its name there."""
    for origin in (getattr(value, "__module__", None), type(value).__module__):
        parts = origin.split(".") if isinstance(origin, str) else []
        for length in range(1, len(parts) + 1):
            module = sys.modules.get(".".join(parts[:length]))
            members = vars(module).items() if module else ()
            # `_` is the interpreter's last result.
            names = [name for name, member in members if member is value and name != "_"]
            if names and is_library(module):
                return ".".join(parts[:length]), preferred if preferred in names else names[0]
    return None


def _find_annotation_names(node: ast.AST) -> list[str]:
    fields = ("annotation", "returns")
    annotations = [getattr(part, field, None) for part in ast.walk(node) for field in fields]
    parts = [part for annotation in annotations if annotation for part in ast.walk(annotation)]
    return [part.id for part in parts if isinstance(part, ast.Name)]
