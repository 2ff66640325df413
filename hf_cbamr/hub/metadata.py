"""ranker.json: what turns a plain checkpoint into a ranker. docs/hub.md describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import __version__
from ..metrics import Calibration
from ..report import evidence
from .staging import RANKER_FILE, RESULTS_FILE, check_version, read_json, read_marker

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Metadata:
    labels: list[str]
    loss: str
    head: str
    modality: str
    calibration: Calibration | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "written_by": f"hf-cbamr {__version__}",
            "modality": self.modality,
            "labels": self.labels,
            "loss": self.loss,
            "head": self.head,
            "calibration": self.calibration.to_dict() if self.calibration else None,
        }


def read_metadata(folder: Path) -> Metadata:
    stored = read_marker(folder, RANKER_FILE, FORMAT_VERSION)
    try:
        calibration = Calibration.from_dict(stored["calibration"]) if stored["calibration"] else None
        return Metadata(list(stored["labels"]), stored["loss"], stored["head"], stored["modality"], calibration)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / RANKER_FILE} is damaged ({type(error).__name__}: {error}). Restore it or export again."
        ) from None


def read_results(folder: Path) -> dict[str, Any] | None:
    """The evidence beside an export, if there is any."""
    path = folder / RESULTS_FILE
    if not path.is_file():
        return None
    results = read_json(path)
    if "labels" not in results or "format_version" not in results:  # another tool's file of the same name
        return None
    check_version(results, path, evidence.FORMAT_VERSION)
    return results
