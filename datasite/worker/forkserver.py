"""A process that imports a module once, then forks a child to run its `main` for each request.

The server starts in a new interpreter, so it inherits no secrets. Each child has a liveness socket:
when the requesting process closes it or exits, the child is killed. Nothing is pickled.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import re
import select
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NoReturn

from datasite.core.allocator import tune_allocator
from datasite.core.errors import DatasiteError

_INT64 = struct.Struct("=q")
_MAX_DESCRIPTORS, _NAMES_BYTES = 16, 256
_PR_SET_PDEATHSIG = 1
# Other environment variables may contain secrets.
_INHERITED_VARIABLES = re.compile(
    r"PATH|HOME|LANG|TZ|TMPDIR|(LC|OMP|MKL|OPENBLAS|CUDA)_\w+|(DY)?LD_LIBRARY_PATH"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|DONTWRITEBYTECODE)"
)
_ENVIRONMENT = {
    # Jobs cannot start processes, so these libraries must do their work in-process.
    "JOBLIB_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "MPLBACKEND": "agg",
    # Arrow's own allocator reserves a gigabyte at once, which would count as a job's memory.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # Loading Arrow would start jemalloc's background thread, and a fork needs a single thread.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}


class ChildProcess:
    """A forked process. It is not reaped before `stop`, so its pid cannot be reused."""

    def __init__(self, pid: int, liveness: socket.socket) -> None:
        self.pid = pid
        self._liveness = liveness
        self._lock = threading.Lock()

    def signal(self, signal_number: int) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._liveness.fileno() >= 0 and not self._has_server_exited():
                os.kill(self.pid, signal_number)

    def _has_server_exited(self) -> bool:
        """Whether the server has exited. If so, the child is dead and its pid may be reused."""
        poll = select.poll()
        poll.register(self._liveness, select.POLLIN)
        return bool(poll.poll(0))

    def stop(self) -> int | None:
        """Kill the process if it is running. Return its exit code, negative for a signal."""
        with self._lock, self._liveness, contextlib.suppress(OSError):
            self._liveness.shutdown(socket.SHUT_WR)
            return _receive_integer(self._liveness)
        return None


class ForkServer:
    def __init__(self, module: str, control: socket.socket | None = None) -> None:
        """Start a server for `module`, or attach to an existing one through `control`."""
        self._module = module
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.control = control or self._start()

    def _start(self) -> socket.socket:
        inherited = {k: v for k, v in os.environ.items() if _INHERITED_VARIABLES.fullmatch(k)}
        control, remote_end = socket.socketpair()
        with remote_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._module],
                stdin=remote_end.fileno(),
                stdout=subprocess.DEVNULL,
                env=inherited | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        return control

    def spawn(self, descriptors: Sequence[int], preload: Sequence[str] = ()) -> ChildProcess:
        """Fork a child with `descriptors`, after calling the module's `preload` for each name."""
        names = struct.pack(f"{_NAMES_BYTES}s", " ".join(preload).encode())
        with self._lock:
            if self.control.fileno() < 0:
                raise DatasiteError("The fork server has been closed. Connect again.")
            try:
                return self._spawn(descriptors, names)
            except ConnectionError:  # the server has died
                self.close()
                self.control = self._start()
            try:
                return self._spawn(descriptors, names)
            except ConnectionError:
                raise DatasiteError(
                    f"Cannot start a process. Check that `python -c 'import {self._module}'` "
                    "works, and that the machine has memory free."
                ) from None

    def _spawn(self, descriptors: Sequence[int], names: bytes) -> ChildProcess:
        liveness, remote_end = socket.socketpair()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(liveness)
            with remote_end:
                socket.send_fds(self.control, [names], [remote_end.fileno(), *descriptors])
            pid = _receive_integer(liveness)
            if pid is None:
                raise ConnectionResetError
            if not pid:
                raise DatasiteError("Cannot fork a worker process. Free some memory.")
            cleanup.pop_all()
            return ChildProcess(pid, liveness)

    def close(self) -> None:
        self.control.close()
        if self._process:
            self._process.terminate()
            self._process.wait()


def _receive_integer(connection: socket.socket) -> int | None:
    data = connection.recv(_INT64.size, socket.MSG_WAITALL)
    return _INT64.unpack(data)[0] if len(data) == _INT64.size else None


def _serve(module: ModuleType) -> None:
    control = socket.socket(fileno=os.dup(0))
    server_pid = os.getpid()
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            for event, _ in selector.select():
                if event.data:
                    selector.unregister(event.fd)
                    _reap_child(event.data, event.fd)
                    continue
                message, received, _, _ = socket.recv_fds(control, _NAMES_BYTES, _MAX_DESCRIPTORS)
                if not message:
                    return
                liveness, *descriptors = received
                for name in message.rstrip(b"\0").decode().split():
                    module.preload(name)
                try:
                    pid = os.fork() or _run_child(module.main, descriptors, server_pid)
                except OSError:  # out of memory; existing children keep running
                    _send_integer(liveness, 0)
                    for descriptor in received:
                        os.close(descriptor)
                    continue
                selector.register(liveness, selectors.EVENT_READ, pid)
                _send_integer(liveness, pid)
                for descriptor in descriptors:
                    os.close(descriptor)
    finally:
        for event in selector.get_map().values():
            if event.data:
                _reap_child(event.data, event.fd)
        os._exit(0)  # unloading torch is slow, and there is no state to flush


def _reap_child(pid: int, liveness: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        _send_integer(liveness, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os.close(liveness)


def _send_integer(liveness: int, value: int) -> None:
    with contextlib.suppress(OSError):
        os.write(liveness, _INT64.pack(value))


def _run_child(
    main: Callable[[list[int]], None], descriptors: list[int], server_pid: int
) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != server_pid:  # the server exited before prctl took effect
            os._exit(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        retained = [2, *sorted(descriptors)]
        for low, high in zip(retained, [*retained[1:], os.sysconf("SC_OPEN_MAX")], strict=True):
            os.closerange(low + 1, high)
        main(descriptors)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    tune_allocator()
    gc.disable()  # imports create no garbage, and collection would take a quarter of their time
    entry_module = importlib.import_module(sys.argv[1])
    gc.freeze()  # otherwise collection in a child would copy the shared pages
    gc.enable()
    _serve(entry_module)
