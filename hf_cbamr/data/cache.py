"""The cache: one root, one way to name an entry, and a limit on its size. A damaged entry is a miss."""

import hashlib
import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

_KINDS = ("archives", "auto", "checked", "downloads", "features", "scores", "tables")
_DEFAULT_GIGABYTES, _CHECKSUM_BYTES = 20, 16


def cache_dir() -> Path:
    """The root of the cache. Deleting it costs only time."""
    if chosen := os.environ.get("HF_CBAMR_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf-cbamr"


def cache_entry(kind: str, key: str) -> Path:
    """The path for `key` among the entries of a `kind`. It is not evicted while this process lives."""
    folder = cache_dir() / kind
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        for own in (path for name in _KINDS if (path := folder.parent / name).is_dir()):
            if own.stat().st_mode & 0o077:
                own.chmod(own.stat().st_mode & 0o700)
        entry = folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
        with FileLock(folder.parent / "eviction.lock", mode=0o600):
            if kind in ("archives", "tables", "features"):  # data sets point into these, or they are being filled
                _claim(entry, os.getpid())
            if entry.exists():
                os.utime(entry)
            else:
                _evict_once(folder.parent)
    except OSError as error:
        raise ValueError(f"Cannot write to {folder} ({error}). Set HF_CBAMR_CACHE to a writable folder.") from error
    return entry


def read_entry(entry: Path) -> bytes | None:
    """What `write_entry` wrote, or None if that is absent or damaged."""
    with suppress(OSError):
        stored = entry.read_bytes()
        if xxhash.xxh3_128_digest(content := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
            return content
    return None


def write_entry(entry: Path, content: bytes) -> None:
    with suppress(OSError), entry.open("wb") as file:  # without the entry, the next run only takes longer
        file.writelines([xxhash.xxh3_128_digest(content), content])


def evict(root: Path) -> None:
    """Delete the entries that were used longest ago, until the cache is within HF_CBAMR_CACHE_GB."""
    entries = [path for kind in _KINDS for path in (root / kind).glob("*") if path.suffix not in (".lock", ".claim")]
    sizes = {entry: _size_of(entry) for entry in entries if entry.suffix != ".partial"}
    excess = sum(sizes.values()) - 1e9 * float(os.environ.get("HF_CBAMR_CACHE_GB") or _DEFAULT_GIGABYTES)
    claimed = {claim.name.partition(".")[0] for claim in root.glob("*/*.claim") if _is_held(claim)}
    for entry in sorted(sizes, key=os.path.getmtime):
        if excess > 0 and entry.name not in claimed:
            doomed = entry.replace(entry.with_suffix(".evicted"))  # half of a folder must not pass for an entry
            shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()
            excess -= sizes[entry]


_evict_once = cache(evict)


@cache
def _claim(entry: Path, process: int) -> FileLock:
    (lock := FileLock(entry.with_suffix(f".{process}.claim"), thread_local=False)).acquire()
    return lock


def _is_held(claim: Path) -> bool:
    try:
        with FileLock(claim, timeout=0):
            pass
    except Timeout:
        return True
    claim.unlink(missing_ok=True)
    return False


def _size_of(entry: Path) -> int:
    size = 0
    for path in [entry, *entry.rglob("*")]:
        with suppress(FileNotFoundError):  # another process may be replacing it
            size += path.lstat().st_size
    return size
