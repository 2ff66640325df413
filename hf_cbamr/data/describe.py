"""Say in words what each cut separates, and how many negatives there are to measure it on."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from .origin import is_reversed
from .splits import read_column

if TYPE_CHECKING:
    from datasets import Dataset


def cut_names(labels: Sequence[str]) -> list[str]:
    """A short name for each cut: the classes on either side of it."""
    return [f"{low} | {high}" for low, high in pairwise(labels)]


def describe_cuts(splits: Mapping[str, "Dataset"], rates: np.ndarray) -> str:
    """The text that is printed before training. A cut whose rate is NaN is off."""
    train = splits["train"]
    labels = train.features["label"].names
    negatives = {name: _negatives_per_cut(dataset, len(labels)) for name, dataset in splits.items()}
    held_out = np.sum(list(negatives.values()), axis=0) - negatives["train"]
    if is_reversed(train):
        start = "highest"
        error = "miss"
    else:
        start = "lowest"
        error = "false positive"
    lines = [
        f"Classes, {start} first: {', '.join(labels)}",
        "Rows: " + ", ".join(f"{name} {len(dataset):,}" for name, dataset in splits.items()),
    ]
    for cut in np.flatnonzero(~np.isnan(rates)):
        below = _either(labels[: cut + 1])
        above = _either(labels[cut + 1 :])
        lines += [
            f"  Cut {cut} flags {above}. A {error} is a flagged {below}, and at most {rates[cut] * 100:g}% may be.",
            f"    Negatives: {negatives['train'][cut]:,} to train on, and {held_out[cut]:,} held out.",
        ]
    return "\n".join(lines)


def _negatives_per_cut(dataset: "Dataset", num_classes: int) -> np.ndarray:
    ranks = np.array(read_column(dataset, "label"), dtype=int)
    return np.cumsum(np.bincount(ranks, minlength=num_classes))


def _either(labels: Sequence[str]) -> str:
    quoted = [f'"{label}"' for label in labels]
    return f"{quoted[0]} to {quoted[-1]}" if len(quoted) > 2 else " or ".join(quoted)
