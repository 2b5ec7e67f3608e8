"""Heart disease at four hospitals, with no code to review: describe, regress, train and report.

python examples/heart_plans.py --data DIRECTORY [--quick]
"""

from pathlib import Path

import heart_data
import pandas as pd

import researcher


def main():
    parser = heart_data.create_parser(__doc__, seeds=10)
    parser.add_argument("--report", type=Path, default=Path("heart.html"))
    options = parser.parse_args()
    files = heart_data.find_files(options.data)
    tables = {name: heart_data.read_with_diagnosis(path) for name, path in files.items()}
    # By default a hospital withholds its own counts if any count in them is under 10.
    print("For this example each owner sets small_count = 0, and so shows even small counts.\n")
    with researcher.local_cluster(tables, "heart", settings={"small_count": 0}) as cluster:

        def run(plan, purpose):
            study = cluster.sites.submit(plan, dataset="heart", purpose=purpose)
            cluster.approve(study)
            return study.run()

        columns = ["age", "thalach", "oldpeak"]
        print(run(researcher.Describe(columns, by="disease"), "Compare the two groups"), "\n")
        factors = researcher.Regression("disease", [*columns, "sex", "cp"], categorical=["cp"])
        print(run(factors, "Estimate risk factors"), "\n")
        seed_count, length = (1, {"rounds": 5}) if options.quick else (options.seeds, {})
        plans = [
            researcher.Training("disease", seed=seed, per_site=True, **length)
            for seed in range(seed_count)
        ]
        results = [run(plan, "Predict heart disease") for plan in plans]
    scores = pd.DataFrame([result.metrics for result in results]).rename_axis("seed")
    scores.loc["mean"] = scores.mean()
    print(f"\n{scores[['auroc', 'mcc', 'accuracy']].round(3)}")
    print(f"\nThe first seed, with each hospital's curves: {results[0].report(options.report)}")


if __name__ == "__main__":
    main()
