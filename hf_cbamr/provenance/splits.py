"""Keep the rows that a model has learnt away from its thresholds and its test."""

import warnings

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ..data.splits import NEGATIVES
from .overlap import Overlap
from .seen import LEARNT, SeenRows


def without_shared_negatives(inherited: SeenRows, splits: DatasetDict) -> SeenRows:
    """An earlier run's `NEGATIVES` trained nothing, and count as learnt only because they are no random sample.

    They are free again if this run holds out none of the rows that did train, as its own shares then stay whole.
    """
    if not (is_spare := inherited.in_split(NEGATIVES)).any():
        return inherited
    overlap = Overlap.of(inherited, concatenate_datasets([splits[name] for name in splits if name != "train"]))
    if overlap.among(~is_spare).any():
        return inherited
    return inherited[np.flatnonzero(~np.isin(overlap.seen_numbers, overlap.numbers))]


def with_learnt_rows_in_train(
    splits: DatasetDict, inherited: SeenRows, uses: dict[str, int], rows_are_new: bool
) -> DatasetDict:
    """What the base model or the teacher has learnt can neither set thresholds nor test them."""
    if not (len(inherited) or inherited.is_lost):
        return splits
    kept, moved = DatasetDict(splits), {}
    for name in sorted(splits.keys() - {"train"}):
        is_barred = inherited.used_as(LEARNT)
        if name == "validation" and uses[name] == LEARNT:  # rows that chose that model may choose this one
            is_barred &= ~inherited.in_split(name)
        (overlap := Overlap.of(inherited, splits[name])).basis(rows_are_new)
        if (is_learnt := overlap.among(is_barred)).any():
            moved[name], kept[name] = (splits[name].select(np.flatnonzero(one)) for one in (is_learnt, ~is_learnt))
    if not moved:
        return splits
    setting = [name for name in kept if not uses[name]]
    if any(len(kept[name]) for name in setting):  # these splits are pooled, so any but the test may go
        kept = DatasetDict({n: rows for n, rows in kept.items() if len(rows) or n == "test" or n not in setting})
    if emptied := [name for name in moved if name in kept and not len(kept[name])]:
        raise ValueError(
            f"The base model or the teacher has already learnt from every row in: {', '.join(emptied)}. "
            "Split the data as its run did, or add rows that it has not met."
        )
    counts = ", ".join(f"{len(rows):,} from {name}" for name, rows in moved.items())
    advice = " The first run's --split_seed would keep its held-out rows." if moved.keys() != {"validation"} else ""
    warnings.warn(
        "The base model or the teacher has already learnt from some held-out rows, so they were moved to train: "
        f"{counts}.{advice}",
        stacklevel=3,
    )
    return DatasetDict(kept | {"train": concatenate_datasets([splits["train"], *moved.values()])})


def never_learnt(test: Dataset, seen: SeenRows) -> Dataset:
    """A given test split can share subjects or inputs with the rows that train."""
    is_learnt = Overlap.of(seen, test).among(seen.used_as(LEARNT))
    if is_learnt.all():
        raise ValueError(
            "The given splits leak: every test row shares a subject or an input with the rows that train or choose the "
            "model. Pool the rows, to have them split by subject."
        )
    if is_learnt.any():
        warnings.warn(
            f"The given splits leak: {is_learnt.sum():,} test rows share a subject or an input with the rows that "
            "train or choose the model, and are left out of every figure.",
            stacklevel=3,
        )
    return test.select(np.flatnonzero(~is_learnt))
