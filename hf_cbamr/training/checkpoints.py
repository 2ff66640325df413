"""The loss's file in a training checkpoint, and telling whole checkpoints from interrupted ones."""

import copy
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..artifacts.staging import MODEL_FILES, SEEN_FILE
from ..models.plain import NO_HUB_CODE, quiet
from ..models.processes import gather

LOSS_STATE_NAME = "loss_state.safetensors"
FORMAT_VERSION = 1
# The trainer's state goes first: half of a checkpoint must not look whole.
_WRITTEN = (
    TRAINER_STATE_NAME,
    LOSS_STATE_NAME,
    SEEN_FILE,
    *MODEL_FILES,
    "training_args.bin",
    "rng_state*.pth",
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "generation_config.json",
    "chat_template.jinja",
    "README.md",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "*.model",
)


def save_loss_state(modules: nn.Module, signature: dict[str, Any], checkpoint: str | os.PathLike) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in modules.state_dict().items()}
    metadata = {"format_version": str(FORMAT_VERSION), "signature": json.dumps(signature)}
    save_file(tensors, Path(checkpoint, LOSS_STATE_NAME), metadata)


def has_loss_state(checkpoint: str | os.PathLike) -> bool:
    return Path(checkpoint, LOSS_STATE_NAME).is_file()


def check_loss_state(signature: dict[str, Any], checkpoint: str | os.PathLike) -> None:
    """Refuse a checkpoint whose loss had other settings than `signature`."""
    path = Path(checkpoint, LOSS_STATE_NAME)
    if not path.is_file():
        raise ValueError(
            f"{checkpoint} has no {LOSS_STATE_NAME}, so training cannot go on from it: its run finished without "
            "--save_total_limit, or it was saved with save_only_model or by another trainer. Start a new run with it "
            "as the model."
        )
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"{checkpoint} has format version {metadata['format_version']}, and this hf-cbamr reads up to "
            f"{FORMAT_VERSION}. Upgrade hf-cbamr."
        )
    current = json.loads(json.dumps(signature))
    changes = [
        f"{name} was {saved!r} and is now {current.get(name)!r}"
        for name, saved in json.loads(metadata["signature"]).items()
        if saved != current.get(name)
    ]
    if changes:
        raise ValueError(
            f"Cannot resume from {checkpoint}: {'; '.join(changes)}. Restore the settings, or start a new run in "
            "another output_dir."
        )


def read_signature(checkpoint: str | os.PathLike) -> dict[str, Any] | None:
    if not has_loss_state(checkpoint):
        return None
    with safe_open(Path(checkpoint, LOSS_STATE_NAME), "pt") as file:
        return json.loads(file.metadata().get("signature", "{}"))


def load_loss_state(modules: nn.Module, checkpoint: str | os.PathLike) -> None:
    modules.load_state_dict(load_file(Path(checkpoint, LOSS_STATE_NAME)))


def load_renamed_weights(model: PreTrainedModel, checkpoint: str | os.PathLike) -> None:
    """Some models, such as ViT, save weights under other names. `Trainer` skips those; `from_pretrained` maps them."""
    own = model.state_dict()
    saved: dict[str, torch.Tensor] = {}
    for path in Path(checkpoint).glob("model*.safetensors"):
        saved |= load_file(path)
    if not saved or not saved.keys() <= own.keys():
        with quiet(), torch.random.fork_rng(devices=[]):
            config = copy.deepcopy(model.config)  # the saved one may leave out the number of outputs
            rebuilt = type(model).from_pretrained(
                checkpoint, config=config, ignore_mismatched_sizes=True, **NO_HUB_CODE
            )
        # Layers that the user put in are not in the rebuilt model, and were saved under their own names.
        saved |= {
            name: weight
            for name, weight in rebuilt.state_dict().items()
            if name in own and weight.shape == own[name].shape
        }
    model.load_state_dict({name: weight for name, weight in saved.items() if name in own}, strict=False)


def is_whole(checkpoint: str | os.PathLike) -> bool:
    """The trainer's state is written last, so a checkpoint is whole if that file is."""
    try:
        json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def list_checkpoints(output_dir: str | os.PathLike) -> list[Path]:
    """The folders with a checkpoint's exact name, by step. A copy such as checkpoint-2-best is the user's."""
    folders = [one for one in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", one.name)]
    return sorted(filter(Path.is_dir, folders), key=_step_of)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def is_ours(checkpoint: Path) -> bool:
    return any((checkpoint / name).is_file() for name in (SEEN_FILE, LOSS_STATE_NAME))


def last_whole_checkpoint(output_dir: str | os.PathLike) -> str | None:
    return next((str(folder) for folder in reversed(list_checkpoints(output_dir)) if is_whole(folder)), None)


def last_common_checkpoint(output_dir: str | os.PathLike) -> str | None:
    """The last one that is whole for every process. A crash may have left one machine a step ahead."""
    own = [folder.name for folder in list_checkpoints(output_dir) if is_whole(folder)]
    common = set(own).intersection(*gather(own))
    return next((str(Path(output_dir, name)) for name in reversed(own) if name in common), None)


def update_best(state: TrainerState, args: TrainingArguments) -> None:
    """A run may resume with another metric, such as the recall at a new rate, which the old best value would outbid.

    The best is then chosen again, among the checkpoints that are left and whose logs have the new metric.
    """
    key = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    values = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
    if state.best_global_step is None or values.get(state.best_global_step) == state.best_metric:
        return
    folders = {_step_of(folder): folder for folder in list_checkpoints(args.output_dir) if is_whole(folder)}
    steps = [step for step in folders if step in values and math.isfinite(values[step])]
    choose = max if args.greater_is_better else min
    best_step = choose(steps, key=values.__getitem__, default=None)
    state.best_global_step = best_step
    state.best_metric = values.get(best_step)
    state.best_model_checkpoint = None if best_step is None else str(folders[best_step])


def remove_checkpoint(folder: Path) -> None:
    """Delete the files that a trainer writes. Any others stay, with their folder."""
    if folder.is_symlink():
        return
    for pattern in _WRITTEN:
        for path in folder.glob(pattern):
            path.unlink()
    with suppress(OSError):
        folder.rmdir()
