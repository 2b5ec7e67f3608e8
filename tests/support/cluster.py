"""Drives a local cluster as its owners, as a researcher, and as a modified client."""

import asyncio
import contextlib
import functools
import importlib
import io
import itertools
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import grpc
import pandas as pd
import pytest

from datasite.cli import terminal
from datasite.data import frames
from datasite.data.dataset import prepare_dataset
from datasite.services import imports
from datasite.store.home import SETTINGS, Home
from datasite_proto.v1 import site_pb2 as pb
from researcher.coordinator import event_loop

_NUMBERS = itertools.count()


def run_command(program, *arguments, ok=True, input="", **options):
    """Run `datasite` or `researcher` as a user would. No outcome may show a traceback."""
    line = [Path(sys.executable).with_name(program), *map(str, arguments)]
    completed = subprocess.run(
        line, capture_output=True, text=True, input=input, timeout=120, **options
    )
    assert "Traceback" not in completed.stderr, completed.stderr
    assert (completed.returncode == 0) == ok, completed.stdout + completed.stderr
    return completed


def run_in_process(program, *arguments, ok=True, input=""):
    """Like `run_command`, but in this process, which saves the second that imports take."""
    line, out, err = [program, *map(str, arguments)], io.StringIO(), io.StringIO()
    streams = {"stdin": io.StringIO(input), "stdout": out, "stderr": err}
    with (
        mock.patch.multiple(sys, argv=line, excepthook=sys.excepthook, **streams),
        pytest.raises(SystemExit) as exit_info,
    ):
        terminal.run_app(_get_application(program))
    completed = subprocess.CompletedProcess(
        line, exit_info.value.code or 0, out.getvalue(), err.getvalue()
    )
    assert (completed.returncode == 0) == ok, completed
    return completed


@functools.cache
def _get_application(program):
    with mock.patch.object(terminal, "run_app") as run:
        importlib.import_module(f"{program}.cli").main()
    return run.call_args.args[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def make_constant_table(count=12, **columns):
    """A table whose every row is alike."""
    return pd.DataFrame({name: [value] * count for name, value in columns.items()})


class ClusterFixture:
    def __init__(self, cluster):
        self.cluster, self.sites, self.homes = cluster, cluster.sites, cluster.homes

    def owner(self, site, *arguments, **options):
        return run_command("datasite", *arguments, "--home", self.homes[site], **options)

    def add(self, tables=None, name=None, person=""):
        """Give sites a dataset, by default 12 rows of their `site` number. Return its name."""
        name = name or f"data{next(_NUMBERS)}"
        tables = tables or {
            site: make_constant_table(site=number) for number, site in enumerate("abc")
        }
        for site, data in tables.items():
            table = (
                frames.arrays_to_table(data)
                if isinstance(data, dict)
                else frames.frame_to_table(data)
            )
            with Home(self.homes[site]) as home:
                prepared = prepare_dataset(table, None, person, home.settings.small_count)
                imports.add_dataset(home, name, prepared, table, None)
        return name

    def submit(self, job, tables=None, *, person="", **options):
        """Submit a job on a new dataset, to the sites that have it (a, b and c by default)."""
        dataset = self.add(tables, person=person)
        sites = self.sites.only(*(tables or "abc"))
        return sites.submit(job, dataset=dataset, **{"purpose": "A test", **options})

    def approved(self, job, tables=None, **options):
        study = self.submit(job, tables, **options)
        self.cluster.approve(study)
        return study

    def history(self, site, study):
        """The rounds as the owner sees them."""
        home = self.homes[site]
        completed = run_in_process(
            "datasite", "requests", "output", study.id, "--json", "--home", home
        )
        return json.loads(completed.stdout)

    @contextlib.contextmanager
    def settings(self, sites, **changes):
        before = {(path := self.homes[site] / SETTINGS): path.read_text() for site in sites}
        try:
            for path, text in before.items():
                for name, value in changes.items():
                    text = re.sub(f"(?m)^{name} = .*", f"{name} = {json.dumps(value)}", text)
                path.write_text(text)
            yield
        finally:
            for path, text in before.items():
                path.write_text(text)

    def call(self, site, method, message, metadata=None):
        """Make one raw gRPC call, and return its replies. A refusal is a grpc.RpcError."""
        connection = self.sites[site].connection

        async def work():
            payload = iter([message]) if method == "Round" else message
            identity = connection.metadata if metadata is None else metadata
            call = getattr(connection.stub, method)(payload, metadata=identity, timeout=60)
            return [reply async for reply in call] if hasattr(call, "read") else [await call]

        for _ in range(10):
            try:
                return event_loop.run_blocking(work())
            except grpc.RpcError as error:
                # A refusal that overtakes the message makes gRPC report its own failed write.
                if error.details() != "Internal error from Core":
                    raise
        return event_loop.run_blocking(work())

    def open_round(self, site, study, step=0, ranged=()):
        return RawRound(self.sites[site].connection, pb.Open(id=study.id, step=step, ranged=ranged))


class RawRound:
    """A round with one site, message by message, with none of the client's own checks."""

    def __init__(self, connection, opening):
        async def start():
            return connection.stub.Round(metadata=connection.metadata, timeout=60)

        self._call = event_loop.run_blocking(start())
        self.send(open=opening)
        self.ready = self.receive().ready

    def send(self, **part):
        async def work():
            with contextlib.suppress(
                grpc.RpcError, asyncio.InvalidStateError
            ):  # the next read says why
                await self._call.write(pb.FromCoordinator(**part))

        event_loop.run_blocking(work())

    def receive(self):
        return event_loop.run_blocking(self._call.read())

    def close(self):
        async def work():
            self._call.cancel()

        event_loop.run_blocking(work())
