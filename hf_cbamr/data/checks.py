"""Find unreadable images before training, and take the fingerprints that reveal duplicates."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from filelock import FileLock
from pyarrow import feather
from tqdm.auto import tqdm

from ..modalities.fingerprints import SKETCH_SIDE, Fingerprint, digest, of_image, of_text
from ..modalities.images import decode_image
from .cache import cache_entry, read_entry, write_entry
from .files import file_stamp, shared_folders
from .rows import Listing, Row, some_of
from .splits import read_column

if TYPE_CHECKING:
    from datasets import Dataset

# Part of the cache key: raise it when the record's layout, or what counts as readable, changes.
_RECORD_VERSION = 4
_RECORD_COLUMNS = ["path", "stamp", *Fingerprint._fields]
_CHUNK = 256

Finding = Fingerprint | ValueError  # That of a readable input, or why it is unreadable.


def check_rows(listing: Listing, *, skip_unreadable: bool) -> tuple[list[Row], list[Fingerprint]]:
    """Return the readable rows and the fingerprint of each one's input."""
    inputs: list[Any] = [row.input for row in listing.rows]
    if listing.modality == "text":
        findings: list[Finding] = [
            _inspect_text(_joined(text, row.text_pair)) for text, row in zip(inputs, listing.rows, strict=True)
        ]
    elif listing.stored_images is None:
        findings = _inspect_files(inputs)
    else:
        chunks = (chunk["image"] for chunk in listing.stored_images.iter(_CHUNK))
        stored = list(_inspect_all(chunks, len(listing.stored_images)))
        findings = [stored[position] for position in inputs]

    problems = [
        f"  {row.id}: {found}"
        for row, found in zip(listing.rows, findings, strict=True)
        if isinstance(found, ValueError)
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
    rows = [row for row, found in zip(listing.rows, findings, strict=True) if isinstance(found, Fingerprint)]
    return rows, [found for found in findings if isinstance(found, Fingerprint)]


def fingerprints_of(dataset: "Dataset") -> list[Fingerprint]:
    """Those of each row's image or text. An unreadable input raises."""
    if "image" not in dataset.column_names:
        columns = [read_column(dataset, name) for name in ("text", "text_pair") if name in dataset.column_names]
        findings = [_inspect_text(_joined(*parts)) for parts in zip(*columns, strict=True)]
    else:
        images = dataset.select_columns(["image"]).with_format("arrow")
        paths = paths_of(dataset)
        stored = (table["image"].to_pylist() for table in images.iter(_CHUNK))
        findings = _inspect_files(paths) if all(paths) else list(_inspect_all(stored, len(paths)))
    for problem in (found for found in findings if isinstance(found, ValueError)):
        raise ValueError(f"An input is unreadable. {problem}")
    return [found for found in findings if isinstance(found, Fingerprint)]


def paths_of(dataset: "Dataset") -> list[str]:
    """Each row's image file, or "" if it has none."""
    if "image" not in dataset.column_names:
        return [""] * len(dataset)
    tables = dataset.select_columns(["image"]).with_format("arrow").iter(_CHUNK)
    return [_path_of(image) for table in tables for image in table["image"].to_pylist()]


def digest_of_inputs(dataset: "Dataset") -> str:
    return digest("".join(found.digest for found in fingerprints_of(dataset)).encode())


def _path_of(image: Any) -> str:
    """Empty unless the image is just a file."""
    if isinstance(image, dict):
        return "" if image.get("bytes") else image.get("path") or ""
    return image if isinstance(image, str) else ""


def _joined(text: str | None, text_pair: str | None = None) -> str | None:
    return f"{text}\0{text_pair}" if text and text_pair else text


def _inspect_text(text: str | None) -> Finding:
    try:
        return of_text(text) if text else ValueError("It is empty.")
    except UnicodeEncodeError:
        return ValueError("It holds half of a character, as when a text is cut inside an emoji.")


def _inspect(image: Any) -> Finding:
    content = image.get("bytes") if isinstance(image, dict) else image if isinstance(image, bytes) else None
    if not (content or _path_of(image)):
        return ValueError("It names no image.")
    try:
        decoded = decode_image(image, 4 * SKETCH_SIDE)
    except ValueError as error:
        return ValueError(str(error))  # A fresh one: the traceback would keep the decoded pixels alive.
    return of_image(digest(content or Path(_path_of(image)).read_bytes()), decoded)


def _inspect_all(chunks: Iterable[Sequence[Any]], total: int) -> Iterator[Finding]:
    # In chunks, so that memory does not grow with the number of images.
    progress = tqdm(total=total, desc="Checking images", unit="image", delay=2, leave=False)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, progress:
        for chunk in chunks:
            yield from pool.map(_inspect, chunk)
            progress.update(len(chunk))


def _inspect_files(paths: list[str]) -> list[Finding]:
    """Inspect only the files that are new, or that have changed since the cached record was made."""
    if misnamed := [path for path in paths if not path.isascii() and re.search("[\ud800-\udfff]", path)]:
        raise ValueError(f"These file names are not valid UTF-8: {some_of(map(ascii, misnamed))}. Rename them.")
    stamps = {path: _stamp_if_present(path) for path in paths}
    home = shared_folders(path.replace(os.sep, "/") for path, stamp in stamps.items() if stamp)
    record_file = cache_entry("checked", f"{_RECORD_VERSION}:{'/'.join(home)}")
    with FileLock(record_file.with_suffix(".lock")):
        record = _read_record(record_file)
        findings: dict[str, Finding] = {
            path: record[path][1] for path, stamp in stamps.items() if path in record and record[path][0] == stamp
        }
        fresh = [path for path in stamps if path not in findings]
        chunks = (fresh[start : start + _CHUNK] for start in range(0, len(fresh), _CHUNK))
        findings.update(zip(fresh, _inspect_all(chunks, len(fresh)), strict=True))
        if passed := {p: (stamps[p], found) for p in fresh if isinstance(found := findings[p], Fingerprint)}:
            rows = ((path, stamp, *found) for path, (stamp, found) in (record | passed).items())
            table, content = pa.table(list(zip(*rows, strict=True)), _RECORD_COLUMNS), io.BytesIO()
            feather.write_feather(table, content)
            write_entry(record_file, content.getvalue())
    return [findings[path] for path in paths]


def _read_record(path: Path) -> dict[str, tuple[str | None, Fingerprint]]:
    if (content := read_entry(path)) is None:
        return {}
    columns = [column.to_pylist() for column in feather.read_table(io.BytesIO(content), _RECORD_COLUMNS).columns]
    return {name: (stamp, Fingerprint(*found)) for name, stamp, *found in zip(*columns, strict=True)}


def _stamp_if_present(path: str) -> str | None:
    try:
        return file_stamp(path)
    except (OSError, ValueError):
        return None
