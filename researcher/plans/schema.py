"""The federated schema: the sites' column descriptions, merged and converted to plan variables."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from datasite.core.text import format_list
from datasite.data.columns import DATE, EMPTY, TEXT, get_common_dtype, normalize_name
from datasite.features.variables import Variable
from datasite_proto.v1.data_pb2 import ColumnDescription, Description
from researcher.errors import StudyError

Levels = Mapping[str, Sequence[str | float]]


class FederatedSchema:
    """The columns of one dataset at all sites.

    Methods collect problems instead of raising, so that a researcher sees all of them at once.

    Attributes:
        site_count: The number of sites.
        row_count: The sum of the published row counts.
        person: The name of the person ID column, or "".
        problems: The error messages so far, which `raise_problems` reports.
        rejected_columns: The names of the columns that already have a problem.
    """

    def __init__(self, descriptions: Mapping[str, Description]) -> None:
        self._sites = list(descriptions)
        self._columns: dict[str, dict[str, ColumnDescription]] = defaultdict(dict)
        for site, description in descriptions.items():
            for column in description.columns:
                self._columns[normalize_name(column.field.name)][site] = column
        self.site_count = len(descriptions)
        self.row_count = sum(d.rows for d in descriptions.values())
        self.problems: list[str] = []
        self.rejected_columns: set[str] = set()
        person_names = [d.person for d in descriptions.values() if d.person]
        person_columns = {normalize_name(name): name for name in person_names}
        self.person = next(iter(person_columns.values()), "")
        if len(person_columns) > 1:
            self.problems.append(
                f"The sites have different person columns: {format_list(person_columns.values())}. "
                "Ask the owners to use the same one."
            )

    def raise_problems(self) -> None:
        """Raise a `StudyError` that lists the problems, if there are any."""
        if problems := list(dict.fromkeys(self.problems)):
            lines = [f"- {problem}" for problem in problems[:30]]
            lines += [f"- And {len(problems) - 30:,} more."] * (len(problems) > 30)
            raise StudyError("\n".join(["The plan cannot run, so no owner was asked.", *lines]))

    def resolve_names(
        self, names: str | Iterable[str] | None, *, exclude: Iterable[str | None] = ()
    ) -> list[str]:
        """Return `names` deduplicated, or if None, all columns but `exclude` and the person."""
        if names is not None:
            names = [names] if isinstance(names, str) else names
            return list({normalize_name(str(name)): str(name) for name in names}.values())
        excluded = {normalize_name(name) for name in (*exclude, self.person) if name}
        return [self._get_spelling(key) for key in self._columns if key not in excluded]

    def get_descriptions(self, name: str) -> list[ColumnDescription]:
        """Return each site's description of a column. On a conflict, reject it and return []."""
        if conflict := self.find_conflict(name):
            return self.reject_column(name, conflict)
        return list(self._columns[normalize_name(name)].values())

    def find_conflict(self, name: str) -> str:
        """Return why not every site can supply column `name`, as a predicate, or "" if all can."""
        by_site = self._columns.get(normalize_name(name), {})
        if not by_site:
            for match in difflib.get_close_matches(normalize_name(name), self._columns, n=1):
                return f"is at no site. Did you mean {self._get_spelling(match)!r}?"
            return f"is at no site. They have {format_list(self.resolve_names(None), 30)}."
        if missing_sites := [site for site in self._sites if site not in by_site]:
            return f"is missing at {format_list(missing_sites)}. Leave it out."
        fields = {site: column.field for site, column in by_site.items()}
        shapes = {tuple(field.shape) for field in fields.values()}
        if len(shapes) > 1 or not get_common_dtype([field.dtype for field in fields.values()]):
            types = (f"{f.dtype}{[*f.shape] or ''} at {site}" for site, f in fields.items())
            return f"is {format_list(types)}. Ask the owners to align it."
        return ""

    def list_spellings(self) -> list[list[str]]:
        """Return, for each column, its name at each site that has it."""
        return [[c.field.name for c in by_site.values()] for by_site in self._columns.values()]

    def reject_column(self, name: str, problem: str) -> list[Any]:
        """Record the first problem of column `name`. `problem` is the message's predicate."""
        if name not in self.rejected_columns:
            self.rejected_columns.add(name)
            self.problems.append(f"Column {name!r} {problem}")
        return []

    def get_variable(
        self, name: str, categorical: Sequence[str] = (), levels: Levels | None = None
    ) -> Variable:
        """Return the column as a variable. A rejected column yields a numeric placeholder."""
        if not (columns := self.get_descriptions(name)):
            return Variable(name)
        dtype = get_common_dtype([column.field.dtype for column in columns])
        key = normalize_name(name)
        listed_levels = next(
            (v for k, v in (levels or {}).items() if normalize_name(k) == key), None
        )
        if shape := tuple(columns[0].field.shape):
            return Variable(name, shape=shape)
        if dtype == DATE:
            return Variable(name, "date")
        if listed_levels is None:
            if dtype != TEXT and key not in map(normalize_name, categorical):
                return Variable(name)
            return Variable(name, "category", get_published_levels(columns))
        if (parsed_levels := _parse_levels(listed_levels, dtype == TEXT)) is None:
            problem = f"has dtype {dtype}, so its `levels` must be distinct values of that type."
            self.reject_column(name, problem)
        return Variable(name, "category", parsed_levels or ())

    def get_feature(
        self, name: str, categorical: Sequence[str] = (), levels: Levels | None = None
    ) -> Variable:
        variable = self.get_variable(name, categorical, levels)
        if variable.kind == "category" and not variable.levels:
            self.reject_column(
                name,
                "has no level that enough people share, like an id, a name or free text. Leave "
                f"it out; or, if it is a category, list its values: levels={{{name!r}: [...]}}.",
            )
            return Variable(name)
        return variable

    def has_missing_values(self, name: str) -> bool:
        by_site = self._columns.get(normalize_name(name), {})
        return any(column.missing for column in by_site.values())

    def is_classification_target(self, name: str) -> bool:
        """Return whether the column is text, has two values, or has a few integer values."""
        columns = [c for c in self.get_descriptions(name) if c.field.dtype != EMPTY]
        if any(c.field.dtype in (TEXT, "bool") for c in columns):
            return True
        numbers = {number for column in columns for number in column.numbers}
        low, high = (min(numbers), max(numbers)) if numbers else (0, 1)
        ranges_fit = all(
            c.numbers or (c.whole and (not c.HasField("low") or low <= c.low <= c.high <= high))
            for c in columns
        )
        return ranges_fit and (len(numbers) <= 2 or all(n.is_integer() for n in numbers))

    def get_target(self, name: str, is_classification: bool, levels: Levels | None) -> Variable:
        levels = levels if is_classification else None
        variable = self.get_variable(name, [name] * is_classification, levels)
        columns = self.get_descriptions(name)
        if variable.shape or variable.kind == "date":
            problem = "cannot be a target, which must be one number or class per row."
            self.reject_column(name, problem)
        elif variable.kind == "category" and not is_classification:
            self.reject_column(name, "holds text, so it cannot be predicted as a number.")
        elif columns and all(column.missing == 1 for column in columns):
            self.reject_column(name, "is empty at every site. Choose another target.")
        elif is_classification and len(variable.levels) < 2:
            is_text = any(column.field.dtype == TEXT for column in columns)
            has_unpublished = any(c.rare_values or not (c.levels or c.numbers) for c in columns)
            if has_unpublished and not is_text and {*variable.levels} <= {0, 1}:
                return Variable(name, "category", (0.0, 1.0))  # the first step checks this
            self.reject_column(
                name,
                f"has {'one class' if variable.levels else 'no class'} that the sites publish, "
                "but classification needs two. Choose another target; or, if the others "
                f"are rare at every site, list all of them: levels={{{name!r}: [...]}}.",
            )
        if name in self.rejected_columns:
            return Variable(name, "category", (0.0, 1.0)) if is_classification else Variable(name)
        return variable

    def check_option_names(
        self, *options: Iterable[str] | None, variables: Iterable[Variable]
    ) -> None:
        """Reject each name in `categorical` or `levels` that is not among `variables`."""
        used = {normalize_name(variable.name) for variable in variables}
        problem = "is named in `categorical` or `levels`, but the plan does not use it."
        for name in (name for option in options for name in option or ()):
            if normalize_name(name) not in used:
                self.reject_column(name, problem)

    def convert_option(self, name: str, value: Any, option_type: Any, fallback: Any) -> Any:
        """Convert an option to its spec type. On failure, record a problem and use `fallback`."""
        try:
            return msgspec.convert(msgspec.to_builtins(value, enc_hook=_to_builtin), option_type)
        except (msgspec.ValidationError, TypeError) as error:
            self.problems.append(f"{name}={value!r} is not allowed: {error}.")
            return fallback

    def _get_spelling(self, key: str) -> str:
        return next(iter(self._columns[key].values())).field.name


def get_published_levels(columns: Sequence[ColumnDescription]) -> tuple[str | float, ...]:
    text = sorted(level for column in columns for level in column.levels)
    numbers = {number for column in columns for number in column.numbers}
    if columns[0].field.dtype == "bool":
        numbers = {0.0, 1.0}
    return (*sorted({normalize_name(level): level for level in text}.values()), *sorted(numbers))


def _parse_levels(values: Any, is_text: bool) -> tuple[str | float, ...] | None:
    try:
        levels: tuple[Any, ...] = tuple(level if is_text else float(level) for level in values)
        distinct = {normalize_name(level) if is_text else level for level in levels}
    except TypeError, ValueError, AttributeError:
        return None
    return levels if len(distinct) == len(levels) and not isinstance(values, str) else None


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike | range):
        return list(value) if isinstance(value, range) else os.fspath(value)
    raise TypeError(f"a {type(value).__name__} cannot be an option")
