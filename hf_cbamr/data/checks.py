"""Find unreadable images before training, and take the digests that reveal duplicates."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from tqdm.auto import tqdm

from .files import cache_entry, file_stamp, shared_folders
from .images import open_image
from .rows import Listing, Row, some_of
from .splits import read_column

if TYPE_CHECKING:
    from datasets import Dataset

# Part of the cache key: raise it when the record's layout, or what counts as readable, changes.
_RECORD_VERSION = 1
_CHUNK, _FILES_AT_ONCE = 256, 16_384
_DIGEST_LENGTH = 20

Finding = str | ValueError  # A readable input's digest, or why it is unreadable.


def check_rows(listing: Listing, *, skip_unreadable: bool) -> tuple[list[Row], list[str]]:
    """Return the readable rows and the digest of each one's input."""
    inputs: list[Any] = [row.input for row in listing.rows]
    if listing.modality == "text":
        findings: list[Finding] = [_inspect_text(text) for text in inputs]
    elif listing.stored_images is None:
        findings = _inspect_files(inputs)
    else:
        stored = list(_inspect_all(listing.stored_images, "image"))
        findings = [stored[position] for position in inputs]

    problems = [
        f"  {row.id}: {found}" for row, found in zip(listing.rows, findings, strict=True) if not isinstance(found, str)
    ]
    if problems:
        count = f"{len(problems):,} of {len(findings):,} {listing.modality}s"
        details = "\n".join(problems[:10]) + ("\n  ..." if len(problems) > 10 else "")
        if len(problems) == len(findings):
            raise ValueError(f"{count} are unreadable:\n{details}")
        if not skip_unreadable:
            raise ValueError(
                f"{count} are unreadable:\n{details}\nRepair or remove them, or leave them out with --skip_unreadable."
            )
        warnings.warn(f"Skipped {count} as unreadable:\n{details}", stacklevel=2)
    rows = [row for row, found in zip(listing.rows, findings, strict=True) if isinstance(found, str)]
    return rows, [found for found in findings if isinstance(found, str)]


def content_digests(dataset: "Dataset") -> list[str]:
    """The digest of each row's image or text. An unreadable one raises."""
    if "image" not in dataset.column_names:
        return [_digest(text.encode()) for text in read_column(dataset, "text")]
    findings: list[Finding] = []
    for table in dataset.select_columns(["image"]).with_format("arrow").iter(_FILES_AT_ONCE):
        images = table["image"].to_pylist()
        are_files = not any(image["bytes"] for image in images)
        findings += _inspect_files([image["path"] for image in images]) if are_files else _inspect_all(images)
    for problem in (found for found in findings if isinstance(found, ValueError)):
        raise problem
    return list(map(str, findings))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _inspect_text(text: str) -> Finding:
    try:
        return _digest(text.encode()) if text else ValueError("It is empty.")
    except UnicodeEncodeError:
        return ValueError("It holds half of a character, as when a text is cut inside an emoji.")


def _inspect(image: dict[str, Any] | None) -> Finding:
    if not image or not (image.get("bytes") or image.get("path")):
        return ValueError("It names no image.")
    try:
        open_image(image, min_size=1)
    except ValueError as error:
        return ValueError(str(error))  # A fresh one: the traceback would keep the decoded pixels alive.
    if image.get("bytes"):
        return _digest(image["bytes"])
    with open(image["path"], "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def _inspect_all(images: "Sequence[Any] | Dataset", column: str | None = None) -> Iterator[Finding]:
    # In chunks, so that memory does not grow with the number of images.
    progress = tqdm(total=len(images), desc="Checking images", unit="image", delay=2, leave=False)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, progress:
        for start in range(0, len(images), _CHUNK):
            chunk: Any = images[start : start + _CHUNK]
            chunk = chunk[column] if column else chunk
            yield from pool.map(_inspect, chunk)
            progress.update(len(chunk))


def _inspect_files(paths: list[str]) -> list[Finding]:
    """Inspect only the files that are new, or whose size or time of change differs from the cached record."""
    if misnamed := [path for path in paths if not path.isascii() and re.search("[\ud800-\udfff]", path)]:
        raise ValueError(f"These file names are not valid UTF-8: {some_of(map(ascii, misnamed))}. Rename them.")
    stamps = {path: _stamp_if_present(path) for path in paths}
    home = shared_folders(path.replace(os.sep, "/") for path, stamp in stamps.items() if stamp)
    record_file = cache_entry("checked", f"{_RECORD_VERSION}:{'/'.join(home)}")
    with FileLock(record_file.with_suffix(".lock")):
        try:
            record = json.loads(record_file.read_bytes())
        except (FileNotFoundError, ValueError):  # Absent or cut short: it is rebuilt.
            record = {}
        findings: dict[str, Finding] = {
            path: record[path][1] for path, stamp in stamps.items() if path in record and record[path][0] == stamp
        }
        fresh = [path for path in stamps if path not in findings]
        findings.update(zip(fresh, _inspect_all([{"path": path} for path in fresh]), strict=True))
        if passed := [path for path in fresh if isinstance(findings[path], str)]:
            record.update((path, (stamps[path], findings[path])) for path in passed)
            record_file.write_text(json.dumps(record))
    return [findings[path] for path in paths]


def _stamp_if_present(path: str) -> str | None:
    try:
        return file_stamp(path)
    except (OSError, ValueError):
        return None
