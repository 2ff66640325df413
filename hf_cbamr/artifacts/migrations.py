"""Bring what earlier releases stored with an export into today's form. No other code for exports knows a release."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..metrics import Calibration
from .staging import RESULTS_FILE, read_json


def migrate_export(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of a marker or of results.json with today's keys. The seal is checked on the file as it is."""
    stored = dict(stored)
    if stored.get("calibration"):
        stored["calibration"] = Calibration.from_dict(stored["calibration"]).to_dict()
    if "loss" in stored and "subject_column" not in stored:  # such a ranker has these only in its run's command
        words = _command_in(folder)
        named = words[words.index("--subject_column") + 1] if "--subject_column" in words[:-1] else None
        stored |= {"subject_column": named, "reverse": stored.get("reverse") or "--reverse" in words}
    if "loss" in stored and stored["format_version"] == 1:
        stored |= {"reduced_jpegs": True}
    return stored


def _command_in(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return shlex.split(read_json(folder / RESULTS_FILE)["run"]["command"])
    return []
