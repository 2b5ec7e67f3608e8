"""Fault injection for a cluster's sites, and jobs whose results show which sites took part."""

import contextlib
import os
import select
import signal
import socket
import threading
import time

import psutil

from datasite import Contribution
from datasite.core.settings import split_address
from datasite.store import rounds
from datasite.store.home import Home
from datasite_proto.v1.site_pb2 import Invite
from researcher import Sites
from researcher.coordinator.connection import Connection
from support.cluster import make_constant_table

FOUR_SITE_TABLES = {site: make_constant_table(site=number) for number, site in enumerate("abcd")}


def digit_job(data):
    """Each site adds a digit of its own, so the sum spells out how often each was counted."""
    return Contribution(sum=10 ** int(data["site"].iloc[0]))


def sleep_job(data, seconds):
    site = int(data["site"].iloc[0])
    time.sleep(seconds[site])
    return Contribution(sum=10**site)


def get_round_attempts(federation, site, study):
    with Home(federation.homes[site]) as home, home.read() as db:
        return rounds.get_history(db, study.id)


def find_workers(federation, site):
    workers = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd().startswith(f"{federation.homes[site]}/"):
                workers.append(process)
    return workers


def has_ended(process):
    try:
        # Its first thread shows as a zombie while the others still hold its files.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def restart_site(federation, site):
    federation.cluster.kill(site)
    federation.cluster.start(site)


@contextlib.contextmanager
def stop_site(federation, site):
    federation.cluster.kill(site)
    try:
        yield
    finally:
        federation.cluster.start(site)


@contextlib.contextmanager
def freeze_site(federation, site):
    """The site keeps its connections, and sends nothing."""
    os.kill(federation.cluster.pid(site), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(federation.cluster.pid(site), signal.SIGCONT)


class StderrCapture:
    """All that has gone to stderr so far."""

    def __init__(self, capsys):
        self._capsys, self._text = capsys, ""

    def __call__(self):
        self._text += self._capsys.readouterr().err
        return self._text


class FaultyProxy:
    """A connection to one site that breaks, `cuts` times, once `after` bytes have gone one way."""

    def __init__(self, address, from_site, after, cuts):
        self._site, self._from_site, self._after = split_address(address), from_site, after
        self.cuts_left = cuts
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self.listener.accept()[0]:
                threading.Thread(target=self._splice, args=[client], daemon=True).start()

    def _splice(self, client):
        byte_count = 0
        with contextlib.suppress(OSError), client, socket.create_connection(self._site) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                byte_count += len(data) * ((source is server) == self._from_site)
                if self.cuts_left and byte_count > self._after:
                    self.cuts_left -= 1
                    return
                (client if source is server else server).sendall(data)


@contextlib.contextmanager
def reopen_through_faulty_proxy(federation, study, site, **faults):
    """Reopen the study, with this site behind a FaultyProxy."""
    direct = federation.sites[site].connection
    proxy, invite = FaultyProxy(direct.invite.address, **faults), Invite()
    invite.CopyFrom(direct.invite)
    invite.address = f"127.0.0.1:{proxy.listener.getsockname()[1]}"
    proxied = Connection(invite, bytes.fromhex(direct.metadata[0][1].split()[1]))
    connections = [
        proxied if name == site else federation.sites[name].connection for name in study.sites
    ]
    with proxy.listener, Sites(connections, federation.cluster.researcher_home) as sites:
        yield sites.study(study.id)
        proxy.listener.shutdown(socket.SHUT_RDWR)
