"""Pass values between the processes of a launcher. In a single process, each function just returns its own."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")


def num_processes() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def process_index() -> int:
    return distributed.get_rank() if num_processes() > 1 else 0


@cache
def _group() -> Any:
    """One process may read data or write a report for hours, which the group for gradients would take for a crash."""
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def gather(value: Value) -> list[Value]:
    """Every process's value, on every process."""
    values = [value] * num_processes()
    if len(values) > 1:
        distributed.all_gather_object(values, value, _group())
    return values


def broadcast(value: Value) -> Value:
    """The first process's value."""
    values = [value]
    if num_processes() > 1:
        distributed.broadcast_object_list(values, 0, _group())
    return values[0]


def scatter(values: list[Any] | None) -> Any:
    """This process's entry of the first process's list."""
    own = [None]
    distributed.scatter_object_list(own, values, 0, _group())
    return own[0]


@contextmanager
def stopping_together() -> Iterator[None]:
    """A refusal on any process stops them all, with its message. The block itself must not communicate."""
    own = None
    try:
        yield
    except (ValueError, OSError) as error:
        own = error
    for index, message in enumerate(gather(own and str(own))):
        if own and index == process_index():
            raise own
        if message:
            raise ValueError(f"Process {index} has stopped: {message}")


def refuse_mismatch(facts: Mapping[str, Any]) -> None:
    """One machine could otherwise train on the rows that set another's thresholds."""
    first, *others = gather(dict(facts))
    for index, own in enumerate(others, 1):
        differing = [name for name in first if own.get(name) != first[name]]
        if differing:
            details = "; ".join(f"{name}: {first[name]!s:.60} and {own.get(name)!s:.60}" for name in differing[:3])
            raise ValueError(
                f"Processes 0 and {index} differ in {details}. Give every machine the same data, the same command and "
                "the same version of hf-cbamr."
            )


def is_shared(folder: Path) -> bool:
    """Whether all processes see the same `folder`."""
    mark = folder / broadcast(f".shared-{uuid.uuid4().hex}")
    if process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    gather(None)  # it is written
    seen = gather(mark.exists())
    if process_index() == 0:
        mark.unlink()
    return all(seen)
