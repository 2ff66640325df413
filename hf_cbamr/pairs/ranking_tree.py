"""One ranking tree over pair features: growing, pruning and scoring (Clémençon and Vayatis, 2009)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

# A gain that is only rounding error.
_NEGLIGIBLE = 1e-12


def pair_features(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(|x - z|, x + z) / sqrt(2), in the float32 of scikit-learn's trees. Swapping the sides changes no bit."""
    with np.errstate(over="ignore"):
        features = np.hstack([np.abs(first - second), first + second]) / np.sqrt(2)
        features = features.astype(np.float32)
    if not np.isfinite(features).all():
        raise ValueError("Some features are too large for the float32 that trees use. Scale them down.")
    return features


@dataclass(frozen=True, eq=False)
class Node:
    """Sends the pairs in some leaves of a small scikit-learn tree to `higher`, the rest to `lower`. None is a leaf."""

    splitter: Any
    columns: np.ndarray
    goes_higher: np.ndarray
    gain: float
    higher: "Node | None" = None
    lower: "Node | None" = None

    def ranks_higher(self, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        leaves = self.splitter.apply(features[np.ix_(rows, self.columns)], check_input=False)
        return self.goes_higher[leaves]


@dataclass(frozen=True)
class Grower:
    """Grows trees. A split's gain is twice what it adds to the training AUC."""

    max_depth: int
    splitter_depth: int
    max_fpr: float
    max_features: int
    rng: np.random.Generator

    def grow(self, features: np.ndarray, same: np.ndarray) -> Node | None:
        mass = np.where(same, 1 / same.sum(), 1 / (~same).sum())

        def grow_node(rows: np.ndarray, depth: int, fpr_before: float) -> Node | None:
            is_pure = same[rows].all() or not same[rows].any()
            if is_pure or depth == self.max_depth or fpr_before > self.max_fpr:
                return None
            node = self._split(features, rows, same[rows], mass[rows])
            if node.gain <= _NEGLIGIBLE:
                return None
            is_higher = node.ranks_higher(features, rows)
            higher_rows = rows[is_higher]
            lower_rows = rows[~is_higher]
            fpr_between = fpr_before + np.count_nonzero(~same[higher_rows]) / np.count_nonzero(~same)
            higher = grow_node(higher_rows, depth + 1, fpr_before)
            lower = grow_node(lower_rows, depth + 1, fpr_between)
            return replace(node, higher=higher, lower=lower)

        return grow_node(np.arange(len(same)), depth=0, fpr_before=0.0)

    def _split(self, features: np.ndarray, rows: np.ndarray, same: np.ndarray, mass: np.ndarray) -> Node:
        width = features.shape[1] // 2
        coordinates = np.sort(self.rng.choice(width, self.max_features, replace=False))
        columns = np.concatenate([coordinates, coordinates + width])
        values = features[np.ix_(rows, columns)]
        # Each row's share of the gain; both classes weigh the same in total.
        gains = mass * np.where(same, mass[~same].sum(), -mass[same].sum())

        splitter = self._new_splitter()
        splitter.fit(values, same, sample_weight=np.abs(gains) / np.abs(gains).mean())
        leaves = splitter.apply(values, check_input=False)
        leaf_gains = np.bincount(leaves, weights=gains, minlength=splitter.tree_.node_count)
        gain = float(leaf_gains[leaf_gains > 0].sum())
        return Node(splitter, columns, goes_higher=leaf_gains >= 0, gain=gain)

    def _new_splitter(self) -> DecisionTreeClassifier | DecisionTreeRegressor:
        seed = int(self.rng.integers(2**32))
        if self.splitter_depth == 1:
            # On 0/1 targets absolute error is misclassification, so the stump maximises the gain exactly.
            return DecisionTreeRegressor(criterion="absolute_error", max_depth=1, random_state=seed)
        # Gini also rewards a split that only pays at the next level.
        return DecisionTreeClassifier(max_depth=self.splitter_depth, random_state=seed)


def prune(node: Node | None, min_gain: float) -> Node | None:
    """Collapse terminal splits that gain less than `min_gain`, until none is left."""
    if node is None:
        return None
    higher = prune(node.higher, min_gain)
    lower = prune(node.lower, min_gain)
    if higher is None and lower is None and node.gain < min_gain:
        return None
    return replace(node, higher=higher, lower=lower)


def split_gains(node: Node | None) -> Iterator[float]:
    """The gain of every split in a tree."""
    if node is not None:
        yield node.gain
        yield from split_gains(node.higher)
        yield from split_gains(node.lower)


def leaf_scores(tree: Node | None, features: np.ndarray) -> np.ndarray:
    """1 - k / 2^D for leaf k of the full tree of depth D, counted from the highest."""
    scores = np.ones(len(features))

    def descend(node: Node | None, rows: np.ndarray, step: float) -> None:
        if node is not None and len(rows):
            is_higher = node.ranks_higher(features, rows)
            scores[rows[~is_higher]] -= step
            descend(node.higher, rows[is_higher], step / 2)
            descend(node.lower, rows[~is_higher], step / 2)

    descend(tree, np.arange(len(features)), 0.5)
    return scores
