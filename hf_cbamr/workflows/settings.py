"""From a command's options to its data and its training settings."""

import logging
import warnings
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import set_seed

from ..data.benchmarks import BENCHMARKS
from ..data.options import DataOptions
from ..data.splits import modality_of_data
from ..losses import output_names, resolve_head
from ..models.loading import load_model
from ..models.processors import fit_processor
from ..models.vocabulary import model_that_reads
from ..training.config import CBAMRConfig
from .machine import default_workers, gpu_precision, has_bf16_units, set_threads, warn_of_unusable_gpu
from .presets import SMALL_IMAGE_MODEL, RecipeArguments, preset_settings

logger = logging.getLogger(__name__)

SETTINGS = {field.name for arguments in (RecipeArguments, CBAMRConfig) for field in fields(arguments)}
_PROCESS_SETTINGS = ("use_cpu", "ddp_backend", "ddp_timeout")


def check_names(chosen: dict[str, Any]) -> None:
    if unknown := sorted(chosen.keys() - SETTINGS):
        raise ValueError(f"There is no option {unknown[0]!r}. The names are those of `hf-cbamr train --help`.")


def load_run(
    data: DataOptions, preset: str, chosen: dict[str, Any], *, keeps_batch: bool = False, **how: Any
) -> tuple[DatasetDict, dict[str, Any]]:
    """The data, split as `how` says, and the settings that the user, the benchmark and the preset come to for it."""
    check_names(chosen)
    processes = CBAMRConfig(**{name: chosen[name] for name in _PROCESS_SETTINGS if name in chosen})
    set_threads(processes, chosen.get("num_threads"))
    warn_of_unusable_gpu(processes, chosen.get("use_cpu", False))
    # The caches have locks, so one process downloads, unpacks and checks. A barrier here could time out.
    splits = data.load(
        **how, max_rows=chosen.get("max_train_samples"), before_reading=partial(_try_model, preset, chosen)
    )

    defaults: dict[str, Any] = {"dataloader_num_workers": default_workers(processes)}
    if (benchmark := BENCHMARKS.get(data.name)) and chosen.get(
        "loss", "fh" if preset == "auto" else "cbamr"
    ) == "cbamr":
        defaults["cache_size"] = benchmark.cache_size
    modality, bf16_units = modality_of_data(splits["train"]), has_bf16_units(processes)
    settings = preset_settings(preset, modality, defaults | chosen, has_bf16_units=bf16_units)
    if modality == "text" and "model" in settings.keys() - chosen.keys():
        settings["model"] = model_that_reads(settings["model"], splits["train"])
    if not chosen.keys() & {"bf16", "fp16"}:
        settings |= gpu_precision(processes)
    if processes.world_size > 1 and "per_device_train_batch_size" not in chosen and not keeps_batch:
        # A preset's learning rate is for its batch in all.
        settings["per_device_train_batch_size"] = each = max(
            2, settings["per_device_train_batch_size"] // processes.world_size
        )
        logger.info(
            "The batch is %d in all: %d on each of %d processes.",
            each * processes.world_size,
            each,
            processes.world_size,
        )
    return splits, settings


def _try_model(preset: str, chosen: dict[str, Any], modality: str) -> None:
    """Checking many images takes minutes, and a model that cannot be loaded should not wait for that."""
    settings = preset_settings(preset, modality, chosen)
    if modality == "image":
        options = {"image_size": settings.get("image_size"), "pretrained": settings.get("pretrained", True)}
        with warnings.catch_warnings(action="ignore"):  # the run loads it again, and warns
            load_model(settings.get("model") or SMALL_IMAGE_MODEL, modality=modality, output_names=["score"], **options)


def default_folder(data: DataOptions, kind: str) -> str:
    return str(Path("runs", f"{Path(data.name).absolute().stem}-{kind}"))


def build_model(
    recipe: RecipeArguments, args: CBAMRConfig, train: Dataset, seed: int | None = None, *, whole_image: bool = True
) -> tuple[Any, Any]:
    """The model with a seeded new head for the objective, and its processor."""
    set_seed(args.seed if seed is None else seed)
    names = output_names(args.loss, train.features["label"].names, resolve_head(args.loss, args.head))
    options: dict[str, Any] = {"image_size": recipe.image_size, "pretrained": recipe.pretrained}
    model, processor = load_model(recipe.model, modality=modality_of_data(train), output_names=names, **options)
    # Release 1's unfinished runs go on with the preprocessing that they began with.
    return model, fit_processor(processor, train if whole_image else None, args.pixel_window, whole_image=whole_image)
