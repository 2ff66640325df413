"""Tell the rows that are new to a model from those in its record."""

import warnings
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..data.checks import paths_of
from ..data.splits import RECORDED_SPLITS, read_column
from ..metrics.certification import decide_basis
from ..metrics.staircase import Staircase
from .seen import SeenRows

if TYPE_CHECKING:
    from datasets import Dataset


class Overlap(NamedTuple):
    """A model's record beside some rows. Rows are the same, or of one subject, where their numbers are equal."""

    seen: SeenRows
    dataset: "Dataset"
    found: SeenRows
    seen_numbers: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, seen: SeenRows, dataset: "Dataset") -> "Overlap":
        found = SeenRows.of(dataset, "calibration")
        return cls(seen, dataset, found, *seen.link(found))

    def among(self, seen_rows: np.ndarray) -> np.ndarray:
        return np.isin(self.numbers, self.seen_numbers[seen_rows])

    def without(self, seen_rows: np.ndarray, *, quiet: bool = False) -> np.ndarray:
        """Whether each row is none of `seen_rows`. Says how many are, and raises if all are."""
        split_of = dict(zip(self.seen_numbers[seen_rows].tolist(), self.seen.splits[seen_rows].tolist(), strict=True))
        counts = Counter(split_of[number] for number in self.numbers.tolist() if number in split_of)
        found = ", ".join(f"{count:,} in {RECORDED_SPLITS[split]}" for split, count in sorted(counts.items()))
        is_new = ~self.among(seen_rows)
        if not is_new.any():
            raise ValueError(f"The model has already used all of these rows ({found}). Give rows that are new.")
        if counts and not quiet:
            warnings.warn(f"Kept {is_new.sum():,} rows, and left out those that the run used: {found}.", stacklevel=3)
        return is_new

    def staircase(self, labels: np.ndarray, num_classes: int) -> Staircase | None:
        """Where the rows lay in the model's own split, if its shares were unequal, under the present `labels`."""
        positions, shares = self.seen.positions_and_shares
        size = max(self.seen_numbers.max(initial=0), self.numbers.max()) + 1
        highest, least = np.zeros(size), np.ones(size)
        np.maximum.at(highest, self.seen_numbers, positions)
        np.minimum.at(least, self.seen_numbers[shares > 0], shares[shares > 0])
        found = Staircase.of(highest[self.numbers], least[self.numbers], labels, num_classes)
        return found if found.limits.min() < 1 else None

    def basis(self, rows_are_new: bool, *, labelled: bool = True) -> str:
        """What thresholds or figures from the rows that are not in the record would rest on. Raises if on nothing."""
        suspects = np.flatnonzero(
            self.seen.namesakes(self.dataset, labelled) & ~np.isin(self.numbers, self.seen_numbers)
        )
        rows = self.dataset.select(suspects)
        names = read_column(rows, "id") if "id" in rows.column_names else paths_of(rows)
        return decide_basis(
            has_full_record=self.seen.is_complete,
            has_lost_record=self.seen.is_lost,
            namesakes=[str(name) for name in names],
            rows_are_new=rows_are_new,
        )
