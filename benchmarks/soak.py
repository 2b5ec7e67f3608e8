"""Kills daemons, workers and the coordinator at random moments of a Training study.

    python benchmarks/soak.py [--kills 100] [--seed 0]

It fails unless the model equals an undisturbed run's, every record verifies, and no mask was used
twice. A share begins with a check word that is always 1, so its first 32 bytes show the mask
itself. Those are noted as they arrive, with the study key and round number that they belong to.
"""

import argparse
import contextlib
import json
import os
import random
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil

import researcher
import researcher.client.sites
from datasite.store import audit_log
from datasite.store.home import Home
from datasite.worker.forkserver import ForkServer
from datasite_proto.v1.site_pb2 import FromCoordinator
from researcher import MLP, Training
from researcher.coordinator import readiness
from researcher.coordinator.streams import RoundStream

TOLERANCE = 1e-6
ROUNDS_PER_KILL = 4
STUCK_SECONDS = 120


def make_patients(site, count):
    draw = np.random.default_rng(site)
    rows = pd.DataFrame(draw.normal(site / 4, 1, (count, 6)), columns=[*"uvwxyz"])
    return rows.assign(ill=(draw.logistic(size=count) < rows["u"] - rows["v"] * rows["w"]) * 1)


def make_tables():
    return {name: make_patients(index, 80 + 40 * index) for index, name in enumerate("abc")}


def make_recording_stream(notes):
    """Return a stream class that records the messages that it carries."""

    class RecordingStream(RoundStream):
        def note(self, **details):
            os.write(notes, json.dumps({"site": self._connection.name, **details}).encode() + b"\n")

        async def _send(self, data):
            message = FromCoordinator.FromString(data)
            if message.HasField("go"):
                self.number, self.sum = message.go.number, 1
                self.note(go=self.number)
            elif message.HasField("bounds"):
                self.sum = 2
            await super()._send(data)

        async def _receive(self, part):
            received = await super()._receive(part)
            if part == "ready":
                self.key = received.key.key.hex()
            elif self.sum:
                self.note(key=self.key, number=self.number, sum=self.sum, mask=received[:32].hex())
                self.sum = 0
            return received

    return RecordingStream


def main(descriptors):
    """The coordinator process: reopen the study, run it, and report the outcome."""
    link, notes = socket.socket(fileno=descriptors[0]), descriptors[1]
    home, study = json.loads(link.makefile().readline())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    readiness.RoundStream = make_recording_stream(notes)
    try:
        researcher.connect(home).study(study).run(progress=False)
        link.sendall(b"finished")
    except BaseException as error:
        link.sendall(f"{type(error).__name__}: {error}".encode())


class Coordinator:
    def __init__(self, home, study, notes):
        with mock.patch.dict(
            os.environ,
            PYTHONPATH=os.pathsep.join(
                [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
            ),
        ):
            self.server = ForkServer(Path(__file__).stem)
        self.task, self.notes, self.gave_up = json.dumps([str(home), study.id]), notes, 0
        self.start()

    def start(self):
        self.connection, child_end = socket.socketpair()
        with child_end:
            self.child = self.server.spawn([child_end.fileno(), self.notes.fileno()])
        self.connection.sendall(self.task.encode() + b"\n")

    def restart(self):
        self.child.stop()
        self.connection.close()
        self.start()

    def has_finished(self):
        with contextlib.suppress(BlockingIOError):
            outcome = self.connection.recv(10_000, socket.MSG_DONTWAIT).decode()
            if outcome == "finished":
                return True
            # It stops on purpose when one round's worker is killed three times.
            assert "the job's process was killed" in outcome, f"The coordinator ended: {outcome}"
            self.gave_up += 1
            self.restart()
        return False

    def close(self):
        self.child.stop()
        self.connection.close()
        self.server.close()


def find_workers(cluster, excluded_pids):
    """Return the cluster's workers, except `excluded_pids`."""
    received = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            homes = Path(process.cwd()).parents
            if process.pid not in excluded_pids and any(h in homes for h in cluster.homes.values()):
                received.append(process)
    return received


def wait_until(condition):
    deadline = time.monotonic() + STUCK_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "The study is stuck."
        time.sleep(0.002)


def run_with_faults(cluster, study, kills, seed, round_seconds):
    """Run the study while killing processes. Return the kill counts and the recorded messages."""
    draw, killed = random.Random(seed), Counter()
    earlier = {process.pid for process in find_workers(cluster, ())}
    victims = [("daemon", "worker", "coordinator")[n % 3] for n in range(kills)]
    draw.shuffle(victims)
    with (
        tempfile.TemporaryFile("a+") as notes,
        contextlib.closing(Coordinator(cluster.researcher_home, study, notes)) as coordinator,
    ):

        def has_progressed(size):
            assert not coordinator.has_finished(), "The study ended before the last kill."
            return os.fstat(notes.fileno()).st_size > size

        for victim in victims:
            # One kill in four comes while the study still recovers from the last.
            if draw.random() < 0.75 or not killed:
                wait_until(lambda size=os.fstat(notes.fileno()).st_size: has_progressed(size))  # noqa: B008
            time.sleep(draw.uniform(0, 2 * round_seconds))
            site, pause = draw.choice(study.sites), draw.uniform(0, 0.3)
            if victim == "daemon":
                cluster.kill(site)
                time.sleep(pause)
                cluster.start(site)
            elif victim == "coordinator":
                coordinator.restart()
            else:
                wait_until(
                    lambda choice=pause: (
                        has_progressed(-1) and kill_one(find_workers(cluster, earlier), choice)
                    )
                )
            killed[victim] += 1
        wait_until(coordinator.has_finished)
        notes.seek(0)
        return {**killed, "run again by hand": coordinator.gave_up}, [*map(json.loads, notes)]


def kill_one(processes, choice):
    with contextlib.suppress(ZeroDivisionError, psutil.NoSuchProcess):
        processes[int(choice * 1e6) % len(processes)].kill()
        return True
    return False


def audit_shares(cluster, study, wire):
    """Check the shares that arrived against each other, and against each site's audit log."""
    shares = [note for note in wire if "mask" in note]
    assert {share["sum"] for share in shares} == {1, 2}, "The model is too small for a second sum."
    uses = {(share["key"], share["number"], share["sum"]) for share in shares}
    masks = {share["mask"] for share in shares}
    assert len(shares) == len(uses) == len(masks), "A mask was used twice."
    attempts = {}
    for site in study.sites:
        with Home(cluster.homes[site]) as home, home.read() as db:
            audit_log.verify_chain(db)
            started = [
                e["details"] for e in audit_log.iter_entries(db) if e["event"] == "round started"
            ]
        numbers = [entry["number"] for entry in started if entry["request"] == study.id]
        assert numbers == sorted(set(numbers)), f"{site} started a round number twice."
        sent = {share["number"] for share in shares if share["site"] == site}
        assert sent <= set(numbers), f"{site} sent a share that its record lacks."
        attempts[site] = len(numbers) - study.status()[site].rounds
    keys = len({share["key"] for share in shares})
    return {
        "shares": len(shares),
        "masks": len(masks),
        "study keys": keys,
        "retries spent": attempts,
    }


def run_soak_test(cluster, dataset, kills, seed):
    rounds = ROUNDS_PER_KILL * kills + 10
    plan = Training("ill", model=MLP((96, 64)), rounds=rounds, epochs=1, seed=seed)
    baseline, disrupted = (
        cluster.sites.only(*"abc").submit(plan, dataset=dataset, purpose="A soak", retries=retries)
        for retries in (0, min(3 * kills, 1000))
    )
    cluster.approve(baseline)
    cluster.approve(disrupted)
    times = []
    expected = baseline.run(progress=False, callback=lambda _: times.append(time.monotonic()))
    started = time.monotonic()
    killed, wire = run_with_faults(
        cluster, disrupted, kills, seed, float(np.quantile(np.diff(times), 0.25))
    )
    seconds = round(time.monotonic() - started)
    received = disrupted.run(progress=False)  # from its checkpoint
    weights = [result.model.network.state_dict().values() for result in (expected, received)]
    difference = max(float((a - b).abs().max()) for a, b in zip(*weights, strict=True))
    assert difference <= TOLERANCE, f"The models differ by {difference}."
    measurements = {
        "rounds": rounds,
        "seconds": seconds,
        "kills": killed,
        "largest difference": difference,
    }
    return measurements | audit_shares(cluster, disrupted, wire)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with researcher.local_cluster(make_tables(), "patients") as local:
        print(json.dumps(run_soak_test(local, "patients", options.kills, options.seed), indent=2))
