"""Find a benchmark's files: where the user says, under HF_CBAMR_DATA, in its package, or by download."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from ..cache import cache_entry
from ..files import list_files
from ..readers.archives import extract, is_archive
from ..rows import Listing, some_of
from . import BENCHMARKS
from .base import Benchmark
from .download import download, downloaders

_ARCHIVE_DEPTH = 2


def list_benchmark(name: str, data_dir: str | os.PathLike[str] | None) -> Listing:
    benchmark = BENCHMARKS[name]
    root = os.environ.get("HF_CBAMR_DATA")
    home = Path(root, name).expanduser().absolute() if root else None
    advice = (
        f"Get {benchmark.fetch}, and put it in {home or f'$HF_CBAMR_DATA/{name}'} or pass its folder as --data_dir."
    )
    if data_dir:
        return _read_given_place(name, Path(data_dir).expanduser().absolute(), advice)

    for place in filter(None, [home, _package_folder(benchmark)]):
        listing = _read(benchmark, place)
        if listing:
            return listing
    failures: list[str] = []
    listing = _read_download(name, failures) if downloaders(benchmark) else None
    if listing:
        return listing
    where = f" in {home}" if home else ""
    raise FileNotFoundError("\n".join([f"{benchmark.title} was not found{where}.", *failures, advice, benchmark.terms]))


def _read_given_place(name: str, place: Path, advice: str) -> Listing:
    benchmark = BENCHMARKS[name]
    # A parent of several benchmarks' folders is accepted too. By exact name: UTKFace/ is not utkface/.
    if place.is_dir() and name in os.listdir(place):
        place = place / name
    listing = _read(benchmark, place)
    if listing:
        return listing
    if place.is_dir():
        found = f"it holds {some_of(sorted(os.listdir(place))) or 'nothing'}"
    elif place.exists():
        found = "it is another file"
    else:
        found = "it does not exist"
    raise FileNotFoundError(f"{benchmark.title} is not in {place}: {found}. {advice}")


def _package_folder(benchmark: Benchmark) -> Path | None:
    package = find_spec(benchmark.package) if benchmark.package else None
    return Path(package.origin).parent if package and package.origin else None


def _read_download(name: str, failures: list[str]) -> Listing | None:
    benchmark = BENCHMARKS[name]
    # The clients go online even when they hold the files, so remember where they put them.
    note = cache_entry("downloads", name)
    with FileLock(note.with_suffix(".lock")):
        if note.exists():
            listing = _read(benchmark, Path(note.read_text(encoding="utf-8")))
            if listing:
                return listing
        for source, path in download(benchmark, failures):
            listing = _read(benchmark, path)
            if listing:
                note.write_text(str(path), encoding="utf-8")
                return listing
            failures.append(f"The download from {source} does not have the expected layout: see {path}.")
    return None


def _read(benchmark: Benchmark, place: Path) -> Listing | None:
    """Read what is there; if that is not enough, unpack the benchmark's archives, and then theirs."""
    if not place.exists():
        return None
    if place.name.endswith((".001", ".001.zip")):
        # The first part of a zip stands for the files beside it, labels included.
        place = place.parent
    files = _files_in(place) if place.is_dir() else {place.name: str(place)}
    unpacked: set[str] = set()
    for _ in range(_ARCHIVE_DEPTH):
        listing = benchmark.read(files)
        if listing:
            return listing
        archives = [path for path in files.values() if is_archive(path) and path not in unpacked]
        for path in archives:
            if len(files) == 1 or re.search(benchmark.archives, Path(path).name, re.IGNORECASE):
                files |= _files_in(extract(path))
                unpacked.add(path)
    return benchmark.read(files)


def _files_in(folder: Path) -> dict[str, str]:
    return {name: f"{folder}/{name}" for name in list_files(folder)}
