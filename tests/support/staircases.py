"""Runs that hold out a falling share of each class, in a population whose higher negatives score far higher."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from hf_cbamr.metrics.budget import Budget
from hf_cbamr.metrics.staircase import Staircase
from hf_cbamr.metrics.thresholds import set_thresholds

CLASS_SHARES, MEANS, HELD_OUT = np.array([0.4, 0.3, 0.3]), np.array([0.0, 2, 4]), np.array([0.8, 0.3, 0.15])


@dataclass(frozen=True)
class StaircaseWorld:
    """Scores are Gaussian, so the true rates are known. After the split, the classes get the labels `regraded`.

    Without `obeys`, the rows that trained are only left out, which is the trap.
    """

    regraded: tuple = (0, 1, 2)
    fnr: float | None = None
    obeys: bool = True
    rows: int = 3000
    rate: float = 0.05

    def overshoots(self, trials, seed=0):
        rng, broken, regraded = np.random.default_rng(seed), 0, np.array(self.regraded)
        for _ in range(trials):
            classes, positions = rng.choice(3, self.rows, p=CLASS_SHARES), rng.random(self.rows)
            labels, is_held = regraded[classes], positions < HELD_OUT[classes]
            staircase = Staircase.of(positions, HELD_OUT[classes], labels, labels.max() + 1).select(is_held)
            calibration = set_thresholds(
                Budget(self.rate, fnr=self.fnr),
                labels[is_held],
                rng.normal(MEANS[classes])[is_held],
                staircase=staircase if self.obeys else None,
            )
            rates = [self._rate(regraded <= k, stats.norm.sf(t, MEANS)) for k, t in enumerate(calibration.thresholds)]
            misses = calibration.misses.thresholds[::-1] if self.fnr else ()
            missed = [self._rate(regraded > k, stats.norm.cdf(-t, MEANS)) for k, t in enumerate(misses)]
            broken += max(rates) > self.rate or max(missed, default=0) > (self.fnr or 1)
        return broken

    @staticmethod
    def _rate(among, of_class):
        return np.average(of_class[among], weights=CLASS_SHARES[among])


STAIRCASE_WORLDS = {
    "falling shares": StaircaseWorld(),
    "falling shares, then merged classes": StaircaseWorld(regraded=(0, 0, 1)),
    "falling shares, then regraded": StaircaseWorld(regraded=(0, 1, 0)),
    "falling shares, then a cap on misses": StaircaseWorld(regraded=(1, 0, 1), fnr=0.1),
}
