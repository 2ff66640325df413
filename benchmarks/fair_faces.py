"""Compare the FPR gap between two groups at the shipped thresholds, for runs without and with a fairness penalty.

    python benchmarks/fair_faces.py --baseline plain-0 plain-1 --penalized fair-0 fair-1

Figures are means over each side's runs. Intervals resample the test subjects, the same ones for every run; they hold
the models and thresholds fixed, so each run's own figures follow.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from hf_cbamr.metrics import Calibration, tpr_at_fpr
from hf_cbamr.metrics.intervals import percentile_interval


def read_run(folder: Path) -> tuple[pd.DataFrame, np.ndarray, float]:
    """Return the test rows, their flags at the shipped thresholds, and the TPR at exactly the target FPR."""
    calibration = Calibration.from_dict(json.loads((folder / "ranker.json").read_text())["calibration"])
    rows = pd.read_csv(folder / "test_predictions.csv").sort_values("id")
    scores = rows[[f"cut_{cut}" for cut in range(len(calibration.thresholds))]].to_numpy()
    return rows, calibration.flags(scores), tpr_at_fpr(rows["label"], scores, calibration.fpr).tpr


def measure(flags: np.ndarray, negative: np.ndarray, codes: np.ndarray, draws: np.ndarray) -> dict[str, np.ndarray]:
    """Return each figure for each run. flags is (runs, rows, cuts); draws counts how often each row was drawn."""

    def rate(rows: np.ndarray) -> np.ndarray:
        weights = rows * draws[:, None]
        return np.einsum("rnk,nk->rk", flags, weights) / weights.sum(axis=0)

    gaps = rate(negative & (codes == 1)[:, None]) - rate(negative & (codes == 0)[:, None])
    return {f"FPR gap, cut {cut}": gap for cut, gap in enumerate(gaps.T)} | {
        "Mean absolute FPR gap": np.abs(gaps).mean(axis=1),
        "FPR": rate(negative).mean(axis=1),
        "TPR": rate(~negative).mean(axis=1),
    }


def with_interval(values: np.ndarray) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(*percentile_interval(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, nargs="+", required=True, help="Output folders without the penalty.")
    parser.add_argument("--penalized", type=Path, nargs="+", required=True, help="Output folders with it.")
    parser.add_argument("--group_column", default="gender")
    parser.add_argument("--resamples", type=int, default=1000)
    arguments = parser.parse_args()

    folders = [*arguments.baseline, *arguments.penalized]
    tables, run_flags, matched_tprs = zip(*map(read_run, folders), strict=True)
    rows = tables[0]
    flags = np.array(run_flags, dtype=np.float64)
    if any(table["id"].tolist() != rows["id"].tolist() for table in tables):
        parser.error("The runs have different test rows. Train them with the same data and --split_seed.")
    codes, names = pd.factorize(rows.get(f"group_{arguments.group_column}", pd.Series()), sort=True)
    if len(names) != 2:
        parser.error(f"Expected two groups in the column {arguments.group_column!r}; found {list(names)}.")
    negative = rows["label"].to_numpy()[:, None] <= np.arange(flags.shape[2])
    subjects, unique = pd.factorize(rows["subject"])

    rng = np.random.default_rng(0)
    once = np.ones(len(rows))
    draws = rng.multinomial(len(unique), np.full(len(unique), 1 / len(unique)), size=arguments.resamples)
    samples = [measure(flags, negative, codes, weights) for weights in [once, *draws[:, subjects]]]
    figures = {name: 100 * np.array([sample[name] for sample in samples]) for name in samples[0]}

    def by_side(values: np.ndarray) -> list[np.ndarray]:
        return [side.mean(axis=-1) for side in np.split(values, [len(arguments.baseline)], axis=-1)]

    print(f"Points, with 95% intervals. A gap is {names[1]} minus {names[0]}.\n")
    print("| | Without | With | Change |\n|---|---|---|---|")
    for name, values in figures.items():
        before, after = by_side(values)
        print(f"| {name} | {with_interval(before)} | {with_interval(after)} | {with_interval(after - before)} |")

    before, after = by_side(figures["Mean absolute FPR gap"])
    print(f"\nMean absolute gap, with over without: {with_interval(after / before)}")
    # An absolute gap is never zero on a finite sample. Shuffled groups show what a perfectly fair model would get.
    shuffled = [measure(flags, negative, rng.permutation(codes), once)["Mean absolute FPR gap"] for _ in range(200)]
    print("With shuffled groups: {:.2f} without, {:.2f} with".format(*by_side(100 * np.mean(shuffled, axis=0))))

    print("\n| Run | Mean absolute FPR gap | FPR | TPR | TPR at exactly the target FPR |\n|---|---|---|---|---|")
    for run, folder in enumerate(folders):
        own = [figures[name][0, run] for name in ("Mean absolute FPR gap", "FPR", "TPR")] + [100 * matched_tprs[run]]
        print(f"| {folder.name} | " + " | ".join(f"{value:.2f}" for value in own) + " |")


if __name__ == "__main__":
    main()
