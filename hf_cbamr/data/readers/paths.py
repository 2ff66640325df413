"""Find the files that a table's image paths mean, wherever and on whatever system the table was written."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from ...modalities.texts import fold
from ..files import is_clutter, is_image, shared_folders
from ..rows import some_of

_SAMPLE = 50
_MOST_PADDED_DIGITS = 12
# Label Studio's local files and uploads, and file URLs.
_LOCAL_ADDRESS = re.compile(r"(https?://[^/]+)?/data/(local-files/?\?d=|upload/(\d+/)?)|file://(/(?=[A-Za-z]:))?")
_REMOTE_ADDRESS = re.compile(r"(https?|s3|gs|hf)://")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def portable_path(written: str) -> str:
    """A path with forward slashes. The address of a local file, as labelling tools write it, gives its path."""
    address = _LOCAL_ADDRESS.match(written)
    if address:
        written = unquote(written[address.end() :])
    return posixpath.normpath(written.replace("\\", "/")) if written else ""


def _without(path: str, folders: int) -> str:
    return "/".join(path.split("/")[folders:])


def image_ids(written: Sequence[str]) -> list[str]:
    """Names for the rows that say nothing of the machine: absolute paths lose the folders that they all share."""
    paths = [portable_path(path) for path in written]
    absolute = all(re.match(r"/|[A-Za-z]:/", path) for path in paths if path)
    dropped = len(shared_folders(paths)) if absolute else 0
    return [_without(path, dropped) for path in paths]


def locate_images(written: Sequence[str], base: Path, table_name: str) -> list[str]:
    """The absolute path for each written one. A file that is missing gets the path where it should be.

    Paths count from ``base``. If none is there, one other reading is chosen for the whole table: without the leading
    folders that all paths share (another machine's ``C:/data/``), or from a subfolder of ``base``. Rows are never
    matched one by one, which could put a namesake in a missing file's place.
    """
    _refuse_remote_addresses(written, table_name)
    finder = _Finder()
    root = str(base.absolute())
    subfolders = sorted(entry.path for entry in os.scandir(root) if entry.is_dir() and not is_clutter(entry.name))
    paths = [portable_path(path) for path in written]
    folder, paths = _choose_reading(paths, root, subfolders, finder, table_name)

    files = []
    missing_numbers = []
    for path in paths:
        if not path:
            files.append("")
            continue
        file = finder.find(folder, path) or finder.find(folder, unquote(path))
        if file is None and path.isdigit():
            missing_numbers.append(path)
        files.append(file or os.path.join(folder, path))
    if missing_numbers:  # A spreadsheet treats a whole column alike, so one is enough.
        _refuse_dropped_zeros(missing_numbers[0], [folder, *subfolders], finder, table_name)
    return files


def _refuse_remote_addresses(written: Sequence[str], table_name: str) -> None:
    for path in written:
        if _REMOTE_ADDRESS.match(path) and not _LOCAL_ADDRESS.match(path):
            raise ValueError(f"{table_name} holds addresses such as {path}. Download the images and list their paths.")


def _choose_reading(
    paths: list[str], root: str, subfolders: list[str], finder: "_Finder", table_name: str
) -> tuple[str, list[str]]:
    """The folder and the paths from it, in the first reading that finds any file of a sample."""
    filled = [row for row, path in enumerate(paths) if path]
    step = max(1, len(filled) // _SAMPLE)
    sample = filled[::step]
    table_stem = fold(Path(table_name).stem)
    for folders, names in _readings(paths, root, subfolders):
        hits = [folder for folder in folders if any(finder.find(folder, names[row]) for row in sample)]
        # Beside train.csv and test.csv, train/ and test/ may well use the same names.
        hits = [hit for hit in hits if table_stem in fold(Path(hit).name)] or hits
        if len(hits) > 1:
            raise ValueError(f"The images of {table_name} could be those in {some_of(hits)}. Choose with --data_dir.")
        if hits:
            return hits[0], names
    return root, paths


def _readings(paths: list[str], root: str, subfolders: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The folders to look in and the paths to look for, the likeliest first."""
    yield [root], paths
    for dropped in range(1, len(shared_folders(paths)) + 1):
        yield [root], [_without(path, dropped) for path in paths]
    yield subfolders, paths
    # An upload gets a random prefix, and a tool may encode the spaces in a plain path.
    originals = [_UPLOAD_PREFIX.sub("", unquote(path)) for path in paths]
    if originals != paths:
        yield [root], originals
        yield subfolders, originals


def _refuse_dropped_zeros(number: str, folders: list[str], finder: "_Finder", table_name: str) -> None:
    for width in range(len(number) + 1, _MOST_PADDED_DIGITS + 1):
        padded = number.zfill(width)
        if any(finder.find(folder, padded) for folder in folders):
            raise ValueError(
                f"{table_name} names the image {number}, and the file is called {padded}: a spreadsheet has dropped "
                "the leading zeros. Take the column from the original again, formatted as text."
            )


class _Finder:
    """Looks a path up as Windows and macOS would: whatever its letter case or Unicode form. The suffix is optional."""

    def __init__(self) -> None:
        self._entries = cache(self._list)

    def find(self, folder: str, path: str) -> str | None:
        exact = os.path.join(folder, path)
        if os.path.isfile(exact):
            return os.path.normpath(exact)
        found = "/" if path.startswith("/") else folder
        for part in filter(None, path.split("/")):
            is_exact_folder = os.path.isdir(os.path.join(found, part))
            names = [part] if is_exact_folder else self._entries(found).get(fold(part), [])
            if len(names) != 1:
                return None
            found = os.path.join(found, names[0])
        return os.path.normpath(found) if os.path.isfile(found) else None

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        if not os.path.isdir(folder) or not os.access(folder, os.R_OK):
            return {}
        entries = defaultdict(list)
        for name in os.listdir(folder):
            entries[fold(name)].append(name)
            if is_image(name):
                entries[fold(name.rpartition(".")[0])].append(name)
        return entries
