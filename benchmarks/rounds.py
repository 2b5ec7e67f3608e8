"""Times whole rounds through the public client and real daemons, with every protection on.

    python benchmarks/rounds.py [WORKLOAD ...] [--peer COMMAND] [--turns 3]

A workload is `heart`, SITESxVALUES, or SITESxVALUES/TENSORS. With --peer, the same workloads run
there too, taking turns. The peer's command takes --workload, --sites, --size, --rounds, --shares
and --secure or --plain, and prints the same JSON fields as `measure` returns.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

from datasite import Contribution

WORKLOADS = ["heart", "13x943000", "4x11700000", "50x100000"]
HEART_ROWS, HEART_WIDTHS = (303, 294, 123, 200), (11, 22, 11, 1)
CACHE = {}  # what a worker keeps between rounds


def train(data, params):
    import torch
    from torch import nn

    if not CACHE:
        layers = [m for a, b in pairwise(HEART_WIDTHS) for m in (nn.Linear(a, b), nn.ReLU())]
        CACHE["network"] = nn.Sequential(*layers[:-1])
    network, x = CACHE["network"], torch.from_numpy(data["x"])
    y = (x[:, :4].sum(dim=1, keepdim=True) > 0).float()
    with torch.no_grad():
        for parameter, values in zip(network.parameters(), params, strict=True):
            parameter.copy_(torch.from_numpy(values))
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(5):
        for batch in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(x[batch]), y[batch]).backward()
            optimizer.step()
    return Contribution(mean=[p.detach().numpy() for p in network.parameters()], weight=len(x))


def make_vector(rows, size):
    return np.random.default_rng(rows).random(size, dtype=np.float32) * 2 - 1


def send_vector(data, params):
    rows = len(data["x"])
    if not CACHE:
        CACHE["parts"] = np.array_split(make_vector(rows, sum(map(len, params))), len(params))
    return Contribution(mean=CACHE["parts"], weight=rows)


def parse_workload(workload):
    """Return the sites, values and tensors. Heart has no values: it trains."""
    if workload == "heart":
        return 4, 0, 0
    if not (match := re.fullmatch(r"(\d+)x(\d+)(?:/(\d+))?", workload)):
        sys.exit(f"{workload!r} is no workload.\n\n{__doc__}")
    return int(match[1]), int(match[2]), int(match[3] or 1)


def read_loopback_bytes():
    return int(re.search(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])


def read_memory_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def read_cluster_mib():
    """Every daemon, worker and fork server, with each shared page counted once."""
    import psutil

    processes = psutil.Process().children(recursive=True)
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def measure(workload, rounds, launched):
    import researcher

    sites, size, tensors = parse_workload(workload)
    random = np.random.default_rng(0)
    rows = [100 + 10 * site for site in range(sites)] if size else HEART_ROWS
    data = {f"s{i}": {"x": random.standard_normal((n, 11), np.float32)} for i, n in enumerate(rows)}
    shapes = [shape for a, b in pairwise(HEART_WIDTHS) for shape in ((b, a), (b,))]
    params = [random.uniform(-0.3, 0.3, shape).astype(np.float32) for shape in shapes]
    if size:
        params = np.array_split(np.ones(size, np.float32), tensors)
    with researcher.local_cluster(data, dataset="rows") as cluster:
        connected = time.monotonic()
        study = cluster.sites.submit(
            send_vector if size else train,
            dataset="rows",
            rounds=rounds + 2,  # one stays unused, or the workers would end before they are weighed
            purpose="A benchmark",
            example={"params": params},
        )
        cluster.approve(study)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, samples = read_memory_mib("VmRSS"), []
        for _ in range(rounds + 1):
            params = study.round(params=params).mean
            samples.append((time.monotonic(), read_loopback_bytes()))
        added = read_memory_mib("VmHWM") - before
        cluster_memory = read_cluster_mib()
    seconds, traffic = np.median(np.diff(samples, axis=0), axis=0)
    measurements = {
        "round_s": seconds,
        "loopback_bytes_per_round": traffic,
        "launch_to_connected_s": connected - launched,
        "launch_to_first_result_s": samples[0][0] - launched,
        "coordinator_added_mib": added,
        "cluster_mib": cluster_memory,
    }
    if size:
        exact = sum(n * make_vector(n, size).astype(np.float64) for n in rows) / sum(rows)
        measurements["max_abs_error"] = np.abs(np.concatenate(params) - exact).max()
    return measurements


def iter_commands(workload, rounds, peer):
    yield "Datasite", [sys.executable, __file__, workload, f"--rounds={rounds}", "--launched"]
    sites, size, _ = parse_workload(workload)
    if peer:
        line = [*shlex.split(peer), f"--sites={sites}", f"--rounds={rounds}"]
        line += ["--workload=sum", f"--size={size}"] if size else ["--workload=heart"]
        yield "peer, plain", [*line, "--plain"]
        yield "peer, secure", [*line, "--secure", *["--shares=11"] * (sites > 20)]


def compare(workload, rounds, peer, turns):
    runs = {}
    for _ in range(turns):
        for name, line in iter_commands(workload, rounds, peer):
            line += [str(time.monotonic())] * (name == "Datasite")
            output = subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout
            runs.setdefault(name, []).append(json.loads(output))
    print(f"\n{workload}{'':<{30 - len(workload)}}" + "".join(f"{name:>14}" for name in runs))
    for field in runs["Datasite"][0]:
        cells = [
            statistics.median(run.get(field, np.nan) for run in results)
            for results in runs.values()
        ]
        print(f"  {field:<28}" + "".join(f"{cell:>14.4g}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--peer", default="")
    parser.add_argument("--rounds", type=int, default=10, help="timed, after one that is not")
    parser.add_argument("--turns", type=int, default=3, help="runs of each; the median is shown")
    parser.add_argument("--launched", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for workload in options.workloads:
        if options.launched:  # each run has a process of its own, so that its start is timed
            print(json.dumps(measure(workload, options.rounds, options.launched)))
        else:
            compare(workload, options.rounds, options.peer, options.turns)


if __name__ == "__main__":
    main()
