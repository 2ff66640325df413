"""Bring a stored calibration into today's format."""

from typing import Any

FORMAT_VERSION = 2
# What thresholds of format 1 were, in the keys that format 2 added.
_IMPLIED_BY_FORMAT_1 = {
    "grading": "chained",
    "borrowed": None,
    "misses": None,
    "each": None,
    "rate_per": "subject",
    "basis": "assumed",
    "margin": 0.0,
}


def in_current_format(stored: dict[str, Any]) -> dict[str, Any]:
    version = stored["format_version"]
    if version == 1:
        return stored | _IMPLIED_BY_FORMAT_1
    if version > FORMAT_VERSION or not stored.keys() >= _IMPLIED_BY_FORMAT_1.keys():
        raise ValueError(
            f"These thresholds claim format version {version}, and are not in formats 1 to {FORMAT_VERSION}, which "
            "this hf-cbamr reads. Upgrade hf-cbamr, or restore them."
        )
    return stored
