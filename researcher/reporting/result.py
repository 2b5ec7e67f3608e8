"""The base class of results, whose sections are rendered as text, notebook HTML or a report."""

import base64
import io
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd
lazy import jinja2
lazy from matplotlib.figure import Figure

from datasite.core.text import escape_text
from researcher.errors import StudyError, public_api

_LINE_WIDTH = 100


@dataclass(frozen=True)
class Section:
    """One titled part of a result, with any of a table, a plot, key-value facts and a note."""

    title: str
    table: pd.DataFrame | None = None
    draw: Callable[[], Figure] | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    note: str = ""
    missing_text: str = "undefined"  # the text for a missing value in the table
    in_summary: bool = False  # whether it is also in the text and notebook views

    def format_table(self) -> pd.DataFrame:
        """Return the table with every cell and label formatted and escaped for a terminal."""
        assert self.table is not None
        cells = self.table.astype(object).map(lambda value: _format_cell(value, self.missing_text))
        cells = cells.rename(index=_format_label, columns=_format_label)
        return cells.rename_axis(index=_format_label, columns=_format_label)

    def format_text(self) -> str:
        table = self.format_table().to_string(max_rows=60, max_cols=20, line_width=_LINE_WIDTH)
        note_lines = textwrap.wrap(escape_text(self.note), _LINE_WIDTH)
        return "\n".join([escape_text(self.title), table, *note_lines])


class Result(ABC):
    """Base class of results. A result prints as tables, and shows its plots in a notebook.

    Attributes:
        study_facts: The study's purpose and other metadata, which head the report.
    """

    study_facts: Mapping[str, str]

    @abstractmethod
    def build_sections(self) -> list[Section]:
        """Return the sections of the report, in order."""

    def plots(self) -> dict[str, Figure]:
        """Return the report's matplotlib figures, by title."""
        return {section.title: section.draw() for section in self.build_sections() if section.draw}

    @public_api
    def report(self, path: str | os.PathLike[str], *more: Result) -> Path:
        """Write a self-contained HTML report, and return its path.

        Args:
            path: The file to write.
            *more: Other results to append to the same report.

        Raises:
            StudyError: The file cannot be written.
        """
        study = {name: text for name, text in self.study_facts.items() if name != "Purpose"}
        sections = [section for result in (self, *more) for section in result.build_sections()]
        page = _render_html([Section("Study", facts=study), *sections], self.study_facts["Purpose"])
        target = Path(path).expanduser()
        try:
            target.write_text(page, "utf-8")
        except OSError as error:
            raise StudyError(f"Cannot write {target}: {error.strerror}.") from None
        return target

    def __repr__(self) -> str:
        sections = [s for s in self.build_sections() if s.in_summary and s.table is not None]
        return "\n\n".join(section.format_text() for section in sections)

    def _repr_html_(self) -> str:
        return _render_html([section for section in self.build_sections() if section.in_summary])


def _render_html(sections: list[Section], heading: str = "") -> str:
    loader = jinja2.PackageLoader("researcher.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    template = environment.get_template("report.html")
    return template.render(sections=sections, heading=heading, png=_encode_png)


def _encode_png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return base64.b64encode(buffer.getvalue()).decode()


def _format_cell(value: Any, missing_text: str) -> str:
    if pd.isna(value):
        return missing_text
    if isinstance(value, float):
        is_fixed_point = abs(value) < 1e15 and (value.is_integer() or abs(value) >= 1000)
        return f"{value:,.{0 if value.is_integer() else 2}f}" if is_fixed_point else f"{value:.4g}"
    if isinstance(value, pd.Timedelta) and value >= pd.Timedelta(days=1):
        return f"{value / pd.Timedelta(days=1):,.1f} days"
    if isinstance(value, pd.Timedelta):
        return str(value.to_pytimedelta())
    return f"{value:,}" if isinstance(value, Integral) else escape_text(str(value))


def _format_label(name: Any) -> Any:
    return escape_text(name) if isinstance(name, str) else name
