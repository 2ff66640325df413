"""A fine-tuning that is checked on some of its rows, goes back if it gets worse, and else ends by learning them."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Sampler
from transformers import PrinterCallback, Trainer, TrainerCallback

from ..data.splits import read_column
from ..metrics.auc import binary_auc
from ..metrics.budget import per_cut
from .config import budget_for
from .trainer import CBAMRTrainer

# The shares of the steps after which the model is checked. From the last on, the checked rows train too.
CHECKS = (0.4, 0.75)
_WARM_UP = 0.1
_BATCHES_TO_SORT = 16
_LEAST_FALL = 0.01
_STANDARD_ERRORS = 2
_RESAMPLES = 50


class _Check(NamedTuple):
    aucs: np.ndarray
    step: int
    weights: dict[str, torch.Tensor]


class _Epochs(Sampler[int]):
    """One fixed order for the whole run, handed out in epochs, as augmentation changes with those."""

    def __init__(self, order: np.ndarray, length: int) -> None:
        self.order = order
        self.length = length
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return iter(self.order.take(np.arange(self.length) + self.epoch * self.length, mode="wrap").tolist())


class _Schedule:
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __call__(self, step: int) -> float:
        return max(0.0, min((step + 1) / (_WARM_UP * self.steps + 1), (1 - step / self.steps) / (1 - _WARM_UP), 1))


class WatchedTrainer(CBAMRTrainer):
    """Trains for `max_steps`. With `may_stay`, the model that it starts from may be the one that it goes back to.

    Attributes:
        order: The row of each visit.
        checks: For each step that was checked, the mean AUC of the cuts in use.
        kept_step: The step whose weights the model ends with.
    """

    def __init__(self, *others: Any, is_checked: np.ndarray, may_stay: bool, **options: Any) -> None:
        super().__init__(*others, **options)
        args = self.args
        self._checked = self.train_dataset.select(np.flatnonzero(is_checked))
        check_steps = {max(1, round(share * args.max_steps)) for share in CHECKS}
        if may_stay:
            check_steps.add(0)
        self._check_steps = sorted(check_steps)
        self.checks: dict[str, float] = {}
        self.kept_step = args.max_steps
        self._best: _Check | None = None
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.order = self._draw_order(is_checked, batch)
        self.train_sampler = _Epochs(self.order, max(1, len(is_checked) // batch) * batch)
        self.remove_callback(PrinterCallback)
        self.add_callback(_Watch(self))

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, _Schedule(num_training_steps))
        return self.lr_scheduler

    def log(self, *others: Any, **options: Any) -> None:
        if self.args.report_to:
            super().log(*others, **options)
        self.control.should_log = False

    def describe(self) -> str:
        checks = ", ".join(f"{100 * auc:.1f} at step {step}" for step, auc in self.checks.items())
        ending = (
            f"It got worse, so it went back to step {self.kept_step}."
            if self.has_gone_back
            else "Then they trained too."
        )
        return f"The mean AUC on {len(self._checked):,} training rows that were set aside: {checks}. {ending}"

    @property
    def has_gone_back(self) -> bool:
        return self.kept_step < self.args.max_steps

    def check(self) -> None:
        step = self.state.global_step
        if step not in self._check_steps:
            return
        aucs = self._aucs()
        self.checks[str(step)] = float(aucs[0])
        if self._best is None or aucs[0] >= self._best.aucs[0]:
            weights = {name: one.to("cpu", copy=True) for name, one in self.model.state_dict().items()}
            self._best = _Check(aucs, step, weights)
        elif step == self._check_steps[-1]:
            # A few rows can show a fall by chance, and stopping would then throw away the best part of the training.
            fall, *resampled = self._best.aucs - aucs
            if fall > max(_LEAST_FALL, _STANDARD_ERRORS * np.std(resampled)):
                self.kept_step = self._best.step
                self.control.should_training_stop = True
                self.model.load_state_dict(self._best.weights)

    def _aucs(self) -> np.ndarray:
        """The mean AUC of the cuts in use, and then that of some fixed resamples of the rows."""
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            # The stock loop computes no metrics, so a model that has diverged can still go back.
            output = Trainer.evaluation_loop(self, self.get_test_dataloader(self._checked), "Checking", False)
        scores = np.nan_to_num(self._cut_scores(torch.from_numpy(output.predictions)).numpy())
        is_on = ~np.isnan(per_cut(budget_for(self.args, self.labels, None).fpr, scores.shape[1]))

        def mean_auc(rows: np.ndarray) -> float:
            labels = output.label_ids[rows]
            own = scores[rows]
            cuts = [cut for cut in np.flatnonzero(is_on) if labels.min() <= cut < labels.max()]
            return float(np.mean([binary_auc(own[labels <= k, k], own[labels > k, k]) for k in cuts] or [0.5]))

        resamples = np.random.default_rng(0).integers(len(scores), size=(_RESAMPLES, len(scores)))
        return np.array([*map(mean_auc, [np.arange(len(scores)), *resamples])])

    def _draw_order(self, is_checked: np.ndarray, batch: int) -> np.ndarray:
        rng = np.random.default_rng(self.args.seed)
        others = np.flatnonzero(~is_checked)
        watched = self._check_steps[-1] * batch
        total = self.args.max_steps * batch
        passes = np.concatenate([rng.permutation(others) for _ in range(math.ceil(total / len(others)) + 1)])
        # The checked rows join at their share of the rows, or once each if there is room for that.
        late = total - watched
        joining = np.resize(
            np.flatnonzero(is_checked), max(min(is_checked.sum(), late // 3), int(late * is_checked.mean()))
        )
        order = np.concatenate([passes[:watched], rng.permutation([*passes[watched : total - len(joining)], *joining])])
        order = order.astype(np.int64)
        if "text" not in self.train_dataset.column_names:
            return order
        # Texts of like length share a batch, which saves padding.
        columns = {"text", "text_pair"}.intersection(self.train_dataset.column_names)
        lengths = np.sum([[*map(len, read_column(self.train_dataset, name))] for name in columns], axis=0)
        span = _BATCHES_TO_SORT * batch
        batches = []
        for rows in np.split(order, sorted({*range(span, watched, span), *range(watched, total, span)})):
            batches.append(rng.permutation(rows[np.argsort(lengths[rows], kind="stable")].reshape(-1, batch)).ravel())
        return np.concatenate(batches)


class _Watch(TrainerCallback):
    def __init__(self, trainer: WatchedTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.check()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer.check()
