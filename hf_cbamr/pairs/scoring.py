"""Score pairs of items a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..metrics.inputs import to_numpy
from .items import Items, unit_rows

# Maps two (N, D) arrays to the N scores of their paired rows.
Similarity = Callable[[np.ndarray, np.ndarray], Any]

BLOCK_SIZE = 2**22
_GRID = 2.0**26


class Block(NamedTuple):
    """Negative pairs' scores, and the identities of their first and second items, all of one shape."""

    scores: np.ndarray
    first: np.ndarray
    second: np.ndarray


def cosine_rows(features: np.ndarray) -> np.ndarray:
    """Unit rows whose float64 inner products involve no rounding.

    On a grid of 2^-26, every product and partial sum is a multiple of 2^-52 below 2. A pair then scores the same in
    any block, order or BLAS kernel, so ties stay ties. The grid moves a cosine by about 1e-8.
    """
    return np.rint(unit_rows(features) * _GRID) / _GRID


class PairScorer:
    """Scores pairs of `items` by `similarity`, or by cosine when it is None."""

    def __init__(self, items: Items, similarity: Similarity | None) -> None:
        if similarity is not None and not callable(similarity):
            raise ValueError(f"similarity must be a function of two arrays, or None for cosine, but is {similarity!r}.")
        self.items = items
        self.similarity = similarity
        self.features = cosine_rows(items.features) if similarity is None else items.features

    def pairs(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The scores of listed pairs of rows."""
        step = max(1, BLOCK_SIZE // 16 // self.features.shape[1])
        scores = []
        for start in range(0, len(first), step):
            chunk = slice(start, start + step)
            scores.append(self._score(self.features[first[chunk]], self.features[second[chunk]]))
        return np.concatenate(scores)

    def positives(self) -> dict[int, np.ndarray]:
        """The sorted scores of each identity's own pairs, for the identities that have any."""
        scores = {}
        for identity in np.flatnonzero(self.items.sizes > 1).tolist():
            start = self.items.starts[identity]
            stop = start + self.items.sizes[identity]
            blocks = [self._grid(rows, np.arange(rows[0], stop)) for rows in _row_blocks(start, stop, BLOCK_SIZE)]
            above_diagonal = [block[~np.tri(*block.shape, dtype=np.bool_)] for block in blocks]
            scores[identity] = np.sort(np.concatenate(above_diagonal))
        return scores

    def all_negatives(self) -> Iterator[Block]:
        """Every negative pair, once."""
        identity = self.items.identity
        for rows in _row_blocks(0, len(identity), BLOCK_SIZE):
            # Rows are sorted by identity: past `mixed`, every column pairs with every row as a negative.
            mixed = np.searchsorted(identity, identity[rows[-1]], "right")
            near = np.arange(rows[0], mixed)
            first, second = np.nonzero(identity[rows, None] < identity[near])
            if len(first):
                scores = self._grid(rows, near)[first, second]
                yield Block(scores, identity[rows[first]], identity[near[second]])
            far = np.arange(mixed, len(identity))
            if len(far):
                first, second = np.broadcast_arrays(identity[rows, None], identity[far])
                yield Block(self._grid(rows, far), first, second)

    def sampled_negatives(self, count: int, rng: np.random.Generator) -> Iterator[Block]:
        """`count` negative pairs, drawn uniformly with replacement."""
        for start in range(0, count, BLOCK_SIZE):
            first, second = self.items.sample_negatives(min(BLOCK_SIZE, count - start), rng)
            yield Block(self.pairs(first, second), self.items.identity[first], self.items.identity[second])

    def tuple_negatives(self, count: int, rng: np.random.Generator) -> Iterator[Block]:
        """All pairs inside each of `count` tuples that hold one row per identity."""
        tuples = self.items.sample_tuples(count, rng)
        identities = np.arange(tuples.shape[1])
        for rows in _row_blocks(0, len(identities), BLOCK_SIZE // count):
            first, second = np.nonzero(rows[:, None] < identities)
            if len(first):
                first = rows[first]
                scores = self.pairs(tuples[:, first].ravel(), tuples[:, second].ravel())
                yield Block(scores, np.tile(first, count), np.tile(second, count))

    def _grid(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The scores of two runs of consecutive rows against each other."""
        if self.similarity is None:
            return self.features[rows[0] : rows[-1] + 1] @ self.features[columns[0] : columns[-1] + 1].T
        scores = self.pairs(rows.repeat(len(columns)), np.tile(columns, len(rows)))
        return scores.reshape(len(rows), len(columns))

    def _score(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if self.similarity is None:
            return np.vecdot(first, second)
        scores = to_numpy(self.similarity(first, second), "similarity's result").astype(np.float64)
        if scores.shape != (len(first),):
            raise ValueError(f"similarity returned shape {scores.shape} for {len(first)} pairs: return one score each.")
        if not np.isfinite(scores).all():
            raise ValueError("similarity returned NaN or infinite scores. Return a finite score for every pair.")
        return scores


def _row_blocks(start: int, stop: int, num_pairs: int) -> Iterator[np.ndarray]:
    """Runs of rows that each form about `num_pairs` pairs with the rows from theirs on."""
    while start < stop:
        num_rows = max(1, num_pairs // (stop - start))
        rows = np.arange(start, min(stop, start + num_rows))
        yield rows
        start += len(rows)
