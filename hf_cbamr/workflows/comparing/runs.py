"""Train the runs of a comparison, and keep each one's outputs so that none is trained twice."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import nn
from transformers import PrinterCallback, set_seed

from ...artifacts.digests import digest_of_file, digest_of_json
from ...artifacts.staging import MODEL_FILES
from ...data.checks import digest_of_inputs, fingerprints_of
from ...data.splits import digest_of, read_column
from ...losses import LOSSES, num_outputs, read_out, resolve_head
from ...metrics import FewNegativesWarning
from ...training.checkpoints import last_whole_checkpoint
from ...training.config import CBAMRConfig
from ...training.frozen import Features, FrozenBackbone, StandardizedHead
from ...training.inspection import find_groups
from ...training.last_blocks import only_last_blocks
from ...training.trainer import CBAMRTrainer
from ..presets import RecipeArguments, split_settings
from ..settings import build_model
from .folds import Fold

FORMAT_VERSION = 1
_UNRECORDED = ""
_HIDDEN_WIDTH, _DROPOUT = 128, 0.2
# These change how a run is carried out, not what it yields.
_INCIDENTAL = {
    *("output_dir", "num_threads", "dataloader_num_workers", "dataloader_persistent_workers", "channels_last"),
    *("disable_tqdm", "logging_steps", "logging_strategy", "hub_token"),
}


def _model_of(path: Path) -> str | None:
    """The digest of the local model that a stored run started from; None if there is no such run."""
    if not path.exists():
        return None
    with np.load(path) as stored:
        return str(stored.get("model", _UNRECORDED))


class Runs:
    """Each run's validation and test outputs are a file in `folder`, named after its data and settings."""

    def __init__(self, rows: Dataset, folder: Path, trainer_class: type[CBAMRTrainer] = CBAMRTrainer) -> None:
        self.rows, self.folder, self.trainer_class = rows, folder, trainer_class
        self.label_names, self.labels = rows.features["label"].names, np.array(read_column(rows, "label"))
        self._digest = digest_of({"all": rows})
        # Without named subjects, the subjects are digests of the inputs already.
        if read_column(rows, "subject") != [found.digest for found in fingerprints_of(rows)]:
            self._digest += digest_of_inputs(rows)
        # Release 1 cropped images, and a comparison that it began goes on alike.
        self._whole_image = _UNRECORDED not in map(_model_of, folder.glob("?" * 16 + ".npz"))
        self._features: dict[tuple, torch.Tensor] = {}

    def scores(self, settings: Mapping[str, Any], fold: Fold) -> dict[str, np.ndarray]:
        """The cut scores of the fold's validation and test rows, trained now unless they were before."""
        recipe, args = split_settings(settings)
        head = resolve_head(args.loss, args.head)
        identity = self._identity(settings, args, head, fold)
        path = self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.npz"
        model = digest_of_json(
            [digest_of_file(file) for name in MODEL_FILES if (file := Path(recipe.model, name)).is_file()]
        )
        if _model_of(path) not in (model, _UNRECORDED):
            args.output_dir = f"{path.with_suffix('')}-{model[:8]}"
            logits = self._train(recipe, args, fold)
            if args.should_save:
                self.folder.mkdir(parents=True, exist_ok=True)
                partial = path.with_suffix(f".{os.getpid()}.npz")
                np.savez(partial, format_version=FORMAT_VERSION, settings=identity, model=model, **logits)  # type: ignore[arg-type]
                partial.replace(path)
                shutil.rmtree(args.output_dir, ignore_errors=True)
            args.distributed_state.wait_for_everyone()
        with np.load(path) as stored:
            outputs = {split: torch.from_numpy(stored[split]) for split in ("validation", "test")}
        return {split: read_out(args.loss, out, len(self.label_names), head).numpy() for split, out in outputs.items()}

    def _identity(self, settings: Mapping[str, Any], args: CBAMRConfig, head: str, fold: Fold) -> str:
        identity = (
            {name: getattr(args, name) for name in CBAMRConfig.__annotations__}
            | dict(settings)
            | {"loss": args.loss, "head": head}
        )
        if args.loss != "cbamr":
            for name in ("sigma", "gamma", "cache_size", "rank_by", "pointwise_weight"):
                del identity[name]
        for name in ("target_fnr", "cuts", "pixel_window"):  # later settings, which must not rename the stored runs
            if identity[name] is None:
                del identity[name]
        if not args.fairness:
            del identity["fairness_weight"]
        else:
            identity["groups"] = digest_of_json(read_column(self.rows, find_groups(self.rows, args.fairness_column)[0]))
        if not args.load_best_model_at_end:
            # No read-out takes part in choosing a checkpoint, so the read-outs of one loss share their training.
            outputs = num_outputs(args.loss, len(self.label_names), head)
            del identity["save_strategy"]
            identity |= {"loss": LOSSES[args.loss].loss.__name__, "head": outputs}
        rows = hashlib.sha256(repr([part.tolist() for part in (fold.train, fold.validation, fold.test)]).encode())
        identity |= {"data": self._digest, "fold": rows.hexdigest()[:16], "format_version": FORMAT_VERSION}
        identity |= {"frozen": settings.get("frozen", False), "trainer": self.trainer_class.__name__}
        return json.dumps({name: identity[name] for name in sorted(identity.keys() - _INCIDENTAL)}, default=str)

    def _train(self, recipe: RecipeArguments, args: CBAMRConfig, fold: Fold) -> dict[str, np.ndarray]:
        parts = (fold.train, fold.validation, fold.test)
        if recipe.frozen:
            features = self._embed(recipe, args)
            train, validation, test = (Features(features[part], torch.from_numpy(self.labels[part])) for part in parts)
            if args.fairness:
                train.add_groups(self.rows.select(fold.train), args.fairness_column)
            set_seed(args.seed)
            outputs = num_outputs(args.loss, len(self.label_names), resolve_head(args.loss, args.head))
            layers = nn.Linear(features.shape[1], _HIDDEN_WIDTH), nn.GELU(), nn.Linear(_HIDDEN_WIDTH, outputs)
            model = StandardizedHead(nn.Sequential(nn.Dropout(_DROPOUT), *layers), train.features)
            options = {"data_collator": dict}
        else:
            train, validation, test = (self.rows.select(part) for part in parts)
            model, processor = build_model(recipe, args, train, whole_image=self._whole_image)
            options = {"processing_class": processor}
        trainer = self.trainer_class(
            model, args, train_dataset=train, eval_dataset=validation, labels=self.label_names, **options
        )
        trainer.remove_callback(PrinterCallback)
        with warnings.catch_warnings(), only_last_blocks(model, recipe.trainable_blocks, repeats=False):
            warnings.simplefilter("ignore", FewNegativesWarning)  # said once, of the pooled rows
            trainer.train(last_whole_checkpoint(args.output_dir))
            return {"validation": trainer.predict(validation).predictions, "test": trainer.predict(test).predictions}

    def _embed(self, recipe: RecipeArguments, args: CBAMRConfig) -> torch.Tensor:
        if (key := (recipe.model, recipe.pretrained, recipe.image_size)) not in self._features:
            model, processor = build_model(recipe, args, self.rows, seed=0, whole_image=self._whole_image)
            # A text classifier's pooler may be untrained, so the tokens are averaged instead.
            backbone = FrozenBackbone(model.to(args.device), processor, mean_tokens=True)
            self._features[key] = backbone.features(self.rows).features
        return self._features[key]
