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
# Data sets point into these, or they are filled bit by bit, so a process claims those that it uses.
_CLAIMED_KINDS = ("archives", "tables", "features")
_DEFAULT_GIGABYTES = 20
_CHECKSUM_BYTES = 16


def cache_dir() -> Path:
    """The root of the cache. Deleting it costs only time."""
    chosen = os.environ.get("HF_CBAMR_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf-cbamr"


def cache_entry(kind: str, key: str) -> Path:
    """The path for `key` among the entries of a `kind`. It is not evicted while this process lives."""
    root = cache_dir()
    folder = root / kind
    entry = folder / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        _keep_private(root)
        with FileLock(root / "eviction.lock", mode=0o600):
            if kind in _CLAIMED_KINDS:
                _claim(entry, os.getpid())
            if entry.exists():
                os.utime(entry)  # Eviction goes by the time of last use.
            else:
                _evict_once(root)
    except OSError as error:
        raise ValueError(f"Cannot write to {folder} ({error}). Set HF_CBAMR_CACHE to a writable folder.") from error
    return entry


def read_entry(entry: Path) -> bytes | None:
    """What `write_entry` wrote, or None if that is absent or damaged."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    checksum = stored[:_CHECKSUM_BYTES]
    content = stored[_CHECKSUM_BYTES:]
    return content if xxhash.xxh3_128_digest(content) == checksum else None


def write_entry(entry: Path, content: bytes) -> None:
    with suppress(OSError), entry.open("wb") as file:  # without the entry, the next run only takes longer
        file.writelines([xxhash.xxh3_128_digest(content), content])


def evict(root: Path) -> None:
    """Delete the entries that were used longest ago, until the cache is within HF_CBAMR_CACHE_GB."""
    entries = [path for kind in _KINDS for path in (root / kind).glob("*") if path.suffix not in (".lock", ".claim")]
    sizes = {entry: _size_of(entry) for entry in entries if entry.suffix != ".partial"}
    gigabytes = float(os.environ.get("HF_CBAMR_CACHE_GB") or _DEFAULT_GIGABYTES)
    excess = sum(sizes.values()) - 1e9 * gigabytes
    claimed = {claim.name.partition(".")[0] for claim in root.glob("*/*.claim") if _is_held(claim)}
    for entry in sorted(sizes, key=os.path.getmtime):
        if excess > 0 and entry.name not in claimed:
            _delete(entry)
            excess -= sizes[entry]


_evict_once = cache(evict)


def _keep_private(root: Path) -> None:
    """Entries are made from users' data, so only their owner may open them."""
    for kind in _KINDS:
        folder = root / kind
        if not folder.is_dir():
            continue
        mode = folder.stat().st_mode
        if mode & 0o077:
            folder.chmod(mode & 0o700)


def _delete(entry: Path) -> None:
    # Renamed first, because half of a folder must not pass for an entry.
    evicted = entry.replace(entry.with_suffix(".evicted"))
    if evicted.is_dir():
        shutil.rmtree(evicted)
    else:
        evicted.unlink()


@cache
def _claim(entry: Path, process: int) -> FileLock:
    """Caching the lock keeps it held until the process ends."""
    lock = FileLock(entry.with_suffix(f".{process}.claim"), thread_local=False)
    lock.acquire()
    return lock


def _is_held(claim: Path) -> bool:
    """Whether the process that made this claim still lives. If not, the claim is deleted."""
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
