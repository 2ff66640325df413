"""The named benchmarks: each one's classes, terms, and a reader for what its publisher ships."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..rows import Listing
from . import utkface


@dataclass(frozen=True)
class Benchmark:
    title: str
    labels: tuple[str, ...]
    cache_size: int
    terms: str
    read: Callable[[Path], Listing | None]  # None if the folder does not hold the data.


BENCHMARKS = {
    "utkface": Benchmark(
        title="UTKFace",
        labels=("0-3", "4-12", "13-19", "20-30", "31-45", "46-60", "61+"),
        cache_size=1024,
        terms="UTKFace (Zhang, Song and Qi, 2017) is for non-commercial research only.",
        read=utkface.read,
    ),
}
