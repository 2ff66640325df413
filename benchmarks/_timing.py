"""Time rivals in turn within one run, so that a busy moment hits them alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def time_in_turn(
    rivals: Mapping[str, Callable[[], object]], rounds: int, wait: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """The median seconds of each, after one round to warm up. `wait` lets a device finish its work."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + rounds):
        for name, rival in rivals.items():
            start = time.perf_counter()
            rival()
            wait()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def waiter(device: str) -> Callable[[], None]:
    import torch

    return (lambda: None) if device == "cpu" else torch.accelerator.synchronize


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
