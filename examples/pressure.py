"""Posture in bed from pressure maps, with each of 13 subjects on a device of their own.

    python examples/pressure.py --data FOLDER [--quick]

FOLDER holds experiment I of "A Pressure Map Dataset for In-bed Posture Classification", by
M. Baran Pouyan, J. Birjandtalab, M. Heydarzadeh, M. Nourani and S. Ostadabbas (IEEE BHI 2017),
from https://physionet.org/content/pmd/1.0.0/ under the Open Data Commons Attribution License:
folders S1 to S13 of text files, or S1.npz to S13.npz with `frames`, `recording` and `frame_index`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import researcher

SUBJECTS = [f"S{number}" for number in range(1, 14)]
UNSEEN = [SUBJECTS[0:3], SUBJECTS[5:8], SUBJECTS[10:13]]
POSTURES = dict.fromkeys(range(1, 18), "supine")
POSTURES |= dict.fromkeys([3, 6, 7, 14], "left") | dict.fromkeys([2, 4, 5, 13], "right")


def read_subject(directory, subject):
    """Drop each recording's first two frames, which are spoiled, and keep to the sensor's range."""
    if (path := directory / f"{subject}.npz").is_file():
        with np.load(path) as file:
            valid_frames = file["frame_index"] >= 2
            frames, recording = file["frames"][valid_frames], file["recording"][valid_frames]
    elif (directory / subject).is_dir():
        parts = [np.loadtxt(directory / subject / f"{n}.txt", np.uint16)[2:] for n in POSTURES]
        frames = np.concatenate(parts).reshape(-1, 64, 32)
        recording = np.repeat(list(POSTURES), [len(part) for part in parts])
    else:
        sys.exit(f"{directory} lacks {subject}.\n\n{__doc__}")
    return {"frame": frames.clip(max=1000), "posture": np.array([POSTURES[n] for n in recording])}


def plan(seed, rounds, **options):
    return researcher.Training(
        "posture",
        model=researcher.CNN(channels=(6, 18), hidden=(392, 98)),
        rounds=rounds,
        epochs=3 / rounds,
        seed=seed,
        **options,
    )


def run(cluster, subjects, plan):
    study = cluster.sites.only(*subjects).submit(plan, dataset="mat", purpose="Tell posture in bed")
    cluster.approve(study)
    return study.run()


def get_accuracies(result):
    matrices = {name: table.to_numpy() for name, table in result.site_confusions.items()}
    return {name: matrix.trace() / matrix.sum() for name, matrix in matrices.items()}


def plot_results(data, seen, unseen):
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    *mats, bars = figure.subplots(1, 4, width_ratios=[1, 1, 1, 5])
    for mat, posture in zip(mats, ["supine", "left", "right"], strict=True):
        mat.imshow(data["frame"][data["posture"] == posture][10], cmap="magma")
        mat.set(title=posture, xticks=[], yticks=[])
    bars.plot(list(seen), list(seen.values()), "o", label="Held-out frames of a known subject")
    bars.plot(list(unseen), list(unseen.values()), "x", label="All frames of an unseen subject")
    bars.set(title="Accuracy by subject")
    bars.grid(alpha=0.3)
    figure.legend(loc="outside lower right", ncols=2)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("pressure.png"))
    parser.add_argument("--quick", action="store_true", help="3 rounds, and one unseen triple")
    options = parser.parse_args()
    rounds, triples = (3, UNSEEN[:1]) if options.quick else (30, UNSEEN)
    data = {subject: read_subject(options.data, subject) for subject in SUBJECTS}
    print("Each subject agrees to show their own confusion matrix, small counts and all.")
    owners = {"small_count": 0}

    with researcher.local_cluster(data, "mat", settings=owners) as cluster:
        result = run(cluster, SUBJECTS, plan(options.seed, rounds, test_share=0.2, per_site=True))
    seen, unseen = get_accuracies(result), {}
    print(f"A fifth of each subject's frames: mean accuracy {np.mean([*seen.values()]):.3f}")

    for triple in triples:
        # A dataset's first study fixes its partners, so each new split takes new sites.
        with researcher.local_cluster(data, "mat", settings=owners) as cluster:
            others = [subject for subject in SUBJECTS if subject not in triple]
            model = run(cluster, others, plan(options.seed, rounds, test_share=0)).model
            scores = get_accuracies(
                run(cluster, triple, researcher.Evaluation(model, per_site=True))
            )
        print(f"Unseen {', '.join(triple)}: mean accuracy {np.mean([*scores.values()]):.3f}")
        unseen |= scores
    print(f"Mean of the unseen subjects: {np.mean([*unseen.values()]):.3f}")
    plot_results(data["S1"], seen, unseen).savefig(options.plot, dpi=130)
    print(f"Plot: {options.plot}")


if __name__ == "__main__":
    main()
