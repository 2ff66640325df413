"""Compare new inputs with a summary of the calibration rows, which reveals no single one of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

LEAST_ROWS = 100
_BINS = 8
# An input is unusual beyond this multiple of the distance that this share of the reference keeps within.
_USUAL_SHARE = 0.995
_SLACK = 1.25
_TAIL_SLACK = 1.8
_TAIL_ROWS = 120
_LEAST_ROWS_FOR_A_SPREAD = 4
_SLACK_ROWS = 4
# A positive statistic is never usual below this share of its low values, however widely it varies. A blank frame has 0.
_LEAST_SHARE_OF_LOW = 0.25


@dataclass(frozen=True)
class Reference:
    """A histogram of each measure (statistics, then scores), and where and how widely the statistics usually lie.

    Each of the `floors` is a statistic's index, a sign, and the least that their product usually is. `grades` counts
    the decisions by their grade, and `design_effect` rows are worth an independent one. Older references lack both.
    """

    edges: list[list[float]]
    counts: list[list[int]]
    mean: list[float]
    precision: list[list[float]]
    limit: float
    floors: list[list[float]] = field(default_factory=list)
    grades: list[int] | None = None
    design_effect: float | None = None

    @classmethod
    def of(
        cls, statistics: np.ndarray, measures: np.ndarray, floors: Sequence[tuple[int, int]] = ()
    ) -> "Reference | None":
        if len(statistics) < LEAST_ROWS or not len(measures):
            return cls._of_few_rows(statistics, floors)
        edges = [
            np.unique(_rounded(np.quantile(column, np.arange(1, _BINS) / _BINS))).tolist() for column in measures.T
        ]
        if _never_vary(statistics):
            return replace(cls._of_equal_rows(statistics, floors), edges=edges, counts=_histograms(edges, measures))
        mean, precision = _moments(statistics)
        # Each half is measured against the other, as new rows will be.
        even = statistics[0::2]
        odd = statistics[1::2]
        distances = np.concatenate([_distances(even, *_moments(odd)), _distances(odd, *_moments(even))])
        # Where most rows are equal, their distances are about 0, and rounding the mean alone would exceed them.
        limit = max(_SLACK * np.quantile(distances, _USUAL_SHARE), 1.0)
        return cls(
            edges,
            _histograms(edges, measures),
            _rounded(mean).tolist(),
            precision.tolist(),
            float(_rounded(limit)),
            _floors(statistics, floors),
        )

    @classmethod
    def _of_few_rows(cls, statistics: np.ndarray, floors: Sequence[tuple[int, int]]) -> "Reference | None":
        """Too few for histograms or correlations, they still tell a blank frame or noise from an ordinary input."""
        count, width = statistics.shape
        if not count or not width:
            return None
        if count >= _LEAST_ROWS_FOR_A_SPREAD and _never_vary(statistics):
            return cls._of_equal_rows(statistics, floors)
        mean = np.zeros(width)
        precision = np.zeros((width, width))
        limit = 1.0
        if count >= _LEAST_ROWS_FOR_A_SPREAD:
            mean = statistics.mean(axis=0)
            precision = _precision_without_correlations(statistics)
            distances = []
            for row in range(count):  # Each is measured against the others, as new rows will be.
                others = np.delete(statistics, row, axis=0)
                own = _distances(statistics[[row]], others.mean(axis=0), _precision_without_correlations(others))
                distances.append(own[0])
            limit = max((_SLACK + _SLACK_ROWS / count) * max(distances), limit)
        limit = float(_rounded(limit))
        return cls([], [], _rounded(mean).tolist(), precision.tolist(), limit, _floors(statistics, floors))

    @classmethod
    def _of_equal_rows(cls, statistics: np.ndarray, floors: Sequence[tuple[int, int]]) -> "Reference":
        """They show nothing of how far inputs usually differ, so they tell no more than one row does."""
        width = statistics.shape[1]
        no_precision = np.zeros((width, width)).tolist()
        return cls([], [], np.zeros(width).tolist(), no_precision, 1.0, _floors(statistics[:1], floors))

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        width = len(self.mean)
        return np.array(self.mean), np.reshape(self.precision, (width, width))

    def is_unusual(self, statistics: np.ndarray) -> np.ndarray:
        # An older reference knows only the first statistics.
        is_unusual = _distances(statistics[:, : len(self.mean)], *self._arrays) > self.limit
        for index, sign, least in self.floors:
            is_unusual |= sign * statistics[:, int(index)] < least
        return is_unusual

    def histograms(self, measures: np.ndarray) -> list[list[int]]:
        return _histograms(self.edges, measures)

    def p_values(self, histograms: list[list[int]]) -> np.ndarray:
        """For each measure of independent rows, `same_shares` times the number of measures."""
        values = [same_shares(old, new) for old, new in zip(self.counts, histograms, strict=True)]
        return np.minimum(1, len(values) * np.array(values))

    def with_decisions(self, grades: np.ndarray, num_classes: int, subjects: Sequence[str] | None) -> "Reference":
        """`grades` are those of the rows, or of their subjects where these are graded. `subjects` is for each row."""
        effect = design_effect(Counter(subjects or ()).values(), len(subjects or ()))
        return replace(self, grades=np.bincount(grades, minlength=num_classes).tolist(), design_effect=effect)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def same_shares(old: ArrayLike, new: ArrayLike) -> float:
    """The p-value of the likelihood ratio test that two histograms come from one population.

    Pearson's test would take a single row in a rare bin for strong evidence.
    """
    from scipy.special import chdtrc, xlogy

    table = np.array([old, new], dtype=float)
    table = table[:, table.any(axis=0)]
    if table.shape[1] < 2 or not table.any(axis=1).all():
        return 1.0
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
    statistic = 2 * xlogy(table, table / expected).sum()
    return float(chdtrc(table.shape[1] - 1, max(statistic, 0)))


def design_effect(subject_sizes: Iterable[int], rows: int) -> float:
    """How many of `rows` are worth one independent row, if a subject's rows are all alike (Kish).

    Rows beyond those in `subject_sizes` have no subject.
    """
    pairs = sum(size * (size - 1) for size in subject_sizes)
    return 1 + pairs / max(rows, 1)


def _never_vary(statistics: np.ndarray) -> bool:
    return statistics.size > 0 and np.allclose(statistics, statistics[0])


def _rounded(values: Any) -> np.ndarray:
    """Eleven binary digits are too few to be any one row's value."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * 2**11) / 2**11, exponent)


def _floors(statistics: np.ndarray, floors: Sequence[tuple[int, int]]) -> list[list[float]]:
    return [[index % statistics.shape[1], sign, _floor(sign * statistics[:, index])] for index, sign in floors]


def _floor(values: np.ndarray) -> float:
    """Below about a thousandth of new values. Few rows show little of their tail, so they get more room."""
    lowest, low, quartile = np.quantile(values, [0.001, 0.05, 0.25])
    room = (_TAIL_SLACK + _TAIL_ROWS / len(values)) * max(quartile - low, 1e-2 * max(abs(low), 1))
    floor = min(lowest, low - room)
    usually_above = np.quantile(values, 0.02, method="lower")
    if usually_above > 0:
        floor = max(floor, _LEAST_SHARE_OF_LOW * usually_above)
    return float(_rounded(floor))


def _histograms(edges: list[list[float]], measures: np.ndarray) -> list[list[int]]:
    columns = zip(edges, measures.T, strict=True)
    return [np.bincount(np.searchsorted(own, column), minlength=len(own) + 1).tolist() for own, column in columns]


def _moments(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A statistic that never varies still gets a little room."""
    centred = statistics - statistics.mean(axis=0)
    covariance = centred.T @ centred / (len(statistics) - 1)
    return statistics.mean(axis=0), np.linalg.inv(covariance + np.diag(0.01 * covariance.diagonal() + 1e-3))


def _precision_without_correlations(statistics: np.ndarray) -> np.ndarray:
    return np.diag(1 / (statistics.var(axis=0, ddof=1) + 1e-3))


def _distances(statistics: np.ndarray, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    return np.sqrt(((statistics - mean) @ precision * (statistics - mean)).sum(axis=1))
