"""Watches a daemon's memory, threads and open files over one long study, then over many short ones.

    python benchmarks/endurance.py [--rounds 5000] [--studies 200]

Of the short studies, one in five fails in its job and one in five is withdrawn half done. It fails
if the second half of either part added more than the allowances below.
"""

import argparse
import sys
import time

import numpy as np
import psutil

import researcher
from datasite import Contribution

SIZE = 20_000  # enough for both of a round's sums
GROWTH_LIMITS = {
    "MiB": 3,
    "threads": 2,
    "files": 4,
}  # pools of threads and connections fill up slowly
CLEANUP_SECONDS = 3  # for the daemon to release the last study's resources


def job(data, params):
    assert params[0] >= 0
    return Contribution(mean=params + 1, weight=len(data["x"]), sum={"rows": len(data["x"])})


def measure_resources(process):
    memory = round(process.memory_info().rss / 2**20, 1)
    return {"MiB": memory, "threads": process.num_threads(), "files": process.num_fds()}


def measure_growth(title, steps, daemon, work, wait_for_cleanup=0):
    """Do the work `steps` times. Return what grew past its limit in the second half."""
    samples, started = [], time.monotonic()
    for step in range(1, steps + 1):
        work(step)
        if step % max(1, steps // 10) == 0:
            time.sleep(wait_for_cleanup)
            samples.append(measure_resources(daemon))
            coordinator = measure_resources(psutil.Process())
            elapsed = time.monotonic() - started
            print(
                f"{step:>6} {title}, {elapsed:4.0f} s: daemon {samples[-1]}, "
                f"coordinator {coordinator}",
                flush=True,
            )
    half = samples[(len(samples) - 1) // 2]
    return [
        f"{n} over {title}"
        for n, headroom in GROWTH_LIMITS.items()
        if samples[-1][n] - half[n] > headroom
    ]


def run_endurance_test(cluster, rounds, studies):
    params = np.zeros(SIZE, np.float32)
    daemon = psutil.Process(cluster.pid("a"))

    def submit_approved(rounds):
        submit_options = {"purpose": "Endurance", "rounds": rounds, "example": {"params": params}}
        study = cluster.sites.submit(job, dataset="rows", **submit_options)
        cluster.approve(study)
        return study

    def run_short_study(number):
        study = submit_approved(2)
        study.round(params=params)
        if number % 5 == 1:
            try:
                study.round(params=params - 1)
            except researcher.StudyError:
                pass
            else:
                raise AssertionError("The job should have failed.")
        if number % 5 == 2:
            study.withdraw()
        else:
            study.round(params=params)

    long = submit_approved(rounds)
    exceeded = measure_growth("rounds", rounds, daemon, lambda _: long.round(params=params))
    return exceeded + measure_growth("studies", studies, daemon, run_short_study, CLEANUP_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--studies", type=int, default=200)
    options = parser.parse_args()
    with researcher.local_cluster({name: {"x": np.arange(50)} for name in "abc"}, "rows") as local:
        exceeded = run_endurance_test(local, options.rounds, options.studies)
    sys.exit(f"These grew: {', '.join(exceeded)}." if exceeded else 0)
