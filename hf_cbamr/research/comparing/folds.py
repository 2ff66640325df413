"""The rows that each run of a comparison trains, tunes and is tested on."""

from dataclasses import dataclass

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ...data.splits import assign_folds, read_column

_VALIDATION_PARTS = 8


@dataclass(frozen=True, eq=False)
class Fold:
    """Indices into the rows of all splits."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def parts(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def make_folds(splits: DatasetDict, num_folds: int, seed: int) -> tuple[Dataset, list[Fold]]:
    """All rows and their folds. One fold is the data's own split; with more, every row is tested once.

    Each fold then keeps an eighth of its other rows for validation, or one subject's.
    """
    names = [name for name in ("train", "calibration", "validation", "test") if name in splits]
    rows = concatenate_datasets([splits[name] for name in names])
    if num_folds == 1:
        test_start = len(rows) - len(splits["test"])
        validation_start = test_start - len(splits["validation"])
        train, validation, test = np.split(np.arange(len(rows)), [validation_start, test_start])
        return rows, [Fold(train, validation, test)]

    fold_of_row = assign_folds(rows, num_folds, seed)
    folds = []
    for fold in range(num_folds):
        others = np.flatnonzero(fold_of_row != fold)
        other_rows = rows.select(others)
        num_subjects = len(set(read_column(other_rows, "subject")))
        if num_subjects < 2:
            raise ValueError(
                f"With {num_folds} folds, one has a single subject to train and validate on. Use more folds."
            )
        validates = assign_folds(other_rows, min(_VALIDATION_PARTS, num_subjects), seed + 1) == 0
        test = np.flatnonzero(fold_of_row == fold)
        folds.append(Fold(train=others[~validates], validation=others[validates], test=test))
    return rows, folds
