"""What turns inputs into scores, and the loop that feeds one."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm.auto import tqdm

from .inputs import name_inputs, prepare_batches

BATCH_SIZE = 32
_BATCHES_TO_SORT = 16
# Of the largest score: about a hundred roundings of float32.
LEAST_ROUNDING = 1e-5
# A margin is this many times the largest difference in scores that was measured.
ROUNDING_FACTOR = 10


class Scored(NamedTuple):
    id: str | int
    scores: np.ndarray | ValueError
    traits: np.ndarray | None = None
    is_truncated: bool = False


class Scorer(Protocol):
    """A model with its preprocessing. A ranker's gives a score per cut, a verifier's an embedding.

    It may also have `traits(prepared)`, for noticing unusual inputs, and for text `takes_pairs` and
    `is_truncated(prepared)`.
    """

    modality: str
    width: int
    num_workers: int

    def prepare(self, item: Any) -> Any:
        """The work on one input, which may run in a thread. Raises ValueError if the input is unreadable."""

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        """The scores of a batch, shape (N, width)."""

    def state(self) -> str:
        """Changes whenever the scores would. It is asked for at each call of `predict`."""

    def save(self, folder: Path) -> None:
        """Write the model's files."""


def score_each(
    scorer: Scorer, inputs: Any, batch_size: int, progress: bool, *, with_traits: bool = False
) -> Iterator[Scored]:
    """Each input's id, with its scores or why it has none."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but is {batch_size}.")
    named, total = name_inputs(inputs, scorer)
    describe = getattr(scorer, "traits", None) if with_traits else None
    is_truncated, truncated = getattr(scorer, "is_truncated", lambda _: False), 0
    with tqdm(total=total, desc="Scoring", delay=2, leave=False, disable=None if progress else True) as bar:
        span = batch_size * (_BATCHES_TO_SORT if scorer.modality == "text" and batch_size > 1 else 1)
        for batch in prepare_batches(named, scorer, span, total):
            readable = [item for _, item in batch if not isinstance(item, ValueError)]
            rows = iter(_score_by_length(scorer, readable, batch_size))
            for name, item in batch:
                if isinstance(item, ValueError):
                    yield Scored(name, item)
                else:
                    truncated += (is_long := is_truncated(item))
                    yield Scored(name, _finite(next(rows)), describe(item) if describe else None, is_long)
            bar.update(len(batch))
    if truncated:
        warnings.warn(f"{truncated:,} text(s) were too long to be read whole.", stacklevel=3)


def score_all(scorer: Scorer, inputs: Any, batch_size: int = BATCH_SIZE, progress: bool = True) -> np.ndarray:
    """The scores of all inputs, shape (N, width). An unreadable input raises."""
    scored = all_readable(score_each(scorer, inputs, batch_size, progress))
    return np.array([one.scores for one in scored]).reshape(-1, scorer.width)


def all_readable(scored: Iterator[Scored]) -> Iterator[Scored]:
    for one in scored:
        if isinstance(one.scores, ValueError):
            raise ValueError(f"Input {one.id!r} has no score. {one.scores}")
        yield one


def _score_by_length(scorer: Scorer, prepared: list[Any], batch_size: int) -> Any:
    """The scores in the given order. Texts of like length share a batch, so that little of it is padding."""
    if len(prepared) <= batch_size:
        return scorer(prepared) if prepared else ()
    order = np.argsort([len("".join(item)) if isinstance(item, str | tuple) else 0 for item in prepared], kind="stable")
    batches = np.split(order, range(batch_size, len(order), batch_size))
    return np.concatenate([scorer([prepared[row] for row in rows]) for rows in batches])[np.argsort(order)]


def _finite(scores: np.ndarray) -> np.ndarray | ValueError:
    return (
        scores if np.isfinite(scores).all() else ValueError("The model's output is not finite; it may have diverged.")
    )
