"""A worker entry point that simulates a machine with three GPUs.

The fake driver makes the system calls that NVIDIA's is known to make at initialisation. Its device
nodes are in the directory CUDA_FAKE_DIRECTORY, where a file named `broken` makes it fail.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from datasite.worker import nvidia
from datasite.worker.main import main  # noqa: F401

DEVICE_DIRECTORY = nvidia.DEVICE_DIRECTORY = Path(os.environ["CUDA_FAKE_DIRECTORY"])
thread = ThreadPoolExecutor(1)
resources, selected_devices = [], []


def list_visible_devices():
    requested = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2").split(",")
    return [index for index in requested if index in ("0", "1", "2")]


@functools.cache
def init():
    if (DEVICE_DIRECTORY / "broken").exists():
        raise RuntimeError("The NVIDIA driver on your system is too old.")
    if not list_visible_devices():
        raise RuntimeError("No CUDA GPUs are available")
    resources.extend(
        os.open(DEVICE_DIRECTORY / name, os.O_RDWR) for name in ("nvidiactl", "nvidia-uvm")
    )
    for name in ("sys/vm/mmap_min_addr", "devices", "self/cmdline"):
        Path("/proc", name).read_bytes()
    os.listdir("/proc/self/fd")
    os.close(ctypes.CDLL(None).memfd_create(b"driver", 0))
    resources.append(client := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    with contextlib.suppress(FileNotFoundError):
        client.connect(str(DEVICE_DIRECTORY / "mps"))
    resources.append(listener := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    listener.bind(f"\0fake-uvmfd-{os.getpid()}")
    listener.listen()
    set_thread_name(thread.submit(ctypes.CDLL(None).gettid).result())
    resources.append(mmap.mmap(-1, 1 << 38, mmap.MAP_PRIVATE, prot=0))
    resources.append(mmap.mmap(-1, 1 << 21))


def set_thread_name(thread_id):
    Path(f"/proc/self/task/{thread_id}/comm").write_text("cuda-EvtHandlr")


torch.version.cuda = "13.0"
torch.backends.cuda.is_built = lambda: True
torch.cuda.init = init
torch.cuda.device_count = lambda: len(list_visible_devices())
torch.cuda.set_device = lambda device: selected_devices.append(list_visible_devices()[device.index])
torch.cuda.synchronize = lambda device: None
