"""Write into a user's folder: one writer at a time, all files or none, and never over another's file unasked."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_FILE = ".hf-cbamr.lock"
_STAGING = ".staging-"
_JOURNAL = "arriving.json"
_SECONDS_FOR_A_SWAP = 30
# How safetensors, tokenizers and torch.save say that a write failed; none of them raises OSError.
_FAILED_WRITE = re.compile(r"os error \d+|PytorchStreamWriter|unexpected pos|basic_ios|iostream error")


def refuse_existing(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(
            f"{path} already exists. Choose another place, or replace it with --overwrite (overwrite=True in Python)."
        )


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. What an interrupted one left half done is undone first."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = _lock_of(folder)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or choose another --output_dir.") from None
    try:
        if lock.lock_counter == 1:
            _undo_interrupted(folder)
        yield
    except Exception as error:
        if isinstance(error, OSError | ValueError) or not _FAILED_WRITE.search(str(error)):
            raise
        raise OSError(f"Could not write to {folder} ({error}). Free some space, and run the command again.") from error
    finally:
        _release(lock)
        if is_new:
            with suppress(OSError):  # only if nothing was written
                folder.rmdir()


def recover(folder: Path) -> None:
    """Bring back the files of an export whose replacement was interrupted."""
    if any(folder.glob(f"{_STAGING}*")):
        lock = _lock_of(folder)
        try:
            lock.acquire(timeout=_SECONDS_FOR_A_SWAP)
            try:
                _undo_interrupted(folder)
            finally:
                _release(lock)
        except OSError as error:
            raise ValueError(
                f"{folder} is being written, or a write was interrupted, and its files are in {_STAGING}*. They cannot "
                f"be put back now ({error}). Try again, with the right to write there."
            ) from error


@contextmanager
def staged_files(folder: Path, last: str, *, overwrite: bool, leaving: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to write into, then move its files into `folder`, and remove those that are `leaving`.

    The old files are untouched until the new ones are on disk. The file `last` leaves first and arrives last, so a mix
    of old and new never has it.
    """
    with writing_to(folder):
        refuse_existing(folder / last, overwrite)
        # Inside the destination, because only a move within one file system is atomic.
        scratch = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
        new = scratch / "new"
        old = scratch / "old"
        try:
            new.mkdir()
            old.mkdir()
            yield new
            names = sorted((path.name for path in new.iterdir()), key=lambda name: (name == last, name))
            for name in names:
                refuse_existing(folder / name, overwrite and not (folder / name).is_dir())
                _settle(new / name, like=new / last)
            (scratch / _JOURNAL).write_text(json.dumps({"last": last, "names": names}))
            _settle(scratch / _JOURNAL, like=new / last)
            for name in dict.fromkeys([last, *leaving, *names]):
                if os.path.lexists(folder / name) and not (folder / name).is_dir():
                    (folder / name).replace(old / name)
            for name in names:
                (new / name).replace(folder / name)
        finally:
            _close(scratch)


def _close(scratch: Path) -> None:
    """Undo a swap unless every new file has arrived. It is safe to interrupt this and to start again."""
    folder = scratch.parent
    new = scratch / "new"
    old = scratch / "old"
    journal = {}
    with suppress(FileNotFoundError, ValueError):  # without a whole journal, no new file has moved
        journal = json.loads((scratch / _JOURNAL).read_bytes())
    if any(new.glob("*")):
        for name in journal.get("names", ()):
            if not (new / name).exists():
                (folder / name).replace(new / name)
        for path in sorted(old.glob("*"), key=lambda path: path.name == journal.get("last")):
            path.replace(folder / path.name)
    (scratch / _JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _undo_interrupted(folder: Path) -> None:
    for scratch in folder.glob(f"{_STAGING}*"):
        if scratch.is_dir() and {path.name for path in scratch.iterdir()} <= {"new", "old", _JOURNAL}:
            _close(scratch)


def _settle(path: Path, like: Path) -> None:
    """Give a file the usual permissions (safetensors writes private ones), and put it on disk against a power cut."""
    with suppress(OSError):  # some mounted file systems have no permissions
        shutil.copymode(like, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.resolve() / _LOCK_FILE, is_singleton=True)


def _release(lock: FileLock) -> None:
    if lock.lock_counter == 1:
        with suppress(OSError):  # Windows removes it on release
            os.unlink(lock.lock_file)
    lock.release()
