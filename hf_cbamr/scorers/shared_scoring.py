"""Let the first process do a job alone, while the others score for it.

It sends them the model and the inputs' bytes, so they need neither its files nor a part in the job.
"""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ..models.devices import choose_device
from ..models.processes import broadcast, gather, num_processes, process_index, scatter
from .inputs import Named
from .scorer import Scored, Scorer
from .scoring import SCORING, score_named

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
    if num_processes() == 1 or _is_leading():
        yield True
    elif process_index() > 0:
        _score_for_leader()
        yield False
    else:
        token = SCORING.set(_Leader())
        failure = ""
        try:
            yield True
        except Exception as error:
            failure = f"Process 0 has stopped: {error}"
            raise
        finally:
            SCORING.reset(token)
            scatter([failure] * num_processes())


def from_first_process(job: Callable[[], Result]) -> Result:
    """The job's result, on every process."""
    if _is_leading():
        return job()
    with on_first_process() as is_first:
        result: Any = job() if is_first else None
    return broadcast(result)


def _is_leading() -> bool:
    return SCORING.get() is not score_named


class _Leader:
    """`score_named` over all processes."""

    def __init__(self) -> None:
        self._sent: tuple[Scorer, str] | None = None

    def __call__(
        self, scorer: Scorer, named: Iterator[Named], total: int | None, batch_size: int, with_statistics: bool
    ) -> Iterator[Scored]:
        chunk_size = num_processes() * batch_size * _BATCHES_PER_TASK.get(scorer.modality, 1)
        while True:
            chunk = list(islice(named, chunk_size))
            if not chunk:
                return
            if len(chunk) <= batch_size or scorer.model is None:
                yield from _score(scorer, chunk, batch_size, with_statistics)
            else:
                yield from self._share(scorer, chunk, batch_size, with_statistics)

    def _share(self, scorer: Scorer, chunk: list[Named], batch_size: int, with_statistics: bool) -> Iterator[Scored]:
        count = num_processes()
        own_share, *other_shares = [chunk[index::count] for index in range(count)]
        pickled = self._pickle_if_new(scorer)
        tasks = [_Task(pickled, _portable(share, scorer), batch_size, with_statistics) for share in other_shares]
        scatter([None, *tasks])
        results: list[Any] = gather(_attempt(partial(_score, scorer, own_share, batch_size, with_statistics)))
        for result in results:
            if isinstance(result, Exception):
                raise result
        for position, named in enumerate(chunk):
            place, process = divmod(position, count)
            scored = results[process][place]
            if isinstance(scored.scores, ValueError):  # Only here can the error name the file.
                [scored] = _score(scorer, [named], batch_size, with_statistics)
            yield scored

    def _pickle_if_new(self, scorer: Scorer) -> bytes | None:
        current = (scorer, scorer.state())
        if current == self._sent:
            return None
        content = io.BytesIO()
        torch.save(scorer, content)
        self._sent = current
        return content.getvalue()


def _score_for_leader() -> None:
    """Do the leader's tasks, until it sends a string: why it has failed, or an empty one."""
    scorer: Any = None

    def do(task: _Task) -> list[Scored]:
        nonlocal scorer
        if task.scorer:
            scorer = torch.load(io.BytesIO(task.scorer), _same_kind_of_device, weights_only=False)
        return _score(scorer, task.inputs, task.batch_size, task.with_statistics)

    message = scatter(None)
    while isinstance(message, _Task):
        gather(_attempt(partial(do, message)))
        message = scatter(None)
    if message:
        raise ValueError(message)


def _score(scorer: Scorer, inputs: list[Named], batch_size: int, with_statistics: bool) -> list[Scored]:
    return list(score_named(scorer, iter(inputs), len(inputs), batch_size, with_statistics))


def _same_kind_of_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.to(device=choose_device(None))


def _attempt(score: Callable[[], list[Scored]]) -> list[Scored] | Exception:
    """A failure is a result too, or the other processes would wait for ever."""
    try:
        return score()
    except Exception as error:
        return error


def _portable(inputs: list[Named], scorer: Scorer) -> list[Named]:
    """With each file's bytes in place of its path. On another machine, that path may hold another picture."""
    if not scorer.modality.is_file:
        return inputs
    return [(name, _content_of(item)) for name, item in inputs]


def _content_of(item: Any) -> Any:
    path = item
    if isinstance(item, Mapping) and not item.get("bytes"):
        path = item.get("path")
    if not isinstance(path, str | os.PathLike):
        return item
    with suppress(OSError, ValueError):
        return Path(path).read_bytes()
    return b""
