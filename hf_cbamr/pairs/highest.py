"""The highest scores of more pairs than fit in memory."""

import numpy as np

from ..metrics.operating_point import kth_largest


class HighestScores:
    """Keeps at least the `count` highest scores of a stream, each with its entries of the other columns.

    After a call of `columns`, `floor` is the `count`-th highest score so far, or minus infinity if there were fewer.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.floor = -np.inf
        self._parts: list[list[np.ndarray]] = []
        self._added_since_trimming = 0

    def add(self, scores: np.ndarray, *columns: np.ndarray) -> None:
        kept = np.flatnonzero(scores > self.floor)
        self._parts.append([column.flat[kept] for column in (scores, *columns)])
        self._added_since_trimming += len(kept)
        if self._added_since_trimming > self.count // 2:
            self._trim()

    def columns(self) -> list[np.ndarray]:
        """The scores that were kept, in no order, and then the other columns."""
        self._trim()
        return self._parts[0]

    def _trim(self) -> None:
        columns = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        self._parts = []  # Frees the memory before the columns are copied again.
        self._added_since_trimming = 0
        scores = columns[0]
        if len(scores) >= self.count:
            self.floor = kth_largest(scores, self.count)
            kept = scores >= self.floor
            columns = [column[kept] for column in columns]
        self._parts = [columns]
