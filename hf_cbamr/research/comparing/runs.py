"""Train the runs of a comparison, and keep each one's outputs so that none is trained twice."""

import io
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
from ...data.cache import read_entry, write_entry
from ...data.checks import digest_of_inputs
from ...data.splits import digest_of, read_column
from ...fitting.options import FitSpec
from ...fitting.settings import build_model
from ...losses import LOSSES, num_outputs, read_out, resolve_head
from ...metrics import FewNegativesWarning
from ...models.processes import broadcast
from ...scorers.shared_scoring import from_first_process
from ...training.checkpoints import last_common_checkpoint
from ...training.frozen import Features, FrozenBackbone, StandardizedHead
from ...training.inspection import find_groups
from ...training.last_blocks import only_last_blocks
from ...training.trainer import CBAMRTrainer
from .folds import Fold

_HIDDEN_WIDTH, _DROPOUT = 128, 0.2


class Runs:
    """Each run's validation and test outputs are a file in `folder`, named after its data and settings."""

    def __init__(self, rows: Dataset, folder: Path, trainer_class: type[CBAMRTrainer] = CBAMRTrainer) -> None:
        self.rows, self.folder, self.trainer_class = rows, folder, trainer_class
        self.label_names, self.labels = rows.features["label"].names, np.array(read_column(rows, "label"))
        self._digest = digest_of({"all": rows}) + digest_of_inputs(rows)
        self._features: dict[str, torch.Tensor] = {}

    def scores(self, settings: Mapping[str, Any], fold: Fold) -> dict[str, np.ndarray]:
        """The cut scores of the fold's validation and test rows, trained now unless they were before."""
        args = (spec := FitSpec(settings)).args
        head = resolve_head(args.loss, args.head)
        path = self.folder / f"{self._key(spec, head, fold)}.scores"
        if stored := broadcast(read_entry(path)):
            logits = dict(np.load(io.BytesIO(stored)))
        else:
            logits = self._train(spec.replace(output_dir=str(path.with_suffix(""))), fold)
            if args.process_index == 0:
                self.folder.mkdir(parents=True, exist_ok=True)
                np.savez(content := io.BytesIO(), **logits)  # type: ignore[arg-type]
                write_entry(path, content.getvalue())
            args.distributed_state.wait_for_everyone()
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        size = len(self.label_names)
        return {split: read_out(args.loss, torch.from_numpy(one), size, head).numpy() for split, one in logits.items()}

    def _key(self, spec: FitSpec, head: str, fold: Fold) -> str:
        key, args = spec.key() | {"head": head}, spec.args
        if not args.load_best_model_at_end:
            # No read-out or cut takes part in choosing a checkpoint, so the read-outs of one loss share their training.
            outputs = num_outputs(args.loss, len(self.label_names), head)
            key |= {"loss": LOSSES[args.loss].loss.__name__, "head": outputs, "save_strategy": None, "cuts": None}
        groups = read_column(self.rows, find_groups(self.rows, args.fairness_column)[0]) if args.fairness else None
        model = [digest_of_file(file) for name in MODEL_FILES if (file := Path(spec.recipe.model, name)).is_file()]
        parts = [part.tolist() for part in (fold.train, fold.validation, fold.test)]
        return digest_of_json([key, groups, model, self._digest, parts, self.trainer_class.__name__])[:16]

    def _train(self, spec: FitSpec, fold: Fold) -> dict[str, np.ndarray]:
        recipe, args, parts = spec.recipe, spec.trainer_args(), (fold.train, fold.validation, fold.test)
        if recipe.frozen:
            features = self._embed(spec)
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
            model, processor = build_model(spec, train)
            options = {"processing_class": processor}
        trainer = self.trainer_class(
            model, args, train_dataset=train, eval_dataset=validation, labels=self.label_names, **options
        )
        trainer.remove_callback(PrinterCallback)
        with warnings.catch_warnings(), only_last_blocks(model, recipe.trainable_blocks, repeats=False):
            warnings.simplefilter("ignore", FewNegativesWarning)  # said once, of the pooled rows
            trainer.train(last_common_checkpoint(args.output_dir))
            return {"validation": trainer.predict(validation).predictions, "test": trainer.predict(test).predictions}

    def _embed(self, spec: FitSpec) -> torch.Tensor:
        recipe, args = spec.recipe, spec.args
        if (
            key := repr([recipe.model, recipe.pretrained, recipe.image_size, recipe.depth, args.pixel_window])
        ) not in self._features:
            model, processor = build_model(spec, self.rows, seed=0)
            # A text classifier's pooler may be untrained, so the tokens are averaged instead.
            backbone = FrozenBackbone(model.to(args.device), processor, mean_tokens=True)
            self._features[key] = from_first_process(lambda: backbone.features(self.rows).features)
        return self._features[key]
