"""Let an unfinished run of an earlier release go on as it began. No other code for checkpoints knows a release."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..artifacts.staging import marker_in
from ..training.checkpoints import is_whole, last_whole_checkpoint, read_signature

CONVENTIONS = "its conventions"


@dataclass(frozen=True)
class Conventions:
    """How a run reads, splits and batches its rows, and its defaults. The defaults here are those of a new run."""

    preset: str = "auto"
    calibration_size: float | None = None
    allow_uncertified: bool = False
    own_ids: bool = True
    link_copies: bool = True
    whole_image: bool = True
    shares_batch: bool = True


def checkpoint_to_resume(output_dir: Any, wanted: Any) -> Any:
    """What `--resume_from_checkpoint` names. The last weights of a finished run are nothing to resume."""
    if wanted is not True:
        return wanted
    last = last_whole_checkpoint(output_dir) if output_dir else None
    is_spent = last and read_signature(last) is None and Path(output_dir, marker_in(Path(output_dir))).exists()
    return None if is_spent else last


def migrate_checkpoint(output_dir: Any, wanted: Any) -> Conventions:
    """The conventions of the run that is resumed."""
    checkpoint = checkpoint_to_resume(output_dir, wanted)
    signature = read_signature(checkpoint) if checkpoint and is_whole(checkpoint) else None
    if signature is None or "the splits' digest" not in signature:
        return Conventions()
    if CONVENTIONS in signature:
        return Conventions(**signature[CONVENTIONS])
    if "the inputs' digest" in signature:  # release 2
        return Conventions("auto" if "the choice" in signature else "default", None, True, False)
    return Conventions("default", 0.1, True, False, False, False, False)
