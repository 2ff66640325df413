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
# Label Studio's local files and uploads, and file URLs.
_LOCAL_ADDRESS = re.compile(r"(https?://[^/]+)?/data/(local-files/?\?d=|upload/(\d+/)?)|file://(/(?=[A-Za-z]:))?")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def portable_path(written: str) -> str:
    """A path with forward slashes. The address of a local file, as labelling tools write it, gives its path."""
    if address := _LOCAL_ADDRESS.match(written):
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
    paths = [portable_path(path) for path in written]
    if addresses := [
        one for one in written if re.match(r"(https?|s3|gs|hf)://", one) and not _LOCAL_ADDRESS.match(one)
    ]:
        raise ValueError(
            f"{table_name} holds addresses such as {addresses[0]}. Download the images and list their paths."
        )
    finder, root = _Finder(), str(base.absolute())
    subfolders = [entry.path for entry in os.scandir(root) if entry.is_dir() and not is_clutter(entry.name)]
    filled = [row for row, path in enumerate(paths) if path]
    sample = filled[:: max(1, len(filled) // _SAMPLE)]

    def readings() -> Iterator[tuple[list[str], list[str]]]:
        for dropped in range(len(shared_folders(paths)) + 1):
            yield [root], [_without(path, dropped) for path in paths] if dropped else paths
        yield sorted(subfolders), paths
        # An upload gets a random prefix, and a tool may encode the spaces in a plain path.
        if (originals := [_UPLOAD_PREFIX.sub("", unquote(path)) for path in paths]) != paths:
            yield from (([root], originals), (sorted(subfolders), originals))

    for folders, names in readings():
        hits = [folder for folder in folders if any(finder.find(folder, names[row]) for row in sample)]
        # Beside train.csv and test.csv, train/ and test/ may well use the same names.
        hits = [hit for hit in hits if fold(Path(table_name).stem) in fold(Path(hit).name)] or hits
        if len(hits) > 1:
            raise ValueError(f"The images of {table_name} could be those in {some_of(hits)}. Choose with --data_dir.")
        if hits:
            root, paths = hits[0], names
            break
    found = [path and (finder.find(root, path) or finder.find(root, unquote(path))) for path in paths]
    for path in (path for path, file in zip(paths, found, strict=True) if not file and path.isdigit()):
        padded = (path.zfill(width) for width in range(len(path) + 1, 13))
        if original := next((name for name in padded for one in (root, *subfolders) if finder.find(one, name)), None):
            raise ValueError(
                f"{table_name} names the image {path}, and the file is called {original}: a spreadsheet has dropped "
                "the leading zeros. Take the column from the original again, formatted as text."
            )
        break  # a spreadsheet treats a whole column alike
    return [file or (path and os.path.join(root, path)) for path, file in zip(paths, found, strict=True)]


class _Finder:
    """Looks a path up as Windows and macOS would: whatever its letter case or Unicode form. The suffix is optional."""

    def __init__(self) -> None:
        self._entries = cache(self._list)

    def find(self, folder: str, path: str) -> str | None:
        if os.path.isfile(exact := os.path.join(folder, path)):
            return os.path.normpath(exact)
        found = "/" if path.startswith("/") else folder
        for part in filter(None, path.split("/")):
            names = [part] if os.path.isdir(os.path.join(found, part)) else self._entries(found).get(fold(part), [])
            if len(names) != 1:
                return None
            found = os.path.join(found, names[0])
        return os.path.normpath(found) if os.path.isfile(found) else None

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        entries = defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []:
            entries[fold(name)].append(name)
            if is_image(name):
                entries[fold(name.rpartition(".")[0])].append(name)
        return entries
