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

_HIDDEN_WIDTH = 128
_DROPOUT = 0.2


class Runs:
    """Each run's validation and test outputs are a file in `folder`, named after its data and settings."""

    def __init__(self, rows: Dataset, folder: Path, trainer_class: type[CBAMRTrainer] = CBAMRTrainer) -> None:
        self.rows = rows
        self.folder = folder
        self.trainer_class = trainer_class
        self.label_names = rows.features["label"].names
        self.labels = np.array(read_column(rows, "label"))
        self._digest = digest_of({"all": rows}) + digest_of_inputs(rows)
        self._features: dict[str, torch.Tensor] = {}

    def scores(self, settings: Mapping[str, Any], fold: Fold) -> dict[str, np.ndarray]:
        """The cut scores of the fold's validation and test rows, trained now unless they were before."""
        spec = FitSpec(settings)
        loss = spec.args.loss
        head = resolve_head(loss, spec.args.head)
        path = self.folder / f"{self._key(spec, head, fold)}.scores"
        stored = broadcast(read_entry(path))
        outputs = dict(np.load(io.BytesIO(stored))) if stored else self._train_and_store(spec, fold, path)
        return {
            split: read_out(loss, torch.from_numpy(logits), len(self.label_names), head).numpy()
            for split, logits in outputs.items()
        }

    def _train_and_store(self, spec: FitSpec, fold: Fold, path: Path) -> dict[str, np.ndarray]:
        checkpoints = path.with_suffix("")
        outputs = self._train(spec.replace(output_dir=str(checkpoints)), fold)
        if spec.args.process_index == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = io.BytesIO()
            np.savez(content, validation=outputs["validation"], test=outputs["test"])
            write_entry(path, content.getvalue())
        spec.args.distributed_state.wait_for_everyone()
        shutil.rmtree(checkpoints, ignore_errors=True)
        return outputs

    def _key(self, spec: FitSpec, head: str, fold: Fold) -> str:
        args = spec.args
        key = spec.key() | {"head": head}
        if not args.load_best_model_at_end:
            # No read-out or cut takes part in choosing a checkpoint, so the read-outs of one loss share their training.
            outputs = num_outputs(args.loss, len(self.label_names), head)
            key |= {"loss": LOSSES[args.loss].loss.__name__, "head": outputs, "save_strategy": None, "cuts": None}
        groups = None
        if args.fairness:
            group_column = find_groups(self.rows, args.fairness_column)[0]
            groups = read_column(self.rows, group_column)
        model_files = [Path(spec.recipe.model, name) for name in MODEL_FILES]
        model_digests = [digest_of_file(path) for path in model_files if path.is_file()]
        parts = [part.tolist() for part in fold.parts.values()]
        return digest_of_json([key, groups, model_digests, self._digest, parts, self.trainer_class.__name__])[:16]

    def _train(self, spec: FitSpec, fold: Fold) -> dict[str, np.ndarray]:
        recipe = spec.recipe
        args = spec.trainer_args()
        if recipe.frozen:
            features = self._embed(spec)
            labels = torch.from_numpy(self.labels)
            train, validation, test = (Features(features[part], labels[part]) for part in fold.parts.values())
            if args.fairness:
                train.add_groups(self.rows.select(fold.train), args.fairness_column)
            set_seed(args.seed)
            outputs = num_outputs(args.loss, len(self.label_names), resolve_head(args.loss, args.head))
            model = _new_head(train.features, outputs)
            options = {"data_collator": dict}
        else:
            train, validation, test = (self.rows.select(part) for part in fold.parts.values())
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
        recipe = spec.recipe
        args = spec.args
        key = repr([recipe.model, recipe.pretrained, recipe.image_size, recipe.depth, args.pixel_window])
        if key not in self._features:
            model, processor = build_model(spec, self.rows, seed=0)
            # A text classifier's pooler may be untrained, so the tokens are averaged instead.
            backbone = FrozenBackbone(model.to(args.device), processor, mean_tokens=True)
            self._features[key] = from_first_process(lambda: backbone.features(self.rows).features)
        return self._features[key]


def _new_head(training_features: torch.Tensor, outputs: int) -> StandardizedHead:
    """The small network that a frozen comparison trains, so that the losses have something to shape."""
    layers = nn.Sequential(
        nn.Dropout(_DROPOUT),
        nn.Linear(training_features.shape[1], _HIDDEN_WIDTH),
        nn.GELU(),
        nn.Linear(_HIDDEN_WIDTH, outputs),
    )
    return StandardizedHead(layers, training_features)
