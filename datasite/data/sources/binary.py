"""Readers for the typed formats, NPZ and Parquet. Sizes are checked before loading."""

import math
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from numpy.lib import format as npy

from datasite.core.errors import DatasiteError
from datasite.data import frames
from datasite.data.columns import MAX_COLUMNS, Table
from datasite.data.sources.grids import TOO_WIDE
from datasite.data.sources.options import Progress, ReadOptions
from datasite_crypto import Array

MAX_BYTES = 32 * 2**30
_MAX_HEADER_BYTES = 10_000


def check_size(size: int) -> None:
    """Raise DatasiteError if `size` bytes exceed `MAX_BYTES` or half of physical memory."""
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > min(MAX_BYTES, memory_bytes // 2):
        raise DatasiteError(
            f"It holds {size / 2**30:,.1f} GiB. A dataset may take 32 GiB, and half of this "
            f"machine's {memory_bytes / 2**30:,.0f} GiB of memory. Split it, or leave columns out."
        )


def read_npz(path: Path, options: ReadOptions, progress: Progress) -> Table:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if len(entries) > MAX_COLUMNS:
            raise DatasiteError(TOO_WIDE)
        names = [entry.filename.removesuffix(".npy") for entry in entries]
        if len(set(names)) < len(names):
            raise ValueError("two arrays have the same name")
        selected_indices = options.select_columns(names)
        check_size(sum(entries[index].file_size for index in selected_indices))
        arrays: dict[str, Array] = {}
        for index in selected_indices:
            progress(f"Reading array {len(arrays) + 1:,} of {len(selected_indices):,}")
            arrays[names[index]] = _read_array(archive, entries[index], names[index])
    return frames.arrays_to_table(arrays)


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str) -> Array:
    with archive.open(entry) as stream:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        if int.from_bytes(stream.read(2 if is_version_1 else 4), "little") > _MAX_HEADER_BYTES:
            raise ValueError("an array's header is too long")  # NumPy reads it before checking
        stream.seek(npy.MAGIC_LEN)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise DatasiteError(
                f"Array {name!r} holds Python objects, which are unsafe to load. "
                "Save it as numbers, or with .astype(str)."
            )
        if max(math.prod(shape) * dtype.itemsize, *shape[:1], 0) > entry.file_size:
            raise ValueError("an array is shorter than its header says")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def read_parquet(path: Path, options: ReadOptions) -> Table:
    schema = pyarrow.parquet.read_schema(path)
    if len(schema) > MAX_COLUMNS:
        raise DatasiteError(TOO_WIDE)
    unnamed_index = [name for name in schema.names if name.startswith("__index_level_")]
    names = [name for name in schema.names if name not in unnamed_index]
    # pandas saves an index of consecutive IDs as a range, and not as a column.
    range_indexes = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] and index["name"] not in names
    }
    names = [*range_indexes, *names]
    selected_names = [names[index] for index in options.select_columns(names)]
    stored_names = [name for name in selected_names if name not in range_indexes]
    for field in schema:
        if pa.types.is_nested(field.type) and field.name in stored_names:
            raise DatasiteError(
                f"Column {field.name!r} holds lists or records. Leave it out with --columns, or "
                "save the data as NPZ."
            )
    # Dictionary encoding keeps one copy of a long string that many rows repeat.
    with pyarrow.parquet.ParquetFile(path, read_dictionary=stored_names) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        total_bytes = sum(group.total_byte_size for group in groups)
        uncompressed_bytes = total_bytes * len(stored_names) // len(schema)
        check_size(max(uncompressed_bytes, file.metadata.num_rows * len(selected_names) * 8))
        table = file.read(stored_names, use_pandas_metadata=False)
    frame = table.to_pandas(integer_object_nulls=True, ignore_metadata=True)
    range_indexes = {name: ids for name, ids in range_indexes.items() if len(ids) == len(frame)}
    frame = frame.assign(**range_indexes)
    return frames.frame_to_table(
        frame[[name for name in selected_names if name in frame]] if range_indexes else frame
    )
