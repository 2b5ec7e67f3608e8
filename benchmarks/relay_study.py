"""Times a study whose sites refuse inbound connections, through a relay, over slow lossy links.

    sudo python benchmarks/relay_study.py [--values N ...] [--delay-ms 50] [--loss 0.01]

It needs Linux, root, `ip` and `nft`. Each site gets a network namespace, and the relay and the
researcher share another, so no packet leaves them. A site's link is a pair of TUN devices, between
which this script delays and drops IP packets in both directions: not every kernel has netem.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import random
import select
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

from datasite import Contribution

RELAY_HOST = "10.77.0.1"
RELAY = f"{RELAY_HOST}:7444"
DATASITE = [sys.executable, "-m", "datasite"]
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
FIREWALL = """table inet site { chain inbound {
    type filter hook input priority 0
    tcp flags & (syn | ack) == syn reject with tcp reset
    meta l4proto udp drop
}; }"""
LISTENER = "import socket; s = socket.create_server(('', 7443)); print(flush=True); input()"


def shift_job(data, params):
    return Contribution(mean=params + np.float32(data["x"].mean()), weight=len(data))


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def enter_namespace(namespace, *command):
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def tun(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_WITHOUT_HEADER))
    return device


def create_link(number, namespace, host):
    """Return the two ends of a link between this namespace and a site's."""
    near, far = f"near{number}", f"far{number}"
    ends = tun(near), tun(far)
    ip("link", "set", far, "netns", namespace)
    for index, device, own, peer in (
        ([], near, RELAY_HOST, host),
        (["-n", namespace], far, host, RELAY_HOST),
    ):
        ip(*index, "address", "add", own, "peer", peer, "dev", device)
        ip(*index, "link", "set", device, "txqueuelen", "10000", "up")
    return ends


def forward(links, delay, loss, counts):
    other_end = {a: b for ends in links for a, b in (ends, ends[::-1])}
    probability, queue = random.Random(0), deque()
    while True:
        wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
        for end in select.select(list(other_end), [], [], wait)[0]:
            packet, lost = os.read(end, 2048), probability.random() < loss
            counts[lost] += 1
            if not lost:
                queue.append((time.monotonic() + delay, other_end[end], packet))
        while queue and queue[0][0] <= time.monotonic():
            os.write(*queue.popleft()[1:])


def close_inbound(namespace, host):
    """Raise the firewall, and see it refuse a port that answered before. Return the round trip."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        enter_namespace(namespace, sys.executable, "-c", LISTENER), **pipes
    ) as listener:
        listener.stdout.readline()
        round_trips = []
        for _ in range(3):
            start = time.monotonic()
            socket.create_connection((host, 7443), 20).close()
            round_trips.append(time.monotonic() - start)
        subprocess.run(
            enter_namespace(namespace, "nft", "-f", "-"), input=FIREWALL.encode(), check=True
        )
        with contextlib.suppress(ConnectionRefusedError):
            socket.create_connection((host, 7443), 20).close()
            sys.exit(f"{namespace} still accepts connections.")
        listener.communicate(b"\n")
    return min(round_trips)


@contextlib.contextmanager
def running(command, until):
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            output = ""
            while until not in output:
                if not (line := process.stderr.readline()):
                    sys.exit(output)
                output += line
            yield
        finally:
            process.terminate()


def measure(options, namespaces, directory, stack):
    hosts = [f"10.77.1.{number + 1}" for number in range(len(namespaces))]
    ip("link", "set", "lo", "up")
    links = list(map(create_link, range(len(hosts)), namespaces, hosts, strict=True))
    counts = multiprocessing.RawArray("q", 2)
    network = multiprocessing.get_context("fork").Process(
        target=forward, args=(links, options.delay_ms / 1000, options.loss, counts)
    )
    network.start()
    stack.callback(network.terminate)
    round_trip = statistics.median(map(close_inbound, namespaces, hosts, strict=True))
    print(f"{len(hosts)} sites refuse inbound connections. Round trip: {round_trip * 1e3:.0f} ms.")

    import pandas as pd

    import researcher
    from datasite.cluster.homes import create_homes
    from datasite.data.sources.options import ReadOptions
    from datasite.services import decisions, invites
    from datasite.store.home import Home

    rows = {f"site{n}": pd.DataFrame({"x": [n / 8] * (20 + n)}) for n in range(len(hosts))}
    step = pd.concat(rows.values())["x"].mean()
    paths = create_homes(
        directory / "sites", rows, "rows", ReadOptions((), ()), rules={"relay": RELAY}
    )
    homes = [stack.enter_context(Home(path)) for path in paths.values()]
    stack.enter_context(running([*DATASITE, "relay", "--address", RELAY], "Relaying"))
    for namespace, home in zip(namespaces, homes, strict=True):
        serve = enter_namespace(namespace, *DATASITE, "serve", "--home", home.path)
        stack.enter_context(running(serve, "Connected to the relay"))
        researcher.join(invites.create_invite(home, "researcher"), directory / "researcher")
    sites = stack.enter_context(researcher.connect(directory / "researcher"))
    print(f"{'values':>10}{'median s':>12}{'mean s':>12}{'slowest s':>12}{'error':>12}")
    for values in options.values:
        params, marks = np.zeros(values, np.float32), []
        submit_options = {
            "dataset": "rows",
            "purpose": "A benchmark",
            "example": {"params": params},
        }
        study = sites.submit(shift_job, rounds=options.rounds + 1, **submit_options)
        for home in homes:
            decisions.approve_request(home, study.id)
        for _ in range(options.rounds + 1):
            params = study.round(params=params).mean
            marks.append(time.monotonic())
        seconds, error = np.diff(marks), np.abs(params / (step * len(marks)) - 1).max()
        cells = "".join(f"{of(seconds):>12.2f}" for of in (np.median, np.mean, np.max))
        print(f"{values:>10,}{cells}{error:>12.1e}", flush=True)
        if error > 1e-5:
            sys.exit("The result differs from the pooled rows'.")
    print(f"The links dropped {counts[1]:,} of {sum(counts):,} packets.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--values", type=int, nargs="+", default=[529, 100_000], help="a model's")
    parser.add_argument("--rounds", type=int, default=20, help="timed, after one that is not")
    parser.add_argument("--delay-ms", type=float, default=50, help="in each direction")
    parser.add_argument("--loss", type=float, default=0.01, help="in each direction")
    parser.add_argument("--namespaces", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        sys.exit("Run this as root, with iproute2 and nftables installed.")
    with contextlib.ExitStack() as stack:
        if options.namespaces:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return measure(options, options.namespaces, directory, stack)
        hub, *sites = [f"datasite-{os.getpid()}-{n}" for n in range(options.sites + 1)]
        for namespace in (hub, *sites):
            ip("netns", "add", namespace)
            stack.callback(ip, "netns", "delete", namespace)
        again = enter_namespace(hub, sys.executable, *sys.argv, "--namespaces", *sites)
        unproxied = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        return subprocess.run(again, env=unproxied).returncode


if __name__ == "__main__":
    sys.exit(main())
