"""Unpack zip and tar archives into the cache, once, and never outside their own folder."""

import io
import logging
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock

from ..cache import cache_entry
from ..files import file_stamp

logger = logging.getLogger(__name__)

MAX_BYTES = 10**12
MAX_FILES = 10_000_000
_ZIP_SUFFIXES = (".zip", ".zip.001")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# A part of a zip, as it is or wrapped in a zip of its own, as Kaggle serves single files.
_PART = re.compile(r"(?P<whole>.*\.zip)\.(?P<number>\d{3})(?P<wrapper>\.zip)?", re.IGNORECASE)
_UTF8_NAMES = 0x800
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, KeyError)


def is_archive(name: str | Path) -> bool:
    """Whether the name is that of an archive, or of the first part of a zip cut into parts."""
    part = _PART.fullmatch(str(name))
    if part:
        return part["number"] == "001"
    return str(name).lower().endswith(_ZIP_SUFFIXES + _TAR_SUFFIXES)


def extract(archive: str | Path) -> Path:
    """Return a folder in the cache with the archive's files. Several processes may ask at once."""
    archive = Path(archive).absolute()
    parts = _parts_of(archive)
    target = cache_entry("archives", "|".join(f"{part.resolve()}:{file_stamp(part)}" for part in parts))
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            logger.info("Unpacking %s into %s", archive, target)
            partial = target.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                _unpack(parts, partial)
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return target


def _parts_of(archive: Path) -> list[Path]:
    if not archive.is_file():
        raise FileNotFoundError(f"There is no archive at {archive}.")
    first = _PART.fullmatch(archive.name)
    if not first:
        return [archive]
    names: dict[int, str] = {}
    for name in sorted(os.listdir(archive.parent)):
        part = _PART.fullmatch(name)
        if part and part["whole"] == first["whole"]:
            names.setdefault(int(part["number"]), name)
    missing = [number for number in range(1, max(names)) if number not in names]
    if missing:
        raise FileNotFoundError(f"{first['whole']}.{missing[0]:03d} is missing. Put every part in {archive.parent}.")
    return [archive.with_name(names[number]) for number in sorted(names)]


def _unwrapped(part: Path, folder: Path) -> Path:
    """The part itself, which is written into `folder` if it comes in a zip of its own."""
    found = _PART.fullmatch(part.name)
    if not found or not found["wrapper"]:
        return part
    unwrapped = folder / part.stem
    with zipfile.ZipFile(part) as wrapper:
        member = wrapper.infolist()[0]
        _check_size(part, 1, member.file_size, shutil.disk_usage(folder).free)
        with wrapper.open(member) as content, unwrapped.open("wb") as file:
            shutil.copyfileobj(content, file)
    return unwrapped


def _unpack(parts: list[Path], folder: Path) -> None:
    archive = parts[0]
    try:
        if archive.name.lower().endswith(_ZIP_SUFFIXES):
            _unzip(parts, folder)
        else:
            _untar(archive, folder)
    except _DAMAGE as error:
        is_in_parts = _PART.fullmatch(archive.name)
        advice = f"Check that its last part is {parts[-1].name}" if is_in_parts else "Check that it is whole"
        raise ValueError(f"Cannot unpack {archive}: {error}. {advice}, or unpack it yourself.") from error


def _check_size(archive: Path, files: int, size: int, free: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        raise ValueError(
            f"{archive} holds at least {files:,} files and {size:,} bytes; the limits are {MAX_FILES:,} and "
            f"{MAX_BYTES:,}. If you trust it, unpack it yourself and pass the folder."
        )
    if size > free:
        raise ValueError(
            f"{archive} needs at least {size:,} bytes and the cache's disk has {free:,} free. "
            "Set HF_CBAMR_CACHE to a folder on a larger disk."
        )


def _safe_name(archive: Path, name: str) -> str:
    path = PureWindowsPath(name)  # Reads both kinds of slash, and drive letters.
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{archive} holds {name!r}, which points outside its folder. Repack it without that.")
    return path.as_posix()


def _unzip(parts: list[Path], folder: Path) -> None:
    with (
        tempfile.TemporaryDirectory(prefix=".parts-", dir=folder) as scratch,
        io.BufferedReader(_JoinedParts([_unwrapped(part, Path(scratch)) for part in parts]), 1 << 16) as joined,
        zipfile.ZipFile(joined) as archive,
    ):
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        size = sum(member.file_size for member in members)
        _check_size(parts[0], len(members), size, shutil.disk_usage(folder).free)
        for member in members:
            member.filename = _safe_name(parts[0], _name_of(member))
        archive.extractall(folder, members)


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and Python then reads them as code page 437."""
    if member.flag_bits & _UTF8_NAMES:
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _untar(path: Path, folder: Path) -> None:
    with tarfile.open(path) as archive:
        archive.extractall(folder, _checked_members(archive, path, folder), filter="data")
        # tarfile takes a missing or damaged header for the end. Reading on also makes gzip verify its checksum.
        stream: Any = archive.fileobj
        stream.seek(archive.offset)
        ending = stream.read(1 << 20)
        if len(ending) < tarfile.BLOCKSIZE or any(ending):
            raise EOFError("it is cut short or damaged")


def _checked_members(members: Iterable[tarfile.TarInfo], archive: Path, folder: Path) -> Iterator[tarfile.TarInfo]:
    """A tar has no index, so its files are checked as they come."""
    free = shutil.disk_usage(folder).free
    size = 0
    files = (member for member in members if not member.isdir())
    for count, member in enumerate(files, start=1):
        if not (member.isfile() or member.islnk()):
            raise ValueError(f"{archive} holds the link or device {member.name!r}. Repack it with tar -h.")
        size += member.size
        _check_size(archive, count, size, free)
        yield member.replace(name=_safe_name(archive, member.name), deep=False)


class _JoinedParts(io.RawIOBase):
    """Several files read as one, so that a zip in parts needs no joined copy on disk."""

    def __init__(self, parts: list[Path]) -> None:
        self._parts = [(part, part.stat().st_size) for part in parts]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        end = sum(size for _, size in self._parts)
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: end}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("the archive is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        offset = self._position
        for part, size in self._parts:
            if offset < size:
                with part.open("rb") as file:
                    file.seek(offset)
                    count = file.readinto(buffer)
                self._position += count
                return count
            offset -= size
        return 0
