"""What describes a benchmark."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..rows import Listing

Files = Mapping[str, str]  # From each file's relative name, with forward slashes, to its absolute path.


@dataclass(frozen=True)
class Benchmark:
    title: str
    labels: tuple[str, ...]
    cache_size: int
    terms: str
    read: Callable[[Files], Listing | None]  # None if the files are not, or not all of, this benchmark.
    fetch: str  # What to get, and from where: completes "Get ...".
    archives: str  # A pattern for the names of the archives worth unpacking.
    homepage: str
    citation: str
    license: str = "other"  # As the Hub names it.
    allows_public_models: bool = False  # Whether the terms are known to allow sharing a model under them.
    groups: tuple[str, ...] = ()
    kaggle_dataset: str | None = None
    kaggle_competition: tuple[str, tuple[str, ...]] | None = None  # With the files to take from it.
    hub_dataset: tuple[str, str] | None = None  # With the file to take from it.
    package: str | None = None  # A Python package that ships the files.
