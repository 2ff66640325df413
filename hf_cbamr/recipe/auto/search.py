"""Train the candidates that a choice allows, and keep the one that ranks some set-aside training rows best."""

import copy
import logging
import time
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler

from ...artifacts.redaction import public_name
from ...data.checks import digest_of_inputs
from ...data.seen import SeenRows
from ...data.splits import assign_folds, digest_of, modality_of_data, read_column
from ...losses import resolve_head
from ...losses.registry import outputs_are_scores
from ...metrics import partial_auc
from ...metrics.budget import per_cut
from ...models.blocks import find_blocks
from ...models.digests import digest_of_model
from ...training.config import budget_for, lowest_fpr
from ...training.frozen import Features, FrozenBackbone
from ...training.head import SECOND_STAGE_LOSS, LinearHead, fit_head, refine_head, tune_head
from ...training.inspection import find_groups
from ...training.last_blocks import only_last_blocks
from ...training.paced import PacedTrainer
from ...training.teacher import TEACHER_COLUMN
from ..fitting import Fitted, ranker_of
from ..memo import Memo
from ..options import FitSpec
from ..runs import keeps_checkpoints, remove_checkpoints, run_trainer
from .backbones import build
from .sizing import FEW_BLOCKS, Choice, Sizing, Speed, seconds_to_finish, time_model

logger = logging.getLogger(__name__)

_CHECKED_SHARE, _MOST_CHECKED_ROWS = 1 / 7, 1000
_LEAST_RANGE_OF_RATES = 0.2
_LEAST_SECONDS_TO_TRAIN = 5.0
# Without augmentation, a long training overfits. It meets this many rows, within the least and most epochs.
_LONGEST_TRAINING = {"image": (16_000, 3, 8), "text": (16_000, 3, 4)}
_RATE_FOR_FEW_BLOCKS, _LEAST_RATE, _RATE_FOR_CONVOLUTIONS = 2e-4, 3e-5, 1e-3
_HEAD, _SECOND_STAGE, _TRAINED = "A converged head, F&H", "That head, then CBA-MR", "Fine-tuning from that head"


@dataclass
class Search:
    """`fit` for `--preset auto`. `given` are the user's options.

    The time up to `deadline`, on the monotonic clock, is shared among `fits` calls.
    """

    given: Mapping[str, Any]
    deadline: float
    fits: int = 1

    def __call__(self, splits: DatasetDict, spec: FitSpec, learnt: SeenRows) -> Fitted:
        start, train, recipe, args = time.monotonic(), splits["train"], spec.recipe, spec.args
        end, self.fits = start + (self.deadline - start) / self.fits, max(1, self.fits - 1)
        allows_linear_probe = _allows_linear_probe(spec)
        held_out = sum(map(len, splits.values())) - len(train)
        # What is remembered has seen exactly these training rows, and no others.
        taught = read_column(train, TEACHER_COLUMN) if recipe.teacher else None
        groups = read_column(train, find_groups(train, args.fairness_column)[0]) if args.fairness else None
        rows = digest_of({"train": train}), digest_of_inputs(train), taught, groups
        memo = Memo.of(spec).with_key(*rows, "loss" in self.given)
        # A choice that was made without a model, as it could not be downloaded, only serves to finish that run.
        if (stored := memo.read()) and (args.resume_from_checkpoint or not stored["lacks_a_model"]):
            logger.info("As an earlier run chose: %s.", choice := Choice(**stored["choice"]))
        else:
            choice = (sizing := Sizing(train, held_out, spec, end)).choose()
            memo.write({"choice": asdict(choice), "lacks_a_model": sizing.lacks_a_model})
        model, processor = build(choice.model, choice.image_size, choice.depth, spec, train)
        spec = self._settled(spec, model, choice, train)

        memo = memo.with_key(asdict(choice), digest_of_model(model, processor))
        if (found := memo.read()) and (weights := memo.read_weights()):
            logger.info("An earlier run trained this model on the same rows. --overwrite would train anew.")
            model.load_state_dict(weights)
        else:
            trial = _Trial(model, processor, splits, spec, learnt, allows_linear_probe, "loss" not in self.given)
            found = trial.run(choice, end, held_out)
            memo.write_weights(model.state_dict())
            memo.write(found)
        if not keeps_checkpoints(self.given):  # they are from the middle of a training
            remove_checkpoints(args.output_dir)
        _report(found)

        is_trained = found["winner"] == _TRAINED
        spec = spec.replace(trainable_blocks=choice.blocks if is_trained and choice.blocks else None, frozen=False)
        spec = spec.replace(loss="cbamr", **SECOND_STAGE_LOSS) if found["winner"] == _SECOND_STAGE else spec
        ranker = ranker_of(model.eval(), processor, train.features["label"].names, spec)
        chosen = asdict(choice) | {"model": public_name(choice.model)}
        extra = {"train_runtime": time.monotonic() - start, "auto": chosen | found}
        steps, precision = (found["steps"], found["precision"]) if is_trained else (0, "no")
        return Fitted(
            ranker, extra, steps, precision, spec, FrozenBackbone(model, processor, mirror=recipe.mirror).score_rows
        )

    def _settled(self, spec: FitSpec, model: Any, choice: Choice, train: Dataset) -> FitSpec:
        """The spec with the choice, and with the training settings that the user has left open."""
        blocks = find_blocks(model)
        rate = max(_RATE_FOR_FEW_BLOCKS * FEW_BLOCKS / (choice.blocks or np.inf), _LEAST_RATE)
        has_convolutions = any(isinstance(part, nn.Conv2d) for block in blocks for part in block.modules())
        is_remembered = choice.blocks is not None and spec.args.device.type == "cpu"
        visits, least, most = _LONGEST_TRAINING[modality_of_data(train)]
        chosen = {
            "learning_rate": _RATE_FOR_CONVOLUTIONS if has_convolutions else min(rate, _RATE_FOR_FEW_BLOCKS),
            "num_train_epochs": int(np.clip(visits // len(train), least, most)) if is_remembered else most,
            "augment": "none" if is_remembered else "light",
        }
        fixed = {
            "model": choice.model,
            "image_size": choice.image_size,
            "eval_strategy": "no",
            "load_best_model_at_end": False,
        }
        return spec.replace(**{name: value for name, value in chosen.items() if name not in self.given}, **fixed)


def _allows_linear_probe(spec: FitSpec) -> bool:
    """Whether a head that no Trainer has fitted may be the result."""
    recipe, args = spec.recipe, spec.args
    is_plain = args.loss == "fh" and args.head != "shared" and not (args.fairness or recipe.teacher)
    if recipe.frozen and not is_plain:
        raise ValueError(
            "--preset auto --frozen fits a head of its own. With --loss, --head, --fairness or --teacher, leave "
            "out --frozen, or use --preset default."
        )
    return is_plain


@dataclass
class _Trial:
    """Leaves the best candidate's weights in `model`."""

    model: Any
    processor: Any
    splits: DatasetDict
    spec: FitSpec
    learnt: SeenRows
    allows_linear_probe: bool
    chooses_loss: bool

    def __post_init__(self) -> None:
        self.recipe, self.args = self.spec.recipe, self.spec.trainer_args()

    def run(self, choice: Choice, end: float, held_out: int) -> dict[str, Any]:
        train, backbone = self.splits["train"], FrozenBackbone(self.model, self.processor)
        is_check, repeats = self._checked_rows(), self.args.augment == "none" or "text" in train.column_names
        found: dict[str, Any] = {"rows": int(is_check.sum()), "up_to": self._range(), "steps": 0, "precision": "no"}
        with only_last_blocks(self.model, choice.blocks or None, repeats=repeats) as last:
            with last.bypass_activation_cache() if last else nullcontext():
                speed, start = time_model(self.model, self.processor, train), time.monotonic()
                rows = backbone.features(train)
            # Unless its features were cached, that pass is the better timing.
            speed = max(speed, Speed(0, (time.monotonic() - start) / len(train)), key=sum)
            end -= seconds_to_finish(speed, held_out, self.recipe)
            head, penalty = tune_head(rows.features, self._above(rows), is_check)
            labels, checked = rows.targets[is_check], rows.features[is_check]
            tried = {_HEAD: self._normalized_partial_auc(labels, head(checked))} if self.allows_linear_probe else {}
            if self.allows_linear_probe and self.chooses_loss:
                tried[_SECOND_STAGE] = self._normalized_partial_auc(
                    labels, self._refined(head, rows, ~is_check)(checked)
                )
            if outputs_are_scores(self.args.loss, resolve_head(self.args.loss, self.args.head)):
                shared = LinearHead(head.weight.mean(0, True), head.bias.mean(0, True))
                (head if backbone.head.out_features == len(head.bias) else shared).copy_to(backbone.head)

            before = copy.deepcopy(self.model.state_dict())
            if not tried or (choice.blocks != 0 and end - time.monotonic() > _LEAST_SECONDS_TO_TRAIN):
                trainer = self._fine_tune(train.select(np.flatnonzero(~is_check)), choice, end)
                found |= {"steps": trainer.state.global_step, "precision": trainer.accelerator.mixed_precision}
                found["epochs"] = round(trainer.state.epoch, 1)
                with warnings.catch_warnings(action="ignore"):  # of these few rows' own rates
                    logits = trainer.predict(train.select(np.flatnonzero(is_check))).predictions
                tried[_TRAINED] = self._normalized_partial_auc(labels, trainer._cut_scores(torch.from_numpy(logits)))
                trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

        if (winner := max(tried, key=tried.__getitem__)) != _TRAINED:
            self.model.load_state_dict(before)
            head = fit_head(rows.features, self._above(rows), penalty, head)
            head = self._refined(head, rows, torch.ones_like(is_check)) if winner == _SECOND_STAGE else head
            head.copy_to(backbone.head)
        return found | {"tried": tried, "winner": winner}

    def _checked_rows(self) -> Tensor:
        train = self.splits["train"]
        folds = round(max(1 / _CHECKED_SHARE, len(train) / _MOST_CHECKED_ROWS))
        folds = min(folds, len(set(read_column(train, "subject"))))
        return torch.from_numpy(assign_folds(train, folds, self.args.seed) == 0)

    def _above(self, rows: Features) -> Tensor:
        return (rows.targets[:, None] > torch.arange(self.splits["train"].features["label"].num_classes - 1)).float()

    def _refined(self, head: LinearHead, rows: Features, among: Tensor) -> LinearHead:
        return refine_head(head, rows.features[among], rows.targets[among], lowest_fpr(self.args), self.args.seed)

    def _range(self) -> float:
        return min(max(_LEAST_RANGE_OF_RATES, 2 * lowest_fpr(self.args)), 0.99)

    def _normalized_partial_auc(self, labels: Tensor, scores: Tensor) -> float:
        """The mean TPR over a range of low rates, which no few negatives decide."""
        budget = budget_for(self.args, self.splits["train"].features["label"].names, None)
        is_on = ~np.isnan(per_cut(budget.fpr, scores.shape[1]))
        with warnings.catch_warnings(action="ignore"):  # a rare class may be missing from these rows
            area = partial_auc(labels, scores, self._range(), cut_weights=is_on, num_classes=len(is_on) + 1)
        return float(np.nan_to_num(area / self._range()))

    def _fine_tune(self, rows: Dataset, choice: Choice, end: float) -> PacedTrainer:
        seconds = max(end - time.monotonic(), _LEAST_SECONDS_TO_TRAIN)
        logger.info("Fine-tuning for at most %.1f minutes.", seconds / 60)
        labels = rows.features["label"].names
        trainer = PacedTrainer(self.model, self.args, None, rows, None, self.processor, labels=labels, seconds=seconds)
        if "text" in rows.column_names:
            lengths = [len(text) for text in read_column(rows, "text")]
            trainer.train_sampler = LengthGroupedSampler(self.args.train_batch_size, lengths=lengths)
        run_trainer(trainer, self.splits, self.learnt, self.recipe.overwrite, {"the choice": str(choice)})
        return trainer


def _report(found: Mapping[str, Any]) -> None:
    lines = [f"Mean TPR at rates up to {found['up_to']:.0%}, on {found['rows']:,} training rows that were set aside:"]
    for name, worth in found["tried"].items():
        epochs = f", {found['epochs']:g} epoch(s)" if name == _TRAINED else ""
        lines.append(f"  {100 * worth:5.1f}  {name}{epochs}{'  <- kept' if name == found['winner'] else ''}")
    logger.info("%s", "\n".join(lines))
