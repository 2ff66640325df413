"""Pools from simulated populations whose true rates are known, labelled from the top as `select` does it."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from hf_cbamr.metrics.from_the_top import NOT_ASKED, SAMPLE_SIZE, SKIPPED, PoolBudget, descend, merge_wanted

POPULATION = 50_000


@dataclass(frozen=True)
class PoolWorld:
    """Subjects of `rows` rows each. With `trains`, a model first learns from rows that an earlier one chose."""

    shares: tuple = (0.95, 0.05)
    fpr: float = 0.02
    rows: int = 1
    step: float = 0.0
    skipped: float = 0.0
    max_labels: float = math.inf
    trains: bool = False

    def population(self, rng):
        """Labels of shape (subjects, rows), and features that a subject's rows partly share."""
        labels = rng.choice(len(self.shares), (POPULATION, self.rows), p=self.shares)
        noise = 0.6 * rng.normal(size=(POPULATION, 1, 4)) + 0.8 * rng.normal(size=(*labels.shape, 4))
        return labels, noise + labels[..., None]

    def weights(self, labels, features, rng):
        """A direction for each cut. The rows that teach it are drawn apart from the pool."""
        if not self.trains:
            return 0.5 + 0.2 * rng.normal(size=(4, len(self.shares) - 1))
        first, candidates = rng.integers(POPULATION, size=60), rng.integers(POPULATION, size=1000)

        def fit(subjects):
            x, y = features[subjects, 0], labels[subjects, 0]
            return np.linalg.lstsq(x - x.mean(axis=0), y - y.mean())[0][:, None] + 1e-3

        return fit(np.r_[first, candidates[np.argsort(-features[candidates, 0] @ fit(first)[:, 0])[:100]]])

    def certify(self, labels, scores, rng):
        """The calibration, the labels that were asked for, and the rounds."""
        cuts = scores.shape[-1]
        # The hardest rows to label are the high-scoring negatives.
        is_skipped = rng.random(labels.shape) < 2 * self.skipped * expit(scores[..., 0] - 1) * (labels == 0)
        answers = np.where(is_skipped, SKIPPED, labels)
        sample = rng.integers(POPULATION, size=SAMPLE_SIZE)
        budget = PoolBudget.of_sample(np.full(cuts, self.fpr), 0.95, answers[sample, 0])
        share, asked, rounds = budget.share_above_thresholds(scores[sample, 0], answers[sample, 0]), SAMPLE_SIZE, 1
        size = budget.choose_pool_size(POPULATION, share * self.rows, self.max_labels - asked)
        pool, errors = rng.integers(POPULATION, size=size), budget.errors(size)
        answers, scores = answers[pool].ravel(), scores[pool].reshape(-1, cuts)
        known, events = np.full(len(answers), NOT_ASKED), np.repeat(np.arange(size), self.rows)
        while True:
            descents = [descend(scores[:, k], known, events, k, errors[k], share * len(known)) for k in range(cuts)]
            wanted = merge_wanted(descents)[: int(min(self.max_labels - asked, len(known)))]
            if not len(wanted):
                return budget.calibration(size, [one.threshold for one in descents]), asked, rounds
            known[wanted], asked, rounds = answers[wanted], asked + len(wanted), rounds + 1

    def run(self, trials):
        """For each trial: the highest true rate as a share of the budget, the labels and the rounds."""
        rng, found = np.random.default_rng(0), []
        labels, features = self.population(rng)
        for _ in range(trials):
            scores = features @ self.weights(labels, features, rng)
            scores = np.round(scores / self.step) * self.step if self.step else scores
            calibration, asked, rounds = self.certify(labels, scores, rng)
            is_flagged, is_negative = scores > calibration.thresholds, labels[..., None] <= np.arange(scores.shape[-1])
            rates = (is_flagged & is_negative).any(axis=1).sum(axis=0) / is_negative.any(axis=1).sum(axis=0)
            found.append((rates.max() / self.fpr, asked, rounds))
        return np.array(found)

    def overshoots(self, trials):
        return int((self.run(trials)[:, 0] > 1).sum())


POOL_WORLDS = {
    "from the top": PoolWorld(),
    "from the top, ties": PoolWorld(step=0.5),
    "from the top, subjects": PoolWorld(rows=3),
    "from the top, skipped rows": PoolWorld(skipped=0.1),
    "from the top, three cuts": PoolWorld((0.8, 0.1, 0.06, 0.04)),
    "from the top, half are cases": PoolWorld((0.5, 0.5)),
    "from the top, at most 200 labels": PoolWorld(max_labels=200),
    "from the top, after training on chosen rows": PoolWorld(trains=True),
}
