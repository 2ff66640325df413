"""Compare new inputs with a summary of the calibration rows, which reveals no single one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

LEAST_ROWS = 100
_BINS = 8
# An input is unusual beyond this multiple of the distance that this share of the reference keeps within.
_USUAL_SHARE, _SLACK = 0.995, 1.25
_TAIL_SLACK, _TAIL_ROWS = 1.8, 120


@dataclass(frozen=True)
class Reference:
    """A histogram of each measure (statistics, then scores), and where and how widely the statistics usually lie.

    Each of the `floors` is a statistic's index, a sign, and the least that their product usually is.
    """

    edges: list[list[float]]
    counts: list[list[int]]
    mean: list[float]
    precision: list[list[float]]
    limit: float
    floors: list[list[float]] = field(default_factory=list)

    @classmethod
    def of(
        cls, statistics: np.ndarray, measures: np.ndarray, floors: Sequence[tuple[int, int]] = ()
    ) -> "Reference | None":
        if len(statistics) < LEAST_ROWS or not len(measures):
            return None
        edges = [
            np.unique(_rounded(np.quantile(column, np.arange(1, _BINS) / _BINS))).tolist() for column in measures.T
        ]
        mean, precision = _moments(statistics)
        # Each half is measured against the other, as new rows will be.
        distances = np.concatenate(
            [_distances(statistics[half::2], *_moments(statistics[1 - half :: 2])) for half in (0, 1)]
        )
        limit = _SLACK * np.quantile(distances, _USUAL_SHARE)
        return cls(
            edges,
            _histograms(edges, measures),
            _rounded(mean).tolist(),
            precision.tolist(),
            float(_rounded(limit)),
            [[index % statistics.shape[1], sign, _floor(sign * statistics[:, index])] for index, sign in floors],
        )

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.mean), np.reshape(self.precision, (len(self.mean),) * 2)

    def is_unusual(self, statistics: np.ndarray) -> np.ndarray:
        # A reference from an earlier release knows only the first statistics.
        is_unusual = _distances(statistics[:, : len(self.mean)], *self._arrays) > self.limit
        for index, sign, least in self.floors:
            is_unusual |= sign * statistics[:, int(index)] < least
        return is_unusual

    def histograms(self, measures: np.ndarray) -> list[list[int]]:
        return _histograms(self.edges, measures)

    def p_values(self, histograms: list[list[int]]) -> np.ndarray:
        """For each measure, Pearson's test that both samples come from one population, times the number of measures."""
        from scipy.special import chdtrc

        values = []
        for table in (np.array(pair) for pair in zip(self.counts, histograms, strict=True)):
            table = table[:, table.any(axis=0)]
            expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
            values.append(
                chdtrc(table.shape[1] - 1, ((table - expected) ** 2 / expected).sum()) if table.shape[1] > 1 else 1
            )
        return np.minimum(1, len(values) * np.array(values))

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def _rounded(values: Any) -> np.ndarray:
    """Eleven binary digits are too few to be any one row's value."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * 2**11) / 2**11, exponent)


def _floor(values: np.ndarray) -> float:
    """Below about a thousandth of new values. Few rows show little of their tail, so they get more room."""
    lowest, low, quartile = np.quantile(values, [0.001, 0.05, 0.25])
    room = (_TAIL_SLACK + _TAIL_ROWS / len(values)) * max(quartile - low, 1e-2 * max(abs(low), 1))
    return float(_rounded(min(lowest, low - room)))


def _histograms(edges: list[list[float]], measures: np.ndarray) -> list[list[int]]:
    columns = zip(edges, measures.T, strict=True)
    return [np.bincount(np.searchsorted(own, column), minlength=len(own) + 1).tolist() for own, column in columns]


def _moments(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A statistic that never varies still gets a little room."""
    centred = statistics - statistics.mean(axis=0)
    covariance = centred.T @ centred / (len(statistics) - 1)
    return statistics.mean(axis=0), np.linalg.inv(covariance + np.diag(0.01 * covariance.diagonal() + 1e-3))


def _distances(statistics: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    return np.sqrt(((statistics - mean) @ precision * (statistics - mean)).sum(axis=1))
