"""Atomic exports. A JSON marker lists an export's files, and a folder without it is not an export."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

RANKER_FILE = "ranker.json"
VERIFIER_FILE = "verifier.json"
CARD_FILE = "README.md"
RESULTS_FILE = "results.json"
PREDICTIONS_FILE = "test_predictions.csv"
REPORT_FILE = "report.html"
SPLIT_LIST_FILE = "splits.csv"

# Evidence is true of one export and goes when that is replaced. The private part names single rows.
PUBLIC_EVIDENCE = (CARD_FILE, RESULTS_FILE)
EVIDENCE = (*PUBLIC_EVIDENCE, PREDICTIONS_FILE, REPORT_FILE)
_BESIDE_THE_MODEL = (*EVIDENCE, SPLIT_LIST_FILE)


def to_json(value: Any) -> Any:
    """Plain Python values, with null for what is undefined or infinite."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Restore it from a copy or export again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object, found {type(content).__name__}.")
    return content


def check_version(content: Mapping[str, Any], path: Path, newest_version: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path} has format_version {version!r}; it was not written by hf-cbamr.")
    if version > newest_version:
        raise ValueError(
            f"{path} has format version {version}, and this hf-cbamr reads up to {newest_version}. Upgrade hf-cbamr."
        )


def listed_files(content: Mapping[str, Any], path: Path) -> list[str]:
    """The files that a marker lists. Markers come from the Hub too, so no name may lead out of the folder."""
    files = content.get("files")
    if not isinstance(files, list) or not all(_is_plain_name(name) for name in files):
        raise ValueError(f'{path}: "files" should list the names of files beside it, found {files!r}.')
    return files


def marker_in(folder: Path) -> str:
    return VERIFIER_FILE if (folder / VERIFIER_FILE).is_file() else RANKER_FILE


def read_marker(folder: Path, marker: str, newest_version: int | None = None) -> dict[str, Any]:
    """Read the marker of an export, checking that the export is whole and of a version that we know."""
    path = folder / marker
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {marker}, so it is not a finished export. Give the output folder of a finished run; "
            "its checkpoint-* folders are only for resuming."
        )
    content = read_json(path)
    if newest_version is not None:
        check_version(content, path, newest_version)
    if missing := [name for name in listed_files(content, path) if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}, listed in {marker}. Copy the whole export.")
    return content


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another place, or replace it with --overwrite (overwrite=True in Python)."
        )


@contextmanager
def staged_export(
    folder: str | os.PathLike[str], marker: str, metadata: Mapping[str, Any], *, overwrite: bool = False
) -> Iterator[Path]:
    """Yield an empty folder to save into, then make its files the export in `folder`.

    `marker` receives `metadata` and the list of the model's files. The old export is untouched until the new one
    is on disk. The old marker leaves first and the new one arrives last, so a mix of the two never loads. Other
    files in `folder`, such as checkpoints, stay.
    """
    folder = Path(folder)
    refuse_existing(folder / marker, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the destination, because only a move within one file system is atomic.
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=folder) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new
        names = sorted(path.name for path in new.iterdir())
        write_json(new / marker, {**metadata, "files": [name for name in names if name not in _BESIDE_THE_MODEL]})
        for name in (*names, marker):
            _settle(new / name, like=new / marker)
        refuse_existing(folder / marker, overwrite)  # another process may have finished meanwhile
        leaving = dict.fromkeys([*_previous_export(folder / marker), *names])
        moves = [(folder / name, old / name) for name in leaving if (folder / name).is_file()]
        _move_all_or_none(moves + [(new / name, folder / name) for name in (*names, marker)])


def _settle(path: Path, like: Path) -> None:
    """Give a file the usual permissions (safetensors writes private ones), and put it on disk against a power cut."""
    with suppress(OSError):  # some mounted file systems have no permissions
        shutil.copymode(like, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _previous_export(marker: Path) -> list[str]:
    if not marker.exists():
        return []
    names = [marker.name, *EVIDENCE]
    with suppress(ValueError):  # a damaged marker must not block its replacement
        names += listed_files(read_json(marker), marker)
    return names


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.replace(source)
        raise


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\\:")
