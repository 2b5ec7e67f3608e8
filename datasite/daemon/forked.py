"""Entry point of a local cluster's daemon, forked from a preloaded parent for fast startup."""

import contextlib
import os
import socket
from pathlib import Path

from datasite.core.errors import DatasiteError
from datasite.daemon.serve import serve_site
from datasite.store.home import Home
from datasite.worker import WORKER_MODULE, sandbox
from datasite.worker.forkserver import ForkServer

sandbox.get_unavailable_reason()  # load the bindings once, before forking


def main(descriptors: list[int]) -> None:
    """Read a home's path from the parent and serve it. Reply "ready" or the error message."""
    parent, workers = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    os.dup2(descriptors[2], 2)
    # The daemons share CPU cores. Batch scheduling reduces preemption, which evicts CPU caches.
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def send_reply(text: str) -> None:
        parent.sendall(text.encode())
        parent.close()

    try:
        home = Home(Path(os.fsdecode(parent.makefile("rb").read())))
        serve_site(home, ForkServer(WORKER_MODULE, workers), on_ready=lambda: send_reply("ready"))
    except DatasiteError as error:
        send_reply(str(error))
