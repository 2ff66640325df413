"""The recall of nested grades against two simpler rules, and their overshoot, in populations that nobody picked."""

import argparse
import warnings
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from _borrow_first import borrow_first
from _populations import Population, Sample
from _timing import print_table
from scipy import stats

from hf_cbamr import calibrate
from hf_cbamr.metrics import Calibration
from hf_cbamr.metrics.budget import Budget
from hf_cbamr.metrics.risk import share_by_need
from hf_cbamr.metrics.thresholds import set_thresholds

RATES = (0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1)
AMPLE_ERRORS = 5


@dataclass
class Outcome:
    """Of one population. Recall is in points, as the mean over the cuts and the trials."""

    seed: int
    is_ample: bool  # whether every cut allows five errors, in most trials
    is_certified: bool
    recall: dict[str, float]
    overshoots: dict[str, int]  # the trials in which a certified rate is exceeded
    fall: float  # the most that a higher rate costs, while the same cuts are certified

    def lead(self, rule: str) -> float:
        return self.recall[rule] - max(self.recall["chained"], self.recall["borrow first"])


def recall_of(calibration: Calibration, new: Sample) -> float:
    grades = calibration.grades(new.scores)
    return 100 * float(np.mean([np.mean(grades[new.labels > cut] > cut) for cut in range(new.scores.shape[1])]))


def exceeds(calibration: Calibration, new: Sample, fpr: float) -> bool:
    flags = calibration.flags(new.scores)
    return any(
        len(np.unique(new.subjects[(new.labels <= cut) & flags[:, cut]]))
        > fpr * len(np.unique(new.subjects[new.labels <= cut]))
        for cut in np.flatnonzero(calibration.certified)
    )


def largest_fall(by_rate: list[list[Calibration]], new: Sample) -> float:
    """The most recall that a higher rate loses, given each trial's calibrations at rising rates."""
    recalls = np.array([[recall_of(one, new) for one in trial] for trial in by_rate])
    falls = []
    for low, high in combinations(range(recalls.shape[1]), 2):
        certifies_the_same = [(trial[low].certified == trial[high].certified).all() for trial in by_rate]
        falls.append(np.mean(np.where(certifies_the_same, recalls[:, low] - recalls[:, high], 0)))
    return float(max(falls, default=0))


def run(seed: int, trials: int, size: int = 60_000, rates: tuple[float, ...] = RATES) -> Outcome:
    """Calibration subjects are drawn from `size` rows of the population, so that its rates are exact."""
    population = Population.from_seed(seed)
    rng = np.random.default_rng([seed, 1])
    everyone = population.draw(rng, size)
    fpr = population.fpr
    each = population.rows_per_subject
    classes = len(population.shares)

    def sample() -> Sample:
        drawn = rng.integers(len(everyone.labels) // each, size=population.rows // each)
        rows = (drawn[:, None] * each + np.arange(each)).ravel()
        return Sample(everyone.labels[rows], everyone.scores[rows], np.arange(len(drawn)).repeat(each))

    made: dict[str, list[Calibration]] = {"nested": [], "other rows": [], "chained": [], "borrow first": []}
    by_rate = []
    for _ in range(trials):
        labels, scores, subjects = sample()
        other = sample()
        options = {"subjects": subjects, "num_classes": classes}
        made["nested"].append(calibrate(labels, scores, fpr, **options, allow_uncertified=True))
        made["chained"].append(calibrate(labels, scores, fpr, grading="chained", **options, allow_uncertified=True))
        made["borrow first"].append(borrow_first(labels, scores, fpr, subjects))
        made["other rows"].append(
            set_thresholds(
                Budget(fpr, if_short="allow"),
                labels,
                scores,
                other_scores=lambda wanted, most, other=other: other.scores[np.isin(other.labels, wanted)][:most],
                **options,
            )
        )
        by_rate.append([calibrate(labels, scores, rate, **options, allow_uncertified=True) for rate in rates])

    least = [share_by_need(one.negatives, np.full(classes - 1, fpr), 0.05).errors.min() for one in made["chained"]]
    return Outcome(
        seed=seed,
        is_ample=bool(np.median(least) >= AMPLE_ERRORS),
        is_certified=bool(np.mean([one.certified.all() for one in made["nested"]]) > 0.5),
        recall={rule: float(np.mean([recall_of(one, everyone) for one in own])) for rule, own in made.items()},
        overshoots={rule: sum(exceeds(one, everyone, fpr) for one in made[rule]) for rule in ("nested", "other rows")},
        fall=largest_fall(by_rate, everyone),
    )


def report(outcomes: list[Outcome], trials: int) -> None:
    parts = {
        "Every cut allows five errors": [one for one in outcomes if one.is_ample],
        "The others": [one for one in outcomes if not one.is_ample],
        "Those of them that are certified": [one for one in outcomes if not one.is_ample and one.is_certified],
    }
    table = []
    for name, part in parts.items():
        if not part:
            continue
        for rule in ("chained", "borrow first", "nested", "other rows"):
            leads = np.array([one.lead(rule) for one in part])
            shares = [f"{np.mean(leads >= -points):.1%}" for points in (3, 8)]
            worst = f"{leads.min():+.1f} (seed {part[leads.argmin()].seed})"
            table.append([f"{name} ({len(part)})", rule, f"{leads.mean():+.1f}", *shares, worst])
    print_table(["Populations", "Rule", "Mean lead", "Within 3", "Within 8", "Worst"], table)
    for rule in ("nested", "other rows"):
        test = stats.binomtest(sum(one.overshoots[rule] for one in outcomes), trials * len(outcomes))
        print(f"Overshoots, {rule}: {test.statistic:.1%}", "({:.1%} to {:.1%})".format(*test.proportion_ci()))
    falls = {one.seed: round(one.fall, 1) for one in outcomes if one.fall > 2}
    print(
        f"A higher rate costs at most {max(one.fall for one in outcomes):.1f} points, and over 2 at the seeds {falls}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--populations", type=int, default=300)
    parser.add_argument("--first_seed", type=int, default=1000, help="The rule was designed on other seeds than these.")
    parser.add_argument("--trials", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    report([run(args.first_seed + seed, args.trials) for seed in range(args.populations)], args.trials)


if __name__ == "__main__":
    main()
