"""Populations whose true error rates are known, to count how often a calibration overshoots its budget."""

import warnings
from dataclasses import dataclass, field

import numpy as np

from hf_cbamr import calibrate
from hf_cbamr.metrics.budget import per_cut


@dataclass(frozen=True)
class World:
    """Scores are the class times `signal`, plus noise that a subject's rows, and a row's cuts, partly share."""

    shares: tuple = (0.25, 0.25, 0.25, 0.25)
    subjects: int = 600
    rows_each: int = 1
    signal: tuple = (1.2, 1.2, 1.2)
    step: float = 0.0
    site_shift: float = 0.0
    options: dict = field(default_factory=dict)
    each: str | None = None

    def draw(self, rng, count):
        """Labels, scores and sites, of shape (subjects, rows_each, ...). A subject's rows may differ in class."""
        shape = (count, self.rows_each)
        labels = rng.choice(len(self.shares), (count, 1), p=self.shares).repeat(self.rows_each, axis=1)
        labels = np.where(rng.random(shape) < 0.3, rng.choice(len(self.shares), shape, p=self.shares), labels)
        sites = (rng.random((count, 1)) < 0.3).repeat(self.rows_each, axis=1)
        noise = 0.6 * (rng.normal(size=(count, 1, 1)) + rng.normal(size=(*shape, 1)) + rng.normal(size=(*shape, 3)))
        scores = labels[..., None] * self.signal + noise + self.site_shift * sites[..., None]
        return labels, np.round(scores / self.step) * self.step if self.step else scores, sites

    def calibration(self, labels, scores, sites):
        groups = {None: None, "class": labels.ravel(), "site": np.where(sites.ravel(), "b", "a")}[self.each]
        subjects = np.arange(self.subjects).repeat(self.rows_each) if self.rows_each > 1 else None
        with warnings.catch_warnings(action="ignore"):
            options = {"fpr": 0.06, "allow_uncertified": True} | self.options
            return calibrate(
                labels.ravel(), scores.reshape(-1, 3), subjects=subjects, groups=groups, num_classes=4, **options
            )

    def overshoots(self, trials, population=10_000, seed=0):
        """How many of the calibrations break any promise that they certify.

        Subjects are drawn from the population itself, so its rates are the true ones, with no error of their own.
        """
        rng = np.random.default_rng(seed)
        labels, scores, sites = self.draw(rng, population)
        strata = {None: [True], "class": [labels == rank for rank in range(4)], "site": [sites, ~sites]}[self.each]
        rates = [per_cut(self.options.get(name, usual), 3) for name, usual in (("fpr", 0.06), ("fnr", None))]

        def rate(is_error, among):
            is_counted = among.any(axis=1)
            errors = (is_error & among)[is_counted]
            if self.options.get("rate_per") == "row":
                return np.mean(errors.sum(axis=1) / among[is_counted].sum(axis=1))
            return errors.any(axis=1).mean()

        broken = promised = 0
        for _ in range(trials):
            drawn = rng.integers(population, size=self.subjects)
            calibration = self.calibration(labels[drawn], scores[drawn], sites[drawn])
            flags = calibration.flags(scores.reshape(-1, 3)).reshape(scores.shape)
            low, high = (bound.reshape(labels.shape) for bound in calibration.grade_bounds(scores.reshape(-1, 3)))
            promised += calibration.certified.any()
            broken += any(
                rate(is_error, side & stratum) > budget[cut]
                for cut in np.flatnonzero(calibration.certified)
                for is_error, side, budget in (
                    (flags[..., cut] | (low > cut), labels <= cut, rates[0]),
                    (high <= cut, labels > cut, rates[1]),
                )
                for stratum in strata
                if not np.isnan(budget[cut]) and (side & stratum).any()
            )
        assert promised > 0.9 * trials, "a world that certifies nothing tests nothing"
        return broken


WORLDS = {
    "nested": World(),
    "chained, a rate per cut": World(options={"fpr": [0.1, 0.06, 0.03], "grading": "chained"}),
    "a cut off": World(options={"fpr": [0.06, None, 0.06]}),
    "ties": World(step=0.5),
    "a useless lowest cut": World(signal=(0.05, 1.2, 1.2)),
    "a useless highest cut": World(signal=(1.2, 1.2, 0)),
    "weak scores": World(signal=(0.4, 0.4, 0.4)),
    "rare classes": World(shares=(0.1, 0.01, 0.88, 0.01)),
    "subjects": World(rows_each=2),
    "subjects, per row": World(rows_each=2, options={"rate_per": "row"}),
    "both sides": World(options={"fnr": 0.08}),
    "misses alone": World(options={"fpr": None, "fnr": 0.08}),
    "each class": World(subjects=1000, each="class"),
    "each site": World(subjects=1500, site_shift=0.8, each="site"),
    "all at once": World((0.3, 0.04, 0.4, 0.26), 900, 2, (0.05, 1.2, 1.2), 0.25, options={"fnr": 0.08}),
}
