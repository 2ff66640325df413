"""What turns inputs into scores, and the loop that feeds one."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm.auto import tqdm

from ..memory import is_out_of_memory
from ..metrics.calibration import Calibration
from .inputs import Named, name_inputs, prepare_batches

BATCH_SIZE = 32
_BATCHES_TO_SORT = 16
# Of the largest score: about a hundred roundings of float32, and what another device's kernels may add up to.
LEAST_ROUNDING = 1e-5
DEVICE_ROUNDING = 1e-4
# A margin is this many times the largest difference in scores that was measured.
ROUNDING_FACTOR = 10


class Scored(NamedTuple):
    id: str | int
    scores: np.ndarray | ValueError
    statistics: np.ndarray | None = None
    is_truncated: bool = False


class Scorer(Protocol):
    """A model with its preprocessing. A ranker's gives a score per cut, a verifier's an embedding.

    It may also have `statistics(prepared)`, for noticing unusual inputs, and for text `takes_pairs` and
    `is_truncated(prepared)`.
    """

    modality: str
    width: int

    @property
    def num_workers(self) -> int:
        """The threads that may prepare inputs."""

    def prepare(self, item: Any) -> Any:
        """The work on one input, which may run in a thread. Raises ValueError if the input is unreadable."""

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        """The scores of a batch, shape (N, width)."""

    def state(self) -> str:
        """Changes whenever the scores would. It is asked for at each call of `predict`."""

    def save(self, folder: Path) -> None:
        """Write the model's files."""


def score_each(
    scorer: Scorer, inputs: Any, batch_size: int, progress: bool, *, with_statistics: bool = False
) -> Iterator[Scored]:
    """Each input's id, with its scores or why it has none."""
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but is {batch_size}.")
    named, total = name_inputs(inputs, scorer)
    truncated = 0
    scored: Iterable[Scored] = SCORING.get()(scorer, named, total, batch_size, with_statistics)
    if progress and total != 1:
        scored = tqdm(scored, "Scoring", total, delay=2, leave=False, disable=None)
    for one in scored:
        truncated += one.is_truncated
        yield one
    if truncated:
        warnings.warn(f"{truncated:,} text(s) were too long to be read whole.", stacklevel=3)


def score_named(
    scorer: Scorer, named: Iterator[Named], total: int | None, batch_size: int, with_statistics: bool
) -> Iterator[Scored]:
    describe = getattr(scorer, "statistics", None) if with_statistics else None
    is_truncated = getattr(scorer, "is_truncated", lambda _: False)
    span = batch_size * (_BATCHES_TO_SORT if scorer.modality == "text" and batch_size > 1 else 1)
    for batch in prepare_batches(named, scorer, span, total):
        readable = [item for _, item in batch if not isinstance(item, ValueError)]
        scores, batch_size = _score_within_memory(scorer, readable, batch_size)
        rows = iter(scores)
        for name, item in batch:
            if isinstance(item, ValueError):
                yield Scored(name, item)
            else:
                yield Scored(name, _finite(next(rows)), describe(item) if describe else None, is_truncated(item))


# What does the work of `score_each`. With several processes, it shares the inputs among them.
SCORING: ContextVar[Callable[..., Iterator[Scored]]] = ContextVar("scoring", default=score_named)


def score_all(scorer: Scorer, inputs: Any, batch_size: int = BATCH_SIZE, progress: bool = True) -> np.ndarray:
    """The scores of all inputs, shape (N, width). An unreadable input raises."""
    scored = all_readable(score_each(scorer, inputs, batch_size, progress))
    return np.array([one.scores for one in scored]).reshape(-1, scorer.width)


def all_readable(scored: Iterator[Scored]) -> Iterator[Scored]:
    for one in scored:
        if isinstance(one.scores, ValueError):
            raise ValueError(f"Input {one.id!r} has no score. {one.scores}")
        yield one


def check_device_scores(found: np.ndarray, on_cpu: np.ndarray, device: Any, calibration: Calibration | None) -> None:
    """Refuse a device whose scores for the same inputs differ by more than the thresholds allow."""
    if calibration is None:
        return
    gap = np.abs(found - on_cpu).max()
    margin = max(calibration.margin, DEVICE_ROUNDING * np.abs(on_cpu).max(initial=1))
    if not gap <= margin:  # or is NaN
        raise ValueError(
            f"On {device}, the scores differ from the CPU's by {gap:.2g}, and the thresholds allow {margin:.2g}. "
            "Unset what forces a lower precision, such as NVIDIA_TF32_OVERRIDE, or use --device cpu."
        )


def _score_within_memory(scorer: Scorer, prepared: list[Any], batch_size: int) -> tuple[Any, int]:
    """The scores, and a batch size that fits."""
    while True:
        try:
            return _score_by_length(scorer, prepared, batch_size), batch_size
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            batch_size = min(batch_size, len(prepared)) // 2
            if batch_size == 0:
                raise ValueError(
                    "The memory ran out while scoring a single input. Free some, or use another device, as with "
                    "--device cpu."
                ) from error
        gc.collect()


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
