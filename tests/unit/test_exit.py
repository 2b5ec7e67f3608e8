"""The background event loop does not crash the interpreter at exit."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, ctypes
from researcher.coordinator import event_loop as loop

async def schedule_timer():
    asyncio.get_running_loop().call_later(0.3, int)

libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(600_000), None)  # simulates a slow library unload
loop.run_blocking(schedule_timer())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="uses glibc's exit handlers")
def test_a_timer_that_fires_while_the_program_exits_does_not_crash_it():
    assert subprocess.run([sys.executable, "-c", PROGRAM]).returncode == 0
