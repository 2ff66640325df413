"""Know whether the last run was saved and then interrupted, so that nobody has seen its alarms or its sheet.

An empty file marks a run from before its state is saved until it has nothing left to write.
"""

from pathlib import Path

_PREFIX = ".unfinished-run-"


def is_unfinished(folder: Path, number: int) -> bool:
    return _marker(folder, number).exists()


def mark_unfinished(folder: Path, number: int) -> None:
    _marker(folder, number).touch()


def mark_finished(folder: Path, number: int) -> None:
    """The run has taken over what earlier ones left. Its own marker goes last."""
    for earlier in range(1, number):
        if is_unfinished(folder, earlier):
            _marker(folder, earlier).unlink(missing_ok=True)
    _marker(folder, number).unlink(missing_ok=True)


def _marker(folder: Path, number: int) -> Path:
    return folder / f"{_PREFIX}{number}"
