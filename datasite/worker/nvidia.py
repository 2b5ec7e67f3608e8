"""The device nodes, paths and ioctls that NVIDIA's driver requires.

The lists follow its kernel modules, and other sandboxes that are known to run CUDA.
"""

import glob
from pathlib import Path

DEVICE_DIRECTORY = Path("/dev")
CONTROL_NODE, UVM_NODE = "nvidiactl", "nvidia-uvm"
_NODE_PATTERNS = (CONTROL_NODE, UVM_NODE, "nvidia-uvm-tools", "nvidia[0-9]*")
_READABLE_PATTERNS = """
    /proc/driver/nvidia /proc/driver/nvidia-uvm /proc/devices /proc/modules /proc/self/cmdline
    /proc/sys/vm/mmap_min_addr /sys/devices/system/memory/block_size_bytes /sys/module/nvidia*
    /sys/bus/pci/drivers/nvidia/*:* /usr/local/cuda /usr/local/nvidia
"""
# (mask, value) pairs. No other file that a job can open handles these, so they are safe even
# where Landlock cannot restrict them to the device nodes (before Linux 6.10).
IOCTLS = (
    (0xFF00, ord("F") << 8),  # nvidiactl and each GPU
    (0xFFFFFF00, 0),  # nvidia-uvm requests, numbered from 1
    (0xFFFFFFFC, 0x30000000),  # nvidia-uvm initialisation and deinitialisation
    (0xFFFFFFFF, 2047),  # an nvidia-uvm query in older drivers
)


def list_device_nodes() -> list[Path]:
    return [node for pattern in _NODE_PATTERNS for node in DEVICE_DIRECTORY.glob(pattern)]


def list_readable_paths() -> list[Path]:
    patterns = _READABLE_PATTERNS.split()
    return [Path(path).resolve() for pattern in patterns for path in glob.glob(pattern)]
