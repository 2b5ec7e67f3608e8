"""The daemon processes of a local cluster. They exit when the process that started them exits."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

from datasite.core.errors import DatasiteError
from datasite.worker import WORKER_MODULE
from datasite.worker.forkserver import ChildProcess, ForkServer

LOG = "daemon.log"


class DaemonGroup:
    def __init__(self) -> None:
        self.workers = ForkServer(WORKER_MODULE)
        self._daemon_server = ForkServer("datasite.daemon.forked")
        self.running: dict[str, ChildProcess] = {}

    def start(self, homes: Mapping[str, Path]) -> None:
        """Start a daemon for each of `homes` concurrently, and return once all are listening."""
        connections = {name: self._spawn_daemon(name, home) for name, home in homes.items()}
        replies = {}
        for name, connection in connections.items():
            with connection, connection.makefile("rb") as stream:
                replies[name] = stream.read().decode()
        failed = [name for name, reply in replies.items() if reply != "ready"]
        for name in failed:
            self.kill(name)
        if failed:
            reason = replies[failed[0]] or f"See {homes[failed[0]] / LOG}."
            raise DatasiteError(f"{failed[0]} did not start. {reason}")

    def _spawn_daemon(self, name: str, home: Path) -> socket.socket:
        if name in self.running:
            raise DatasiteError(f"{name} is already running. Kill it first.")
        connection, child_end = socket.socketpair()
        log = os.open(home / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with child_end, open(log, "wb"):
            descriptors = [child_end.fileno(), self.workers.control.fileno(), log]
            self.running[name] = self._daemon_server.spawn(descriptors)
        connection.sendall(os.fsencode(home))
        connection.shutdown(socket.SHUT_WR)
        return connection

    def kill(self, name: str) -> None:
        if child := self.running.pop(name, None):
            child.stop()

    def close(self) -> None:
        for name in list(self.running):
            self.kill(name)
        self._daemon_server.close()
        self.workers.close()
