"""Shared by all commands: common options, escaped output, prompts and error reporting.

Slow imports are lazy throughout the CLI, so that `--help` starts quickly.
"""

import io
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO
lazy from decimal import Decimal
lazy from importlib.metadata import version

import typer
lazy from rich.console import Console
lazy from rich.table import Column, Table

from datasite.core.errors import DatasiteError
from datasite.core.text import escape_lines, escape_text
lazy from datasite.transport.codec import MAX_CODE_CHARACTERS

DEFAULT_HOME = Path("~/.datasite")
HomeOption = Annotated[
    Path, typer.Option(envvar="DATASITE_HOME", metavar="DIR", help="The site's home directory.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
ListenOption = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="What to listen on, if not the address's port.")
]
_MAX_WRAPPED_ROWS = 200  # rich takes a millisecond to lay out a row
_MAX_COLUMN_PADDING = 48


def create_app(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # they could print data in local variables
    )


def add_version_option(application: typer.Typer) -> None:
    def print_version(is_requested: bool) -> None:
        if is_requested:
            print_output(f"datasite {version('datasite')}")
            raise typer.Exit

    option = typer.Option("--version", callback=print_version, help="Print the version.")

    @application.callback()
    def parse_options(_: Annotated[bool, option] = False) -> None:
        pass


def run_app(application: typer.Typer) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that output never fails on the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        application()
    except (DatasiteError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError):
            prefix = f"{error.filename}: " if error.filename else ""
            advice = "Check the path, its permissions and the disk."
            message = f"{prefix}{error.strerror or error}. {advice}"
        print_notice(f"Error: {message}")
        sys.exit(1)


def print_output(text: str = "") -> None:
    print(_escape_and_wrap(text, sys.stdout), flush=True)


def print_notice(text: str) -> None:
    """Print to stderr, so that a script that parses stdout does not see it."""
    print(_escape_and_wrap(text, sys.stderr), file=sys.stderr)


def _escape_and_wrap(text: str, stream: TextIO) -> str:
    """Escape `text`, and wrap it if `stream` is a terminal. Codes and paths are never split."""
    text = escape_lines(text)
    if not stream.isatty():
        return text
    width = shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.split("\n")))


def confirm_action(question: str, yes: bool) -> None:
    if not yes and prompt_text(f"{question} [y/N]", "pass --yes").lower() not in ("y", "yes"):
        raise DatasiteError("Nothing was changed.")


def prompt_text(question: str, script_advice: str) -> str:
    try:
        return input(f"{question} ").strip()
    except UnicodeDecodeError:
        return ""
    except EOFError:
        print()
        message = f"Nobody answered, so nothing more was done. In a script, {script_advice}."
        raise DatasiteError(message) from None


def create_rich_console(stderr: bool = False) -> Console:
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=_encode_json))


def _encode_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return float(value) if isinstance(value, Decimal) else str(value)  # such as a NumPy dtype


def print_table(
    as_json: Any, headings: Sequence[str], rows: Sequence[Sequence[str]], empty: str = ""
) -> None:
    """Print `as_json` unless it is None, and otherwise a table."""
    if as_json is not None:
        print_json(as_json)
    elif not rows:
        print_output(empty)
    elif len(rows) > _MAX_WRAPPED_ROWS or not sys.stdout.isatty():
        columns = [_align_column(column) for column in zip(headings, *rows, strict=True)]
        print("\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True)))))
    else:
        table_columns = [Column(heading, overflow="fold") for heading in headings]
        table = Table(*table_columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(escape_text, row))
        create_rich_console().print(table)


def _align_column(column: Sequence[str]) -> list[str]:
    if escape_text(text := "".join(column)) != text:
        column = [*map(escape_text, column)]
    width = min(max(map(len, column)), _MAX_COLUMN_PADDING)
    return [cell.ljust(width) for cell in column]


def read_code(text: str) -> str:
    """Return the contents of the file named `text`, or `text` itself if there is no such file."""
    if not os.path.isfile(text):  # unlike Path.is_file, this accepts a name of any length
        return text
    with open(text, encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_CODE_CHARACTERS)


def split_commas(values: Sequence[str] | None) -> list[str]:
    """Flatten an option that may be repeated, or given as a,b,c."""
    return [name.strip() for text in values or () for name in text.split(",") if name.strip()]
