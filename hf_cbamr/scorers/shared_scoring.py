"""Let the first process do a job alone, while the others score for it.

It sends them the model and the inputs' bytes, so they need neither its files nor a part in the job.
"""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..models.devices import choose_device
from ..models.processes import broadcast, gather, num_processes, process_index, scatter
from .inputs import Named
from .scorer import SCORING, Scored, Scorer, score_named

Result = TypeVar("Result")

_BATCHES_PER_TASK = {"image": 4, "text": 16}


class _Task(NamedTuple):
    scorer: bytes | None  # None if it is that of the last task
    inputs: list[Named]
    batch_size: int
    with_statistics: bool


@contextmanager
def on_first_process() -> Iterator[bool]:
    """Yields True on the first process at once, and False on the others when it has left the block."""
    if num_processes() == 1 or SCORING.get() is not score_named:
        yield True
    elif process_index() > 0:
        _help()
        yield False
    else:
        token, ending = SCORING.set(_Leader()), ""
        try:
            yield True
        except Exception as error:
            ending = f"Process 0 has stopped: {error}"
            raise
        finally:
            SCORING.reset(token)
            scatter([ending] * num_processes())


def from_first_process(job: Callable[[], Result]) -> Result:
    """The job's result, on every process."""
    if SCORING.get() is not score_named:
        return job()
    with on_first_process() as is_first:
        result: Any = job() if is_first else None
    return broadcast(result)


class _Leader:
    """`score_named` over all processes."""

    def __init__(self) -> None:
        self._sent: tuple[Scorer, str] | None = None

    def __call__(
        self, scorer: Scorer, named: Iterator[Named], total: int | None, batch_size: int, with_statistics: bool
    ) -> Iterator[Scored]:
        def score(inputs: list[Named]) -> list[Scored]:
            return list(score_named(scorer, iter(inputs), len(inputs), batch_size, with_statistics))

        count = num_processes()
        while chunk := list(islice(named, count * batch_size * _BATCHES_PER_TASK.get(scorer.modality, 1))):
            if len(chunk) <= batch_size or not hasattr(scorer, "model"):
                yield from score(chunk)
                continue
            shares, pickled = [chunk[index::count] for index in range(count)], self._if_new(scorer)
            portable = ([(name, _portable(item, scorer)) for name, item in share] for share in shares[1:])
            scatter([None, *(_Task(pickled, inputs, batch_size, with_statistics) for inputs in portable)])
            results = gather(_attempt(score, shares[0]))
            if failures := [one for one in results if isinstance(one, Exception)]:
                raise failures[0]
            for position, one in enumerate(chunk):
                scored = results[position % count][position // count]
                # Only here can an error name the file.
                yield score([one])[0] if isinstance(scored.scores, ValueError) else scored

    def _if_new(self, scorer: Scorer) -> bytes | None:
        if self._sent == (current := (scorer, scorer.state())):
            return None
        torch.save(scorer, content := io.BytesIO())
        self._sent = current
        return content.getvalue()


def _help() -> None:
    scorer: Any = None

    def score(task: _Task) -> list[Scored]:
        nonlocal scorer
        if task.scorer:
            scorer = torch.load(io.BytesIO(task.scorer), _same_kind_of_device, weights_only=False)
        return list(score_named(scorer, iter(task.inputs), len(task.inputs), task.batch_size, task.with_statistics))

    while isinstance(task := scatter(None), _Task):
        gather(_attempt(score, task))
    if task:
        raise ValueError(task)


def _same_kind_of_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.to(device=choose_device(None))


def _attempt(score: Callable[[Any], list[Scored]], inputs: Any) -> Any:
    """A failure is a result too, or the other processes would wait for ever."""
    try:
        return score(inputs)
    except Exception as error:
        return error


def _portable(item: Any, scorer: Scorer) -> Any:
    """An image's bytes in place of its path. On another machine, that path may hold another picture."""
    path = item.get("path") if isinstance(item, Mapping) and not item.get("bytes") else item
    if scorer.modality != "image" or not isinstance(path, str | os.PathLike):
        return item
    with suppress(OSError, ValueError):
        return Path(path).read_bytes()
    return b""
