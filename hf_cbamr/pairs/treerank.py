"""TreeRank for similarities, with pruning and bagging (Clémençon and Vogel, 2019)."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.parallel import Parallel, delayed

from ..metrics.auc import binary_auc
from ..metrics.inputs import check_rate, to_numpy
from .estimator import SimilarityEstimator
from .items import Items, check_count, check_sides
from .ranking_tree import Grower, Node, leaf_scores, pair_features, prune, split_gains

# Leaf scores are sums of powers of two, and float64 tells this many levels apart.
_MAX_DEPTH = 52
# Draws one tree's pairs: the row numbers of both sides, and whether they match.
_DrawPairs = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray, np.ndarray]]


class TreeRank(SimilarityEstimator):
    """A symmetric similarity that raises the ROC curve one split at a time, on the features |x - z| and x + z.

    Args:
        max_depth: The depth of each ranking tree.
        splitter_depth: The depth of the scikit-learn tree that splits a node. 1 is the best stump.
        max_fpr: Leave a node unsplit when its part of the ROC curve starts beyond this rate.
        min_gain: Prune terminal splits whose gain (twice what they add to the AUC) is lower.
        cv: Choose the pruning cutoff on this many folds of items; `min_gain` is then its floor.
        n_estimators: Above 1, average this many trees, each grown on fresh random pairs.
        max_features: The number of coordinates that each node draws, or "sqrt". The default is all of them.
        max_pairs: The pairs per tree in `fit`. Where there are more, half positives and half negatives are drawn.
        n_jobs: Threads that grow trees.
        random_state: Seeds pairs, coordinates and folds.

    Attributes:
        min_gains_: The cutoff at which each tree was pruned.

    Examples:
        >>> items = [[0.0], [0.1], [1.0], [1.1], [2.0], [2.1]]
        >>> model = TreeRank(max_depth=1).fit(items, [0, 0, 1, 1, 2, 2])
        >>> model.similarity([[5.0], [5.0]], [[5.1], [7.0]]).tolist()
        [1.0, 0.5]
    """

    def __init__(
        self,
        *,
        max_depth: int = 6,
        splitter_depth: int = 1,
        max_fpr: float | None = None,
        min_gain: float = 0.0,
        cv: int | None = None,
        n_estimators: int = 1,
        max_features: int | str | None = None,
        max_pairs: int = 100_000,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.max_depth = max_depth
        self.splitter_depth = splitter_depth
        self.max_fpr = max_fpr
        self.min_gain = min_gain
        self.cv = cv
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.max_pairs = max_pairs
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from items and their identities.

        Args:
            X: The items' features, of shape (N, D).
            y: Each item's identity.

        Returns:
            This estimator, fitted.
        """
        items = Items.group(X, y)
        self._check_columns(X, reset=True)
        total = items.num_positives + items.num_negatives
        half = min(total, check_count(self.max_pairs, "max_pairs", 2)) // 2

        def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            if self.n_estimators == 1 and total <= self.max_pairs:
                first, second = np.triu_indices(len(items.identity), 1)
            else:
                positives = items.sample_positives(half, rng)
                negatives = items.sample_negatives(half, rng)
                first, second = np.hstack([positives, negatives])
            return first, second, items.identity[first] == items.identity[second]

        return self._fit(items.features, draw)

    def fit_pairs(self, first: Any, second: Any, same: Any) -> Self:
        """Learn from listed pairs. Bagging resamples the positive and the negative ones apart.

        Args:
            first: The features of each pair's first item, of shape (n, D).
            second: Those of its second item, of the same shape.
            same: Whether each pair shows one identity.

        Returns:
            This estimator, fitted.
        """
        sides = check_sides(first, second)
        self._check_columns(first, second, reset=True)
        first, second = sides
        same = to_numpy(same, "same")
        if same.shape != (len(first),) or not np.isin(same, (0, 1)).all():
            raise ValueError(f"same must hold one true or false for each of the {len(first)} pairs.")
        positives = np.flatnonzero(same)
        negatives = np.flatnonzero(same == 0)
        if not (len(positives) and len(negatives)):
            missing = "negative" if len(positives) else "positive"
            raise ValueError(f"There is no {missing} pair. Pass pairs of both kinds.")
        # Equal rows are one item, which folds must keep on one side.
        features, item_of_row = np.unique(np.vstack([first, second]), axis=0, return_inverse=True)
        first_items, second_items = item_of_row.reshape(2, -1)

        def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            kinds = [positives, negatives]
            if self.n_estimators > 1:
                kinds = [rng.choice(pairs, len(pairs)) for pairs in kinds]
            drawn = np.concatenate(kinds)
            return first_items[drawn], second_items[drawn], same[drawn] == 1

        return self._fit(features, draw)

    def _fit(self, features: np.ndarray, draw: _DrawPairs) -> Self:
        count = check_count(self.n_estimators, "n_estimators")
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=count)
        growers = [self._grower(features.shape[1], np.random.default_rng(seed)) for seed in seeds]
        jobs = (delayed(self._fit_tree)(grower, features, draw) for grower in growers)
        fitted = Parallel(self.n_jobs, prefer="threads")(jobs)
        self._trees, cutoffs = zip(*fitted, strict=True)
        self.min_gains_ = np.array(cutoffs)
        self.n_features_in_ = features.shape[1]
        return self

    def _grower(self, width: int, rng: np.random.Generator) -> Grower:
        if check_count(self.max_depth, "max_depth") > _MAX_DEPTH:
            raise ValueError(f"max_depth must be at most {_MAX_DEPTH}, but is {self.max_depth}.")
        if not self.min_gain >= 0:
            raise ValueError(f"min_gain must be at least 0, but is {self.min_gain}.")
        return Grower(
            max_depth=self.max_depth,
            max_features=self._coordinates_per_node(width),
            max_fpr=1.0 if self.max_fpr is None else check_rate(self.max_fpr, "max_fpr"),
            splitter_depth=check_count(self.splitter_depth, "splitter_depth"),
            rng=rng,
        )

    def _coordinates_per_node(self, width: int) -> int:
        if self.max_features is None:
            return width
        if self.max_features == "sqrt":
            return round(width**0.5)
        count = check_count(self.max_features, "max_features")
        if count > width:
            raise ValueError(f"max_features is {count}, but the items have only {width} features.")
        return count

    def _fit_tree(self, grower: Grower, items: np.ndarray, draw: _DrawPairs) -> tuple[Node | None, float]:
        first, second, same = draw(grower.rng)
        features = pair_features(items[first], items[second])
        cutoff = self.min_gain
        if self.cv is not None:
            folds = grower.rng.permutation(len(items)) % check_count(self.cv, "cv", 2)
            validated = _choose_cutoff(grower, features, same, folds[first], folds[second])
            cutoff = max(cutoff, validated)
        tree = grower.grow(features, same)
        return prune(tree, cutoff), cutoff

    def _similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        features = pair_features(first, second)
        return np.mean([leaf_scores(tree, features) for tree in self._trees], axis=0)


def _choose_cutoff(
    grower: Grower, features: np.ndarray, same: np.ndarray, first_fold: np.ndarray, second_fold: np.ndarray
) -> float:
    """The mean of each fold's best cutoff. A pair with one item in the fold is neither trained on nor held out."""
    best = []
    for fold in np.unique(first_fold):
        train = (first_fold != fold) & (second_fold != fold)
        held = (first_fold == fold) & (second_fold == fold)
        if len(np.unique(same[train])) < 2 or len(np.unique(same[held])) < 2:
            continue
        tree = grower.grow(features[train], same[train])
        best.append(_best_cutoff(tree, negatives=features[held & ~same], positives=features[held & same]))
    if not best:
        raise ValueError("No fold holds both positive and negative pairs. Lower cv, or set min_gain instead.")
    return float(np.mean(best))


def _best_cutoff(tree: Node | None, negatives: np.ndarray, positives: np.ndarray) -> float:
    """The pruning cutoff with the highest AUC on these pairs' features."""
    # Halfway between gains, since the refitted tree's will differ a little; largest first, so ties prune more.
    gains = np.unique([0.0, *split_gains(tree)])[::-1]
    cutoffs = np.append((gains[:-1] + gains[1:]) / 2, 0.0)
    aucs = []
    for cutoff in cutoffs:
        pruned = prune(tree, cutoff)
        aucs.append(binary_auc(leaf_scores(pruned, negatives), leaf_scores(pruned, positives)))
    return cutoffs[np.argmax(aucs)]
