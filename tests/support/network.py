"""An in-process relay and real site daemons, all on loopback."""

import asyncio
import contextlib
import socket

import researcher
from datasite.cluster import homes
from datasite.cluster.daemons import LOG, DaemonGroup
from datasite.core.settings import split_address
from datasite.data.sources.options import ReadOptions
from datasite.services import decisions, invites
from datasite.store.home import Home, find_free_address
from datasite.transport.relay.server import Relay
from researcher.coordinator import event_loop
from support.cluster import make_constant_table, wait_until


def connect(address):
    return socket.create_connection(split_address(address), 30)


def is_listening(address):
    with contextlib.suppress(ConnectionRefusedError), connect(address):
        return True
    return False


def run_in_background(coroutine):
    """Start `coroutine`, and return a function that cancels it."""

    async def start():
        return asyncio.create_task(coroutine)

    async def stop():
        task.cancel()
        await asyncio.wait([task])

    task = event_loop.run_blocking(start())
    return lambda: event_loop.run_blocking(stop())


class RunningRelay:
    def __init__(self, max_connections=200, allowed=()):
        self.address = find_free_address()
        self._limits = max_connections, allowed
        self.start()

    def start(self):
        self.close = run_in_background(Relay([self.address], *self._limits).serve(self.address))
        wait_until(lambda: is_listening(self.address))


class StandaloneSites:
    """Sites a, b and c, each with 12 rows. Those in `relayed` connect through the relay."""

    def __init__(self, directory, relayed):
        self.relay, self.daemons = RunningRelay(), DaemonGroup()
        for name in relayed:
            Home.create(directory / name, name, relay=self.relay.address).database.close()
        tables = {name: make_constant_table(x=1) for name in "abc"}
        self.homes = homes.create_homes(directory, tables, "rows", ReadOptions((), ()))
        self.daemons.start(self.homes)
        wait_until(lambda: all("Connected to the relay" in self.log(name) for name in relayed))

    def log(self, name):
        return (self.homes[name] / LOG).read_text()

    def restart(self, name):
        self.daemons.kill(name)
        connection_count = self.log(name).count("Connected to the relay")
        self.daemons.start({name: self.homes[name]})
        wait_until(
            lambda: (
                not connection_count
                or self.log(name).count("Connected to the relay") > connection_count
            )
        )

    def invite(self, name, who="ada"):
        with Home(self.homes[name]) as home:
            return invites.create_invite(home, who)

    def join(self, directory, names="abc"):
        for name in names:
            researcher.join(self.invite(name), directory)
        return researcher.connect(directory)

    def approved(self, sites, job, **options):
        study = sites.submit(job, dataset="rows", purpose="A test", **options)
        for path in self.homes.values():
            with Home(path) as home:
                decisions.approve_request(home, study.id)
        return study

    def close(self):
        self.daemons.close()
        self.relay.close()
