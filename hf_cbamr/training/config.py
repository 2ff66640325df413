"""The arguments of `CBAMRTrainer`."""

# mypy does not read transformers, so it cannot type the inherited fields.
# mypy: disable-error-code="has-type"

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..fairness.penalties import PENALTY_KINDS
from ..losses import HEADS, LOSSES, resolve_head, settings_unused_by
from ..losses.cbamr import RANK_BY
from ..losses.surrogates import SURROGATES
from ..metrics.budget import DEFAULT_FPR, Budget, check_rates, distinct_rates, if_short, rates_by_name
from ..metrics.inputs import check_cut_weights
from ..metrics.summary import tpr_key
from ..models.preprocessing import AUGMENTATIONS


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


@dataclass
class CBAMRConfig(TrainingArguments):
    """`TrainingArguments`, and the objective to train for. Each field's help text describes it.

    Some inherited defaults differ. Given an evaluation set, the trainer evaluates whenever it saves (each epoch),
    keeps two checkpoints and ends on the one with the best TPR at `target_fpr`. Columns are never removed, a
    non-finite loss is logged as it is, and without an accelerator `use_cpu` is on.
    """

    target_fpr: float = option(
        DEFAULT_FPR,
        "The false positive rate to train, select and calibrate for, or one per cut. By default 0.01, or "
        "at a cut with too few rows the lowest that can be certified.",
    )
    target_fnr: float | None = option(None, "Also cap the rate of missed cases, which sends doubtful ones to review.")
    cuts: list[str] | None = option(  # noqa: RUF009
        None, "The cuts to certify, each named by the lowest class that it flags. By default all that have a weight."
    )
    loss: str = option("cbamr", "The objective.", choices=list(LOSSES))
    head: str | None = option(
        None,
        "A score per cut, or one shared score. By default per cut, unless the model has one output.",
        choices=HEADS,
    )
    sigma: float = option(0.5, "The width of CBA-MR's weight around the target rate. Long runs can use 0.1.")
    gamma: float = option(40.0, "The sharpness of the similarity softmax, when ranking by similarity.")
    cache_size: int = option(1024, "The number of embeddings cached per class.")
    rank_by: str = option("score", "How a negative is ranked in the cache. The paper's is similarity.", choices=RANK_BY)
    surrogate: str = option("logistic", "The loss of a margin.", choices=list(SURROGATES))
    pointwise_weight: float = option(4.0, "The weight of a cross-entropy per cut beside CBA-MR. The paper's is 0.")
    cut_weights: list[float] | None = option(  # noqa: RUF009
        None, "The weight of each cut in the loss and in choosing a checkpoint."
    )
    fairness: str | None = option(
        None,
        "A penalty on gaps between groups: roc (equal FPRs at the target rate), or an AUC constraint.",
        choices=PENALTY_KINDS,
    )
    fairness_column: str | None = option(None, "The column that holds the groups. By default the first group column.")
    fairness_weight: float = option(4.0, "The weight of the fairness penalty.")
    augment: str = option("light", "The augmentation of training images.", choices=list(AUGMENTATIONS))
    pixel_window: list[float] | None = option(  # noqa: RUF009
        None, "The values to show as black and as white in images of more than 8 bits. By default fitted on train."
    )
    channels_last: bool = option(True, "Keep convolutions' weights in the channels-last layout, which is faster.")

    eval_strategy: str | None = option(None, "When to evaluate: no, steps or epoch. By default at each save.")
    save_strategy: str | None = option(None, "When to save: no, steps, epoch or best. By default each epoch.")
    save_total_limit: int | None = option(2, "The number of checkpoints to keep, the best among them.")
    load_best_model_at_end: bool | None = option(None, "End on the best checkpoint. By default whenever possible.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the log; makes a GPU wait at each step.")
    dataloader_persistent_workers: bool = option(True, "Keep loader workers, if any, between epochs and evaluations.")
    remove_unused_columns: bool = option(False, "Ignored: the collator picks the columns that the model takes.")

    def __post_init__(self) -> None:
        self._if_short = if_short(self.target_fpr, allow_uncertified=False)
        for name in ("target_fpr", "target_fnr"):
            rates = check_rates(getattr(self, name), name)
            setattr(self, name, list(rates) if isinstance(rates, tuple) else rates)
        if self.target_fpr is None:
            raise ValueError("target_fpr must name a rate, such as 0.01.")
        self.cuts = [self.cuts] if isinstance(self.cuts, str) else self.cuts
        resolve_head(self.loss, self.head)
        self.remove_unused_columns = False
        self.dataloader_persistent_workers &= self.dataloader_num_workers > 0
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()

        if self.label_smoothing_factor:
            raise ValueError("label_smoothing_factor does not apply to ranking losses. Use loss='soft_label'.")
        self._settle_schedule()
        self._warn_of_unused()
        super().__post_init__()

    def _warn_of_unused(self) -> None:
        unused = dict.fromkeys(settings_unused_by(self.loss), f"with the loss {self.loss}")
        unused |= {} if self.fairness else dict.fromkeys(("fairness_column", "fairness_weight"), "without fairness")
        unused |= {"gamma": "when ranking by score"} if self.rank_by == "score" else {}
        for name, reason in unused.items():
            if getattr(self, name) != getattr(CBAMRConfig, name):
                but = " on training; it still weights the choice of a checkpoint" if name == "cut_weights" else ""
                warnings.warn(f"{name} will have no effect {reason}{but}.", stacklevel=4)

    def _settle_schedule(self) -> None:
        """Evaluate and save together, in steps if the user counts either in steps, so that the best can be kept."""
        if self.save_strategy is None:
            counts_saves = self.save_steps != TrainingArguments.save_steps
            self.save_strategy = (
                "steps" if counts_saves or self.eval_steps or self.eval_strategy == "steps" else "epoch"
            )
            if self.eval_steps and not counts_saves:
                self.save_steps = self.eval_steps
        self._evaluates_by_default = self.eval_strategy is None
        if self.eval_strategy is None:
            by_steps = self.save_strategy == "steps" or (self.eval_steps and self.save_strategy != "epoch")
            self.eval_strategy = "steps" if by_steps else "epoch"
        if self.save_strategy == self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.save_steps
        if self.load_best_model_at_end is None:
            can_select = self.save_strategy in (self.eval_strategy, "best") and self.eval_strategy != "no"
            self.load_best_model_at_end = can_select and not self.prediction_loss_only
        if self.metric_for_best_model is None and self.eval_strategy != "no" and not self.prediction_loss_only:
            self.metric_for_best_model = tpr_key(lowest_fpr(self))


def lowest_fpr(args: CBAMRConfig) -> float:
    """Losses and the choice of a checkpoint take one rate."""
    return distinct_rates(check_rates(args.target_fpr, "target_fpr"))[0]


def budget_for(
    args: CBAMRConfig,
    labels: Sequence[str],
    confidence: float | None,
    rate_per: str = "subject",
    *,
    allow_uncertified: bool = False,
) -> Budget:
    """That of a new ranker. A cut without weight is not trained, so it is off unless it is named."""
    cuts, weights = args.cuts, check_cut_weights(args.cut_weights, len(labels) - 1)
    if cuts is None and not weights.all() and not isinstance(args.target_fpr, list):
        cuts = [label for label, weight in zip(labels[1:], weights, strict=True) if weight]
    fpr, fnr = (rates_by_name(labels, cuts, getattr(args, name), name) for name in ("target_fpr", "target_fnr"))
    return Budget(fpr, confidence, fnr, rate_per=rate_per, if_short="allow" if allow_uncertified else args._if_short)
