"""Items grouped by identity, and the ways to draw pairs of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..metrics.inputs import check_rate, encode, to_numpy

# The row numbers of each pair's first and second item.
Pairs = tuple[np.ndarray, np.ndarray]


def check_features(features: Any, name: str = "features") -> np.ndarray:
    """A finite float64 matrix with one row per item."""
    values = to_numpy(features, name).astype(np.float64, copy=False)
    if values.ndim != 2 or values.size == 0:
        raise ValueError(f"{name} must have shape (items, dimensions) and not be empty, but has shape {values.shape}.")
    rows = np.flatnonzero(~np.isfinite(values).all(axis=1))
    if len(rows):
        raise ValueError(
            f"{name} holds NaN or infinite values in {len(rows)} row(s), first in row {rows[0]}. "
            "Check whether the model diverged, or drop those rows."
        )
    return values


def check_sides(first: Any, second: Any, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of a list of pairs."""
    first = check_features(first, "first")
    second = check_features(second, "second")
    if first.shape != second.shape:
        raise ValueError(f"first has shape {first.shape} and second {second.shape}: pass one row of each per pair.")
    if width not in (None, first.shape[1]):
        raise ValueError(f"The pairs have {first.shape[1]} features, but the estimator was fitted on {width}.")
    return first, second


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")
    return int(value)


def loosened_level(level: float, tolerance: float, name: str) -> float:
    """The bound on the negative pairs in pointwise ROC optimisation."""
    level = check_rate(level, name)
    if not 0 <= tolerance < 1 - level:
        raise ValueError(f"tolerance must be at least 0 and below 1 - {name} = {1 - level:g}, but is {tolerance}.")
    return level + tolerance


def unit_rows(features: np.ndarray) -> np.ndarray:
    # Scaled first, so that squaring can neither overflow nor underflow.
    largest = np.abs(features).max(axis=1, keepdims=True)
    zeros = np.count_nonzero(largest == 0)
    if zeros:
        raise ValueError(f"{zeros} row(s) are all zeros and have no direction to compare. Drop those rows.")
    scaled = features / largest
    return scaled / np.linalg.norm(scaled, axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Items:
    """Rows sorted by identity, so that identity k holds rows `starts[k]` to `starts[k] + sizes[k]`."""

    features: np.ndarray
    identity: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def group(cls, features: Any, identities: Any, *, need_positives: bool = True) -> "Items":
        features = check_features(features)
        if hasattr(identities, "cpu"):  # A tensor, which may be on an accelerator.
            identities = identities.cpu()
        if np.ndim(identities) != 1:
            raise ValueError("identities must be a flat list with one name or number per row.")
        codes, _ = encode(identities, len(features), "identities")
        missing = np.count_nonzero(codes < 0)
        if missing:
            raise ValueError(f"identities is missing for {missing} row(s). Name their identity, or drop those rows.")
        sizes = np.bincount(codes)
        if len(sizes) < 2:
            raise ValueError("All rows have one identity, so there is no negative pair. Pass at least two identities.")
        if need_positives and sizes.max() < 2:
            raise ValueError(
                f"Each of the {len(sizes)} identities has one row, so there is no positive pair. "
                "Pass at least two rows of one identity."
            )
        order = np.argsort(codes, kind="stable")
        return cls(features=features[order], identity=codes[order], starts=np.cumsum(sizes) - sizes, sizes=sizes)

    @property
    def num_positives(self) -> int:
        return int((self.sizes * (self.sizes - 1)).sum()) // 2

    @property
    def num_negatives(self) -> int:
        return (len(self.identity) ** 2 - int((self.sizes**2).sum())) // 2

    def sample_positives(self, count: int, rng: np.random.Generator) -> Pairs:
        """Same-identity pairs, uniformly with replacement."""
        partners = self.sizes[self.identity] - 1
        first = rng.choice(len(partners), count, p=partners / partners.sum())
        second = self.starts[self.identity[first]] + rng.integers(partners[first])
        second[second >= first] += 1  # Steps over the first row itself.
        return first, second

    def sample_negatives(self, count: int, rng: np.random.Generator) -> Pairs:
        """Different-identity pairs, uniformly with replacement."""
        partners = len(self.identity) - self.sizes[self.identity]
        first = rng.choice(len(partners), count, p=partners / partners.sum())
        second = rng.integers(partners[first])
        own = self.identity[first]
        # Steps over the rows of the first one's identity.
        return first, np.where(second >= self.starts[own], second + self.sizes[own], second)

    def sample_tuples(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """One random row of each identity, `count` times: shape (count, identities)."""
        return self.starts + rng.integers(self.sizes, size=(count, len(self.sizes)))

    def disjoint_negatives(self, rng: np.random.Generator) -> Pairs:
        """Negative pairs that share no identity, and so are independent: half as many as there are identities."""
        [one_row_each] = self.sample_tuples(1, rng)
        rows = rng.permutation(one_row_each)
        count = len(rows) // 2
        return rows[:count], rows[count : 2 * count]
