"""How often each kind of calibration exceeds its budget, in simulated populations whose true rates are known."""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
from _timing import print_table
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from hf_cbamr import calibrate, cut_scores

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.pools import POOL_WORLDS
from support.staircases import STAIRCASE_WORLDS
from support.worlds import WORLDS

WIDTH = 20
SHIFT = 0.3


def cross_fitted(rows: int, fpr: float, trials: int) -> list[str]:
    """Three Gaussian classes and a logistic regression, whose thresholds come from five folds, as in --cross_fit 5."""
    rng = np.random.default_rng(0)

    def draw(count: int) -> tuple[np.ndarray, np.ndarray]:
        labels = np.arange(count) % 3
        return rng.normal(SHIFT * labels[:, None], size=(count, WIDTH)), labels

    population, truth = draw(60_000)
    rates = []
    for _ in range(trials):
        features, labels = draw(rows)
        logits = cross_val_predict(LogisticRegression(), features, labels, cv=5, method="decision_function")
        calibration = calibrate(labels, cut_scores(logits), fpr, allow_uncertified=True)
        model = LogisticRegression().fit(features, labels)
        grades = calibration.grades(cut_scores(model.decision_function(population)))
        rates.append([np.mean(grades[truth <= cut] > cut) for cut in range(2)])
    return [f"{rows} rows at {fpr:.0%}", f"{np.mean(rates):.2%}", f"{np.mean(np.max(rates, axis=1) > fpr):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--worlds", nargs="+", help="only the populations whose names hold one of these words")
    args = parser.parse_args()
    trials = args.trials
    words = args.worlds
    warnings.simplefilter("ignore")
    table = []
    for name, world in (WORLDS | STAIRCASE_WORLDS | POOL_WORLDS).items():
        if words and not any(word in name for word in words):
            continue
        broken = world.overshoots(trials)
        low, high = stats.binomtest(broken, trials).proportion_ci()
        table.append([name, f"{broken / trials:.1%}", f"{low:.1%} to {high:.1%}"])
    print_table(["Certified at 95%", "Overshoots", "95% interval"], table)
    if words:
        return
    table = [cross_fitted(rows, fpr, trials // 4) for rows, fpr in ((150, 0.01), (600, 0.01), (150, 0.05), (600, 0.05))]
    print_table(["Cross-fitted", "Mean true FPR", "Overshoots"], table)


if __name__ == "__main__":
    main()
