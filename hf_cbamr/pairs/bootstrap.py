"""The sampling error of a TPR on pairs, from resamples of whole identities."""

import numpy as np

from ..metrics.operating_point import false_positive_budget
from .highest import HighestScores
from .scoring import Block

# Resamples see the negatives thinned to this many false positives, which places their FPR to about 1% of itself.
_RESAMPLED_FALSE_POSITIVES = 10_000
_TAIL_SIZE = 5 * _RESAMPLED_FALSE_POSITIVES


class IdentityBootstrap:
    """Resamples whole identities. Each resample sets its own threshold, for which the highest negatives are enough.

    An identity that is drawn w times brings its positives w times, and w w' times its negatives with one that is
    drawn w' times.

    Args:
        sizes: The number of rows with which each identity takes part in negative pairs.
        allowed: The number of false positives that the rate allows among all the negatives that will be added.
        rng: Thins the negatives, and draws the resamples.
    """

    def __init__(self, sizes: np.ndarray, allowed: int, rng: np.random.Generator) -> None:
        self._sizes = sizes
        self._kept_share = min(1.0, _RESAMPLED_FALSE_POSITIVES / (allowed + 1))
        self._rng = rng
        self._tail = HighestScores(_TAIL_SIZE)
        self._num_seen = 0

    def add(self, block: Block) -> None:
        columns = list(block)
        if self._kept_share < 1:
            num_kept = self._rng.binomial(block.scores.size, self._kept_share)
            kept = self._rng.integers(block.scores.size, size=num_kept)
            columns = [column.flat[kept] for column in columns]
        self._tail.add(*columns)
        self._num_seen += columns[0].size

    def tprs(self, positives: dict[int, np.ndarray], fpr: float, num_resamples: int) -> np.ndarray:
        """Each resample's TPR, given each identity's sorted positives. NaN where one kind of pair was not drawn."""
        thresholds, times_drawn = self._resample(np.array(list(positives)), fpr, num_resamples)
        accepted = np.zeros(num_resamples)
        total = np.zeros(num_resamples)
        for scores, times in zip(positives.values(), times_drawn, strict=True):
            num_above = len(scores) - np.searchsorted(scores, thresholds, "right")
            accepted += times * num_above
            total += times * float(len(scores))
        return np.divide(accepted, total, out=np.full(num_resamples, np.nan), where=total > 0)

    def _resample(self, identities: np.ndarray, fpr: float, num_resamples: int) -> tuple[np.ndarray, np.ndarray]:
        """Each resample's threshold, and how often it drew each of `identities`: shape (identities, resamples)."""
        tail = self._descending_tail()
        num_identities = len(self._sizes)
        seen_share = self._num_seen / self._num_negatives(np.ones(num_identities, dtype=np.int64))
        thresholds = np.full(num_resamples, np.nan)
        times_drawn = np.zeros((len(identities), num_resamples), dtype=np.int32)
        for resample in range(num_resamples):
            drawn = self._rng.integers(num_identities, size=num_identities)
            draws = np.bincount(drawn, minlength=num_identities)
            num_negatives = round(seen_share * self._num_negatives(draws))
            if num_negatives == 0:
                continue
            allowed = false_positive_budget(fpr, num_negatives)
            false_positives = np.cumsum(draws[tail.first] * draws[tail.second])
            position = int(np.searchsorted(false_positives, allowed, "right"))
            thresholds[resample] = tail.scores[min(position, len(tail.scores) - 1)]
            times_drawn[:, resample] = draws[identities]
        return thresholds, times_drawn

    def _descending_tail(self) -> Block:
        scores, first, second = self._tail.columns()
        order = np.argsort(-scores, kind="stable")[:_TAIL_SIZE]
        return Block(scores[order], first[order], second[order])

    def _num_negatives(self, draws: np.ndarray) -> int:
        rows = draws * self._sizes
        return int(rows.sum() ** 2 - (rows**2).sum()) // 2
