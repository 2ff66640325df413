"""Let an unfinished run of an earlier release go on as it began. No other code for checkpoints knows a release."""

import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import SCHEDULER_NAME

from ..artifacts.staging import marker_in
from ..training.checkpoints import is_whole, last_whole_checkpoint, read_signature

CONVENTIONS, CHOICE = "its conventions", "the settings that auto chose"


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
    staircase: bool = True
    links_all_likeness: bool = False

    def to_dict(self) -> dict[str, Any]:
        """As a checkpoint holds them. One that links all likeness was written without that key."""
        stored = asdict(self)
        if self.links_all_likeness:
            del stored["links_all_likeness"]
        return stored


RELEASE_3 = Conventions(links_all_likeness=True)
RELEASE_2 = replace(RELEASE_3, preset="default", allow_uncertified=True, own_ids=False, staircase=False)
RELEASE_1 = replace(RELEASE_2, calibration_size=0.1, link_copies=False, whole_image=False, shares_batch=False)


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
        return replace(RELEASE_3, **signature[CONVENTIONS])
    if "the inputs' digest" in signature:
        return replace(RELEASE_2, preset="auto") if "the choice" in signature else RELEASE_2
    return RELEASE_1


def choice_to_resume(output_dir: Any, wanted: Any) -> dict[str, Any] | None:
    """What `auto` chose for the run that is resumed."""
    checkpoint = checkpoint_to_resume(output_dir, wanted)
    signature = (checkpoint and is_whole(checkpoint) and read_signature(checkpoint)) or {}
    if CHOICE in signature:
        return signature[CHOICE]
    if "the choice" not in signature:
        return None
    # Release 2 put it in words, and let the clock end the training.
    pattern = r"(.*?)(?: at (\d+) pixels)?(?:, cut to (\d+) blocks)?, training \D*(\d+)?.*"
    model, *numbers = re.findall(pattern, signature["the choice"])[0]
    size, depth, blocks = (int(number) if number else None for number in numbers)
    schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
    settings = {"model": model, "image_size": size, "depth": depth, "trainable_blocks": blocks}
    settings["max_steps"] = math.ceil(schedule["last_epoch"] / schedule["lr_lambdas"][0]["progress"])
    settings |= {"learning_rate": schedule["base_lrs"][0], "augment": "none" if blocks else "light"}
    return {"settings": settings, "signature": {"the choice": signature["the choice"]}}
