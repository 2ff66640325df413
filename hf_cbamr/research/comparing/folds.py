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


def make_folds(splits: DatasetDict, num_folds: int, seed: int) -> tuple[Dataset, list[Fold]]:
    """All rows and their folds. One fold is the data's own split; with more, every row is tested once.

    Each fold then keeps an eighth of its other rows for validation, or one subject's.
    """
    names = [name for name in ("train", "calibration", "validation", "test") if name in splits]
    rows = concatenate_datasets([splits[name] for name in names])
    if num_folds == 1:
        held_out = len(splits["validation"]) + len(splits["test"])
        return rows, [Fold(*np.split(np.arange(len(rows)), [len(rows) - held_out, len(rows) - len(splits["test"])]))]

    fold_of_row, folds = assign_folds(rows, num_folds, seed), []
    for fold in range(num_folds):
        others = np.flatnonzero(fold_of_row != fold)
        if (subjects := len(set(read_column(rest := rows.select(others), "subject")))) < 2:
            raise ValueError(
                f"With {num_folds} folds, one has a single subject to train and validate on. Use more folds."
            )
        validates = assign_folds(rest, min(_VALIDATION_PARTS, subjects), seed + 1) == 0
        folds.append(Fold(others[~validates], others[validates], np.flatnonzero(fold_of_row == fold)))
    return rows, folds
