"""Seeded populations of labels and cut scores that nobody picked, to test how much a grading rule delivers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    subjects: np.ndarray


@dataclass(frozen=True, eq=False)
class Population:
    """A score is the mean of its class and cut, plus noise that the cuts and a subject's rows partly share."""

    shares: np.ndarray  # of the classes
    means: np.ndarray  # shape (classes, cuts)
    scales: np.ndarray  # of the cuts' scores
    correlation: float
    degrees_of_freedom: float  # of Student's t, or infinite for Gaussian noise
    step: float  # scores are rounded to multiples of it, unless it is 0
    wrong_labels: float
    rows_per_subject: int
    rows: int  # to calibrate on
    fpr: float

    @classmethod
    def from_seed(cls, seed: int) -> "Population":
        rng = np.random.default_rng(seed)
        cuts = int(rng.integers(1, 7))
        shares = 0.01 + rng.dirichlet(np.full(cuts + 1, rng.choice([0.5, 1.5, 5])))
        # How far each class lies above the cut: from a plain step to a line through all classes.
        distance = np.arange(cuts + 1)[:, None] - np.arange(cuts) - 0.5
        shapes = np.sign(distance) * (0.5 + rng.random(cuts) * (np.abs(distance) - 0.5))
        strengths = rng.choice([0, 1, 2], cuts, p=[0.15, 0.75, 0.1]).choose([0, rng.uniform(0.3, 4, cuts), 8])
        means = strengths * shapes
        for cut in np.flatnonzero(rng.random(cuts) < 0.35):  # these scores order the lower classes wrongly
            means[: cut + 1, cut] = means[cut, cut] + rng.normal(0, 0.7, cut + 1)
        return cls(
            shares / shares.sum(),
            means,
            scales=np.exp(rng.normal(size=cuts)) if rng.random() < 0.25 else np.ones(cuts),
            correlation=rng.uniform(0, 0.95),
            degrees_of_freedom=rng.uniform(2, 6) if rng.random() < 0.3 else np.inf,
            step=rng.choice([0.1, 0.5, 1.0]) if rng.random() < 0.25 else 0.0,
            wrong_labels=rng.uniform(0, 0.03) if rng.random() < 0.3 else 0.0,
            rows_per_subject=int(rng.integers(2, 5)) if rng.random() < 0.25 else 1,
            rows=round(np.exp(rng.uniform(np.log(300), np.log(20_000)))),
            fpr=float(rng.choice([0.003, 0.01, 0.02, 0.03, 0.05, 0.1])),
        )

    def draw(self, rng: np.random.Generator, rows: int) -> Sample:
        classes, cuts = self.means.shape
        subjects = np.arange(rows // self.rows_per_subject).repeat(self.rows_per_subject)
        count = len(subjects)
        truth = rng.choice(classes, count, p=self.shares)[subjects]
        if self.rows_per_subject > 1:  # a subject's rows may differ by a class
            truth = np.clip(truth + rng.choice([-1, 0, 1], count, p=[0.1, 0.8, 0.1]), 0, cuts)
        shared = (rng.normal(size=count)[subjects] + rng.normal(size=count))[:, None] / np.sqrt(2)
        noise = np.sqrt(self.correlation) * shared + np.sqrt(1 - self.correlation) * rng.normal(size=(count, cuts))
        if np.isfinite(self.degrees_of_freedom):
            noise /= np.sqrt(rng.chisquare(self.degrees_of_freedom, (count, 1)) / self.degrees_of_freedom)
        scores = self.means[truth] + noise
        scores = np.round(scores / self.step) * self.step if self.step else scores
        labels = np.where(rng.random(count) < self.wrong_labels, rng.choice(classes, count, p=self.shares), truth)
        return Sample(labels, scores * self.scales, subjects)
