"""Selects a worker's device, and initialises CUDA before any job code runs."""

import os
import sys

import torch

from datasite.core import devices
from datasite.worker import nvidia

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def select_device(setting: str, slot: int) -> bool:
    """Export the `device` setting to the environment. Return whether to initialise CUDA."""
    if setting.startswith("cuda:"):
        # Only that GPU is visible, so "cuda" and "cuda:0" refer to it in every thread.
        index = int(setting.removeprefix("cuda:"))
        if _VISIBLE_DEVICES in os.environ:
            visible = os.environ[_VISIBLE_DEVICES].split(",")
            os.environ[_VISIBLE_DEVICES] = "".join(visible[index : index + 1])
        else:
            os.environ[_VISIBLE_DEVICES] = str(index)
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi's order
    elif setting in ("cpu", "mps"):
        os.environ[_VISIBLE_DEVICES] = ""
    is_hidden = os.environ.get(_VISIBLE_DEVICES) in ("", "-1")
    control_node = nvidia.DEVICE_DIRECTORY / nvidia.CONTROL_NODE
    use_cuda = bool(torch.version.cuda) and not is_hidden and control_node.exists()
    # A later initialisation failure must be an error, not a fallback to the CPU.
    os.environ[devices.DEVICE_VARIABLE] = "cuda" if use_cuda and setting == "auto" else setting
    os.environ[devices.SLOT_VARIABLE] = str(slot)
    return use_cuda


def start_cuda() -> None:
    """Initialise CUDA, or print the error for the owner. Jobs that need no GPU still run."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # makes cuBLAS deterministic
    try:
        device = devices.device()
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # creates the CUDA context
    except Exception as error:  # torch raises several exception types here
        print(f"The GPU did not start. {error}", file=sys.stderr)
        if not (nvidia.DEVICE_DIRECTORY / nvidia.UVM_NODE).exists():
            print("There is no /dev/nvidia-uvm. Run `nvidia-modprobe -u -c 0`.", file=sys.stderr)
        sys.stderr.flush()
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.deterministic = True
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
