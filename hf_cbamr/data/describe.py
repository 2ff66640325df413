"""Say in words what each cut separates, and how many negatives there are to measure it on."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from .splits import read_column

if TYPE_CHECKING:
    from datasets import Dataset


def cut_names(labels: Sequence[str]) -> list[str]:
    """A short name for each cut: the classes on either side of it."""
    return [f"{low} | {high}" for low, high in pairwise(labels)]


def describe_cuts(splits: Mapping[str, "Dataset"], fpr: float) -> str:
    """The text that is printed before training."""
    labels = next(iter(splits.values())).features["label"].names
    negatives = {
        name: np.cumsum(np.bincount(np.array(read_column(dataset, "label"), dtype=int), minlength=len(labels)))
        for name, dataset in splits.items()
    }
    needed = math.ceil(round(1 / fpr, 6))
    lines = [
        f"Classes, lowest first: {', '.join(labels)}",
        "Rows: " + ", ".join(f"{name} {len(dataset):,}" for name, dataset in splits.items()),
        f"At each cut, at most {fpr * 100:g}% of the negatives may be flagged. To cap misses instead, pass --reverse.",
    ]
    for cut in range(len(labels) - 1):
        counts = ", ".join(
            f"{name} {count[cut]:,}{'*' if count[cut] < needed else ''}" for name, count in negatives.items()
        )
        below, above = _either(labels[: cut + 1]), _either(labels[cut + 1 :])
        lines += [f"  Cut {cut} flags {above}. A false positive is a flagged {below}.", f"    Negatives: {counts}"]
    if any(count[0] < needed for count in negatives.values()):
        lines.append(f"* Fewer than {needed:,} negatives: a single false positive is already over {fpr * 100:g}%.")
    return "\n".join(lines)


def _either(labels: Sequence[str]) -> str:
    quoted = [f'"{label}"' for label in labels]
    return f"{quoted[0]} to {quoted[-1]}" if len(quoted) > 2 else " or ".join(quoted)
