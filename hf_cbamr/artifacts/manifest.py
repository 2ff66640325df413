"""ranker.json: what turns a plain checkpoint into a ranker. docs/hub.md describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import __version__
from ..metrics import Calibration
from .staging import RANKER_FILE, read_marker

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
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


def read_manifest(folder: Path) -> Manifest:
    stored = read_marker(folder, RANKER_FILE, FORMAT_VERSION)
    try:
        calibration = Calibration.from_dict(stored["calibration"]) if stored["calibration"] else None
        return Manifest(list(stored["labels"]), stored["loss"], stored["head"], stored["modality"], calibration)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / RANKER_FILE} is damaged ({type(error).__name__}: {error}). Restore it or export again."
        ) from None
