"""A study's checkpoint: one private safetensors file, replaced atomically, with no pickle."""

import base64
import contextlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from datasite.core import tensor_trees
from datasite.core.errors import DatasiteError
from datasite.core.files import make_private_directory, write_private_file
from datasite.data.columns import get_raw_bytes
from datasite.transport.codec import parse_message
from datasite_crypto import DTYPES, Array
from datasite_proto.v1.request_pb2 import Node
from researcher.errors import StudyError

FORMAT = "1"


@contextlib.contextmanager
def lock_checkpoint(path: Path) -> Iterator[None]:
    """Prevent a concurrent run of the same study from consuming its rounds."""
    try:
        make_private_directory(path.parent)
        lock = filelock.FileLock(path.with_suffix(".lock"), mode=0o600).acquire(timeout=0)
    except filelock.Timeout:
        raise StudyError("This study is already running here. Wait for it, or stop it.") from None
    except OSError as error:
        raise _make_write_error(path, error) from None
    with lock:
        for partial_file in path.parent.glob(f".{path.name}.*"):  # left by a run that was killed
            partial_file.unlink()
        yield


def save_checkpoint(path: Path, state: Any) -> None:
    """Save tensors, numbers and strings, nested in dicts, lists and tuples."""
    layout = tensor_trees.infer_layout(state, "The checkpoint", arguments=True)
    deque(tensor_trees.iter_leaves(layout, ""), 0)  # reject now what loading would reject later
    tensors: list[Array] = []
    tensor_trees.flatten_tree(layout, state, "", tensors, [])
    # Stored as bytes, because the layout supports more dtypes than safetensors.numpy does.
    buffers = {str(i): np.frombuffer(get_raw_bytes(t), np.uint8) for i, t in enumerate(tensors)}
    metadata = {"format": FORMAT, "layout": base64.b64encode(layout.SerializeToString()).decode()}
    try:
        make_private_directory(path.parent)
        write_private_file(path, safetensors.numpy.save(buffers, metadata))
    except OSError as error:
        raise _make_write_error(path, error) from None


def _make_write_error(path: Path, error: OSError) -> StudyError:
    return StudyError(
        f"Cannot write the checkpoint {path}: {error.strerror}. Any earlier one is intact. Free "
        "space in that directory, then resume."
    )


def load_checkpoint(path: Path) -> Any:
    """Return the saved state, or None if `path` does not exist."""
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if metadata["format"] == FORMAT:
                layout = parse_message(Node, base64.b64decode(metadata["layout"]))
                leaves = tensor_trees.iter_leaves(layout, "")
                tensor_specs = [leaf.tensor for _, leaf in leaves if leaf.HasField("tensor")]
                tensors = (
                    file.get_tensor(str(index)).view(DTYPES[spec.dtype]).reshape(spec.shape)
                    for index, spec in enumerate(tensor_specs)
                )
                return tensor_trees.build_tree(layout, tensors, iter(()))
    except OSError, safetensors.SafetensorError, DatasiteError, ValueError, TypeError, KeyError:
        raise StudyError(
            f"Cannot read the checkpoint {path}. Restore it, or submit the study again."
        ) from None
    raise StudyError(f"{path} is from a newer Datasite than this one. Upgrade Datasite.")
