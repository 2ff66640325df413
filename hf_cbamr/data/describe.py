"""Say in words what each cut separates, and how many negatives there are to measure it on."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from .splits import is_reversed, read_column

if TYPE_CHECKING:
    from datasets import Dataset


def cut_names(labels: Sequence[str]) -> list[str]:
    """A short name for each cut: the classes on either side of it."""
    return [f"{low} | {high}" for low, high in pairwise(labels)]


def describe_cuts(splits: Mapping[str, "Dataset"], fpr: float, rates: np.ndarray | None = None) -> str:
    """The text that is printed before training. `rates` are each cut's, if not `fpr`; NaN where it is off."""
    labels = next(iter(splits.values())).features["label"].names
    negatives = {
        name: np.cumsum(np.bincount(np.array(read_column(dataset, "label"), dtype=int), minlength=len(labels)))
        for name, dataset in splits.items()
    }
    needed = math.ceil(round(1 / fpr, 6))
    start, error = ("highest", "miss") if is_reversed(next(iter(splits.values()))) else ("lowest", "false positive")
    lines = [
        f"Classes, {start} first: {', '.join(labels)}",
        "Rows: " + ", ".join(f"{name} {len(dataset):,}" for name, dataset in splits.items()),
    ]
    for cut, rate in enumerate(np.full(len(labels) - 1, fpr) if rates is None else rates):
        if np.isnan(rate):
            continue
        counts = ", ".join(
            f"{name} {count[cut]:,}{'*' if count[cut] < needed else ''}" for name, count in negatives.items()
        )
        below, above = _either(labels[: cut + 1]), _either(labels[cut + 1 :])
        lines += [
            f"  Cut {cut} flags {above}. A {error} is a flagged {below}, and at most {rate * 100:g}% may be.",
            f"    Negatives: {counts}",
        ]
    if any(count[0] < needed for count in negatives.values()):
        lines.append(f"* Fewer than {needed:,} negatives: a single false positive is already over {fpr * 100:g}%.")
    return "\n".join(lines)


def _either(labels: Sequence[str]) -> str:
    quoted = [f'"{label}"' for label in labels]
    return f"{quoted[0]} to {quoted[-1]}" if len(quoted) > 2 else " or ".join(quoted)
