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


def list_benchmark(name: str, data_dir: str | os.PathLike[str] | None) -> Listing:
    benchmark = BENCHMARKS[name]
    root = os.environ.get("HF_CBAMR_DATA")
    home = Path(root, name).expanduser().absolute() if root else None
    advice = (
        f"Get {benchmark.fetch}, and put it in {home or f'$HF_CBAMR_DATA/{name}'} or pass its folder as --data_dir."
    )
    if data_dir:
        place = Path(data_dir).expanduser().absolute()
        # A parent of several benchmarks' folders is accepted too. By exact name: UTKFace/ is not utkface/.
        place = place / name if place.is_dir() and name in os.listdir(place) else place
        if listing := _read(benchmark, place):
            return listing
        found = f"it holds {some_of(sorted(os.listdir(place))) or 'nothing'}" if place.is_dir() else ""
        found = found or ("it is another file" if place.exists() else "it does not exist")
        raise FileNotFoundError(f"{benchmark.title} is not in {place}: {found}. {advice}")

    package = find_spec(benchmark.package) if benchmark.package else None
    for candidate in (home, Path(package.origin).parent if package and package.origin else None):
        if candidate and (listing := _read(benchmark, candidate)):
            return listing
    failures: list[str] = []
    if downloaders(benchmark) and (listing := _read_download(name, failures)):
        return listing
    raise FileNotFoundError(
        "\n".join(
            [f"{benchmark.title} was not found{f' in {home}' if home else ''}.", *failures, advice, benchmark.terms]
        )
    )


def _read_download(name: str, failures: list[str]) -> Listing | None:
    benchmark = BENCHMARKS[name]
    # The clients go online even when they hold the files, so remember where they put them.
    note = cache_entry("downloads", name)
    with FileLock(note.with_suffix(".lock")):
        if note.exists() and (listing := _read(benchmark, Path(note.read_text(encoding="utf-8")))):
            return listing
        for source, path in download(benchmark, failures):
            if listing := _read(benchmark, path):
                note.write_text(str(path), encoding="utf-8")
                return listing
            failures.append(f"The download from {source} does not have the expected layout: see {path}.")
    return None


def _read(benchmark: Benchmark, place: Path) -> Listing | None:
    """Read what is there; if that is not enough, unpack the benchmark's archives, and then theirs."""
    if not place.exists():
        return None
    files = _files_in(place) if place.is_dir() else {place.name: str(place)}
    if place.name.endswith(
        (".001", ".001.zip")
    ):  # The first part of a zip stands for the files beside it, labels included.
        files = _files_in(place.parent)
    unpacked: set[str] = set()
    for _ in range(2):
        if listing := benchmark.read(files):
            return listing
        archives = [path for path in files.values() if is_archive(path) and path not in unpacked]
        for path in archives:
            if len(files) == 1 or re.search(benchmark.archives, Path(path).name, re.IGNORECASE):
                files = {**files, **_files_in(extract(path))}
                unpacked.add(path)
    return benchmark.read(files)


def _files_in(folder: Path) -> dict[str, str]:
    return {name: f"{folder}/{name}" for name in list_files(folder)}
