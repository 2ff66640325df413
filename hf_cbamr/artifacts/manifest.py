"""ranker.json: what turns a plain checkpoint into a ranker. docs/hub.md describes the format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import __version__
from ..metrics import Calibration
from ..metrics.drift import Reference
from .staging import RANKER_FILE, read_marker

FORMAT_VERSION = 2
_SINCE_FORMAT_2 = ("reverse", "guess_thresholds", "reduced_jpegs")


@dataclass(frozen=True)
class Manifest:
    labels: list[str]
    loss: str
    head: str
    modality: str
    calibration: Calibration | None
    reverse: bool = False
    guess_thresholds: list[float] | None = None
    reduced_jpegs: bool = True  # as in format 1
    reference: Reference | None = None
    mirror: bool = False
    subject_column: str | None = None
    group_column: str | None = None  # in each of whose groups the rates are certified
    num_groups: int | None = None

    def to_dict(self) -> dict[str, Any]:
        header = {"format_version": FORMAT_VERSION, "written_by": f"hf-cbamr {__version__}"}
        parts = {"calibration": self.calibration, "reference": self.reference}
        return header | vars(self) | {name: part and part.to_dict() for name, part in parts.items()}


def read_manifest(folder: Path) -> Manifest:
    stored = read_marker(folder, RANKER_FILE, FORMAT_VERSION)
    try:
        calibration = Calibration.from_dict(stored["calibration"]) if stored["calibration"] else None
        added = {name: stored[name] for name in _SINCE_FORMAT_2 if stored["format_version"] > 1}
        added["mirror"] = bool(stored.get("mirror"))
        added |= {name: stored.get(name) for name in ("subject_column", "group_column", "num_groups")}
        added["reference"] = Reference(**stored["reference"]) if stored.get("reference") else None
        return Manifest(
            list(stored["labels"]), stored["loss"], stored["head"], stored["modality"], calibration, **added
        )
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / RANKER_FILE} is damaged ({type(error).__name__}: {error}). Restore it or export again."
        ) from None
