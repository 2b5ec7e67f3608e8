"""Selects the reader for a file (delimited text, workbook, Parquet or NPZ) and maps its errors."""

import re
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError, PasswordError

from datasite.core.errors import DatasiteError
from datasite.core.text import escape_text
from datasite.data import frames
from datasite.data.columns import Column, Table, check_fields, normalize_name
from datasite.data.sources import binary, delimited, inference, sheets
from datasite.data.sources.grids import NO_ROWS
from datasite.data.sources.options import Progress, ReadOptions

# Any other unknown suffix is read as text, because exports use .txt, .dat, .data and many more.
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(gz|bz2|xz|zst|zip|7z|tar|jsonl?|xml|html?|pdf|docx?|xlsb|numbers|sav|dta|sas7bdat|xpt|"
    r"rds|rdata|mat|npy|pkl|pickle|pt|h5|hdf5|feather|db|sqlite3?|mdb|accdb)"
)
# What the parsing libraries raise when a file's content does not match its suffix.
_CORRUPT_FILE_ERRORS = (
    CalamineError,
    EOFError,
    KeyError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    pa.ArrowException,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_file(path: Path, options: ReadOptions, progress: Progress = len) -> Table:
    """Read the file at `path` into a validated table.

    Args:
        path: A regular file. Its suffix selects the format.
        options: Column selection, and settings for what the file leaves ambiguous.
        progress: Called with a status line at each stage.

    Raises:
        DatasiteError: The file is unreadable, invalid, ambiguous or too large.
    """
    try:
        progress(f"Reading {escape_text(path.name)}")
        table = _read_table(path, options, progress)
        text_columns = {normalize_name(name) for name in options.text}
        columns = [
            _apply_options(c, options.missing, normalize_name(c.name) in text_columns)
            for c in table.columns
        ]
        return validate_table(replace(table, columns=columns))
    except DatasiteError as error:
        message = str(error)
    except PasswordError:
        message = "It has a password. Save a copy without one."
    except MemoryError:
        message = "It does not fit in this machine's memory. Split it, or leave columns out."
    except (OSError, *_CORRUPT_FILE_ERRORS) as error:
        if isinstance(error, OSError) and error.filename:
            message = f"{error.strerror}. Check the path and its permissions."
        else:
            cause = escape_text(str(error)[:200])
            message = f"It is damaged, or not a {path.suffix} file ({cause}). Save it again."
    raise DatasiteError(f"Cannot read {escape_text(str(path))}: {message}")


def validate_table(table: Table) -> Table:
    """Return `table`, or raise DatasiteError if it is empty or has invalid fields."""
    if not table.columns or not table.rows:
        raise DatasiteError(NO_ROWS)
    check_fields([column.field for column in table.columns])
    return table


def _read_table(path: Path, options: ReadOptions, progress: Progress) -> Table:
    suffix, file_stat = path.suffix.lower(), path.stat()
    if not stat.S_ISREG(file_stat.st_mode):
        raise DatasiteError("It is a directory or a pipe. Give the path of a regular file.")
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise DatasiteError(
            f"{suffix} files are not read. Unpack or save it as CSV, TSV, XLSX, Parquet or NPZ."
        )
    path.open("rb").close()  # gives the same permission error for every format
    if not file_stat.st_size:
        raise DatasiteError("It is empty. Export it again.")
    if suffix == ".npz":
        return binary.read_npz(path, options, progress)
    if suffix in (".parquet", ".pq"):
        return binary.read_parquet(path, options)
    binary.check_size(file_stat.st_size)
    read_grid = sheets.read_workbook if suffix in sheets.SUFFIXES else delimited.read_delimited
    return inference.grid_to_table(read_grid(path, options), options, progress)


def _apply_options(column: Column, missing: Sequence[str], is_text: bool) -> Column:
    """Apply --missing and --text to a typed column, so that -9 also matches -9.0."""
    values = column.values
    if column.labels is not None:
        markers = set(missing)
        if markers.isdisjoint(column.labels):
            return column
        is_retained = np.array([*(label not in markers for label in column.labels), False])
        codes = np.where(is_retained, np.cumsum(is_retained) - 1, -1).astype(np.int32)
        return Column(column.name, codes[values], [t for t in column.labels if t not in markers])
    is_missing = np.zeros((), bool)
    for marker in missing if values.dtype.kind in "iuf" else ():
        with suppress(ValueError), np.errstate(over="ignore"):
            is_missing = is_missing | (values == float(marker))
    if is_text and values.ndim == 1:
        text = pd.Series(values).astype("str").str.removesuffix(".0")
        return frames.series_to_column(column.name, text.mask(is_missing | column.missing))
    if not is_missing.any():
        return column
    frames.check_exact(column.name, values)
    return Column(column.name, np.where(is_missing, np.nan, values))
