"""Which group is compared with which, and the scores on each side."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from ..metrics.inputs import check_inputs, encode
from ..metrics.operating_point import false_positive_budget
from .constraints import G0, G1, H0, H1, Constraint, cells_used, constraint_terms, pair_weights

# Below this, one cell alone gives an AUC a standard error above 0.06.
MIN_ROWS = 20
CELLS_AMONG = {"negatives": (H0, H1), "positives": (G0, G1)}


class TooFewRowsError(ValueError):
    """A group is too small for the measure asked of it."""


def encode_groups(groups: Any, num_rows: int) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into the sorted group names (-1 for None or NaN), and those names."""
    if hasattr(groups, "to_numpy"):
        groups = groups.to_numpy()
    listed = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    values = np.array(listed, dtype=object)
    if values.shape not in {(num_rows,), (num_rows, 1)}:
        raise ValueError(f"Pass one group for each of the {num_rows} rows; the groups have shape {values.shape}.")
    codes, names = encode(values.ravel(), num_rows, "groups")
    return codes, [_name(name) for name in names]


def _name(value: Any) -> str:
    # One missing value turns a column of integer codes into floats.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def compared_groups(num_groups: int) -> list[int]:
    """Return the groups to set against the rest. Of two, one is enough."""
    if num_groups < 2:
        return []
    return [1] if num_groups == 2 else list(range(num_groups))


@dataclass(frozen=True)
class Cell:
    """The sorted scores `kept`, less those `removed`. The rest of a group is never copied, so it costs its own size."""

    kept: np.ndarray
    removed: np.ndarray

    def __len__(self) -> int:
        return len(self.kept) - len(self.removed)

    def to_array(self) -> np.ndarray:
        first_places = np.searchsorted(self.kept, self.removed)
        # Equal scores are removed from consecutive places.
        earlier_equals = np.arange(len(self.removed)) - np.searchsorted(self.removed, self.removed)
        return np.delete(self.kept, first_places + earlier_equals)

    def count_up_to(self, score: float) -> int:
        return int(self.kept.searchsorted(score, "right") - self.removed.searchsorted(score, "right"))

    def share_above(self, score: float) -> float:
        return 1 - self.count_up_to(score) / len(self)

    def threshold(self, allowed: int) -> float:
        """The lowest score with at most `allowed` above it."""
        if allowed >= len(self):
            return -np.inf
        place = bisect.bisect_left(self.kept, len(self) - allowed, key=self.count_up_to)
        return self.kept[place]


def _wins(low: np.ndarray, high: np.ndarray) -> float:
    """The pairs in which the score from `high` is the greater, ties counting half. Both are sorted."""
    if len(high) > len(low):
        return len(low) * len(high) - _wins(high, low)
    below = low.searchsorted(high, "left").sum()
    below_or_equal = low.searchsorted(high, "right").sum()
    return float(below + below_or_equal) / 2


@dataclass(frozen=True)
class Comparison:
    """One group against its reference at one cut."""

    cut: int
    group: str
    reference: str
    cells: tuple[Cell, ...]
    wins_of_all: float  # of all positives over all negatives

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([len(cell) for cell in self.cells])

    @cached_property
    def _centred_aucs(self) -> np.ndarray:
        """Entry (i, j), for i < j, is AUC(cell i, cell j) - 1/2. It is zero where a cell is too small."""
        aucs = np.zeros((4, 4))
        for low, high in combinations(range(4), 2):
            if min(self.counts[low], self.counts[high]) >= MIN_ROWS:
                aucs[low, high] = self._auc(low, high) - 0.5
        return aucs

    def _auc(self, low: int, high: int) -> float:
        """Counts the wins among the kept scores, and takes out those of the removed ones by inclusion-exclusion."""
        first = self.cells[low]
        second = self.cells[high]
        is_between_everyone = low == H0 and high == G0
        wins = self.wins_of_all if is_between_everyone else _wins(first.kept, second.kept)
        wins += _wins(first.removed, second.removed)
        wins -= _wins(first.kept, second.removed) + _wins(first.removed, second.kept)
        return wins / (len(first) * len(second))

    def require(self, cells: Any, needed: int = MIN_ROWS) -> None:
        """Raise TooFewRowsError unless each of these cells has `needed` rows."""
        for cell in cells:
            if self.counts[cell] < needed:
                owner = self.group if cell in (H1, G1) else self.reference
                side = "negatives" if cell in CELLS_AMONG["negatives"] else "positives"
                raise TooFewRowsError(
                    f"'{owner}' has {self.counts[cell]} {side} at cut {self.cut}, too few to judge (needs {needed})."
                )

    def auc_gap(self, constraint: Constraint) -> float:
        terms = constraint_terms(constraint)
        self.require(np.flatnonzero(cells_used(terms)))
        return float((pair_weights(terms, self.counts) * self._centred_aucs).sum())

    def roc_gap(self, among: str, alpha: float) -> float:
        cells = CELLS_AMONG[among]
        # Each side must expect at least one row above the threshold.
        rows_for_one_above = int(np.ceil(round(1 / alpha, 6)))
        self.require(cells, max(MIN_ROWS, rows_for_one_above))
        reference, group = (self.cells[cell] for cell in cells)
        threshold = reference.threshold(false_positive_budget(alpha, len(reference)))
        # Subtracting the rate reached rather than alpha keeps ties from showing as a gap.
        return group.share_above(threshold) - reference.share_above(threshold)


@dataclass(frozen=True)
class _AllRows:
    """The sorted scores of all groups at one cut, which every comparison at that cut shares."""

    cut: int
    negatives: np.ndarray
    positives: np.ndarray
    wins: float


class GroupedScores:
    """Checked labels, cut scores and groups."""

    def __init__(self, y_true: Any, y_score: Any, groups: Any, num_classes: int | None = None) -> None:
        self.labels, self.scores = check_inputs(y_true, y_score, num_classes)
        self.codes, self.names = encode_groups(groups, len(self.labels))
        self.num_cuts = self.scores.shape[1]
        self._by_group = np.argsort(self.codes, kind="stable")
        self._starts = np.searchsorted(self.codes[self._by_group], np.arange(len(self.names) + 1))
        self._latest_cut: _AllRows | None = None  # Only one cut's sorted scores are held at a time.

    def compare(self, cut: int, code: int) -> Comparison:
        """Set the group `code` against all other rows that have a group."""
        everyone = self._all_rows(cut)
        rows = self._by_group[self._starts[code] : self._starts[code + 1]]
        negatives, positives = self._sorted_sides(cut, rows)
        nothing = negatives[:0]
        cells = (
            Cell(everyone.negatives, removed=negatives),
            Cell(negatives, removed=nothing),
            Cell(everyone.positives, removed=positives),
            Cell(positives, removed=nothing),
        )
        reference = self.names[1 - code] if len(self.names) == 2 else "the rest"
        return Comparison(cut, self.names[code], reference, cells, everyone.wins)

    def _all_rows(self, cut: int) -> _AllRows:
        if self._latest_cut is None or self._latest_cut.cut != cut:
            rows_with_a_group = self._by_group[self._starts[0] :]
            negatives, positives = self._sorted_sides(cut, rows_with_a_group)
            self._latest_cut = _AllRows(cut, negatives, positives, _wins(negatives, positives))
        return self._latest_cut

    def _sorted_sides(self, cut: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the negatives and of the positives among `rows`."""
        scores = self.scores[rows, cut]
        is_positive = self.labels[rows] > cut
        return np.sort(scores[~is_positive]), np.sort(scores[is_positive])

    def select(self, cut: int | None, group: Any) -> Comparison:
        """Return the comparison that a user's arguments name; either may be None when there is no choice."""
        if cut is None and self.num_cuts == 1:
            cut = 0
        if cut is None or cut not in range(self.num_cuts):
            raise ValueError(f"Pass a cut from 0 to {self.num_cuts - 1}; got cut={cut}.")
        return self.compare(int(cut), self.code_of(group))

    def code_of(self, group: Any) -> int:
        if len(self.names) < 2:
            raise ValueError(f"A gap needs two groups; found {self.names}.")
        if group is None and len(self.names) == 2:
            return 1
        if group is None or _name(group) not in self.names:
            raise ValueError(f"Pass the group to set against the rest, one of {self.names}; got group={group!r}.")
        return self.names.index(_name(group))
