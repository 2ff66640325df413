"""Every objective by name: its head's width, its loss, and how its outputs become cut scores."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import baselines, ddag
from .cbamr import CBAMRLoss

HEADS = ("per_cut", "shared")
SETTINGS = ("sigma", "gamma", "cache_size", "rank_by", "surrogate", "cut_weights", "pointwise_weight")

ReadOut = Callable[[Tensor, int], Tensor]


def _outputs(logits: Tensor, num_classes: int) -> Tensor:
    return logits


def _mean_output(logits: Tensor, num_classes: int) -> Tensor:
    return logits.mean(1)


def _sum_of_sigmoids(logits: Tensor, num_classes: int) -> Tensor:
    return logits.sigmoid().sum(1)


def _expected_class(logits: Tensor, num_classes: int) -> Tensor:
    return (logits.softmax(1) * torch.arange(num_classes, device=logits.device)).sum(1)


def _tail_log_odds(logits: Tensor, num_classes: int) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # whose cumulative form overflows
        cuts = range(1, num_classes)
        return torch.stack([logits[:, k:].logsumexp(1) - logits[:, :k].logsumexp(1) for k in cuts], dim=1)
    return logits.flip(1).logcumsumexp(1).flip(1)[:, 1:] - logits.logcumsumexp(1)[:, :-1]


def _after_flow(read: ReadOut) -> ReadOut:
    return lambda logits, num_classes: read(ddag.flow_log_probabilities(logits, num_classes), num_classes)


def _per_class(num_classes: int) -> int:
    return num_classes


def _per_cut(num_classes: int) -> int:
    return num_classes - 1


def _per_pair(num_classes: int) -> int:
    return num_classes * (num_classes - 1) // 2


@dataclass(frozen=True)
class Objective:
    """`width` is None where the outputs are the scores themselves: one per cut, or a single shared one."""

    loss: Callable[..., nn.Module]
    width: Callable[[int], int] | None
    single_score: ReadOut
    cut_scores: ReadOut | None
    needs_embeddings: bool = False  # Its loss also takes the head's input and the head.
    forms_pairs: bool = False  # Its loss compares the rows of a batch with each other.
    takes_soft_labels: bool = True


LOSSES = {
    "cbamr": Objective(CBAMRLoss, None, _mean_output, _outputs, needs_embeddings=True, forms_pairs=True),
    "ce": Objective(baselines.CrossEntropyLoss, _per_class, _expected_class, _tail_log_odds),
    "soft_label": Objective(
        baselines.SoftLabelLoss, _per_class, _expected_class, _tail_log_odds, takes_soft_labels=False
    ),
    "nnrank": Objective(baselines.NNRankLoss, _per_cut, _sum_of_sigmoids, _outputs),
    "fh": Objective(baselines.FrankHallLoss, _per_cut, _sum_of_sigmoids, _outputs),
    "fh_auc": Objective(baselines.AUCLoss, None, _mean_output, _outputs, forms_pairs=True),
    "cr_ddag": Objective(ddag.DuelLoss, _per_pair, ddag.walk_score, None, takes_soft_labels=False),
    "pr_ddag": Objective(
        ddag.DuelLoss, _per_pair, _after_flow(_expected_class), _after_flow(_tail_log_odds), takes_soft_labels=False
    ),
    "eban": Objective(baselines.EbanLoss, None, _mean_output, _outputs, forms_pairs=True),
}


def _objective(loss: str) -> Objective:
    if loss not in LOSSES:
        raise ValueError(f"Unknown loss {loss!r}. Choose from {', '.join(LOSSES)}.")
    return LOSSES[loss]


def resolve_head(loss: str, head: str | None) -> str:
    """`head`, checked; by default a score per cut where the objective has one."""
    has_cut_scores = _objective(loss).cut_scores is not None
    if head is None:
        return "per_cut" if has_cut_scores else "shared"
    if head not in HEADS:
        raise ValueError(f"Unknown head {head!r}. Choose from {', '.join(HEADS)}.")
    if head == "per_cut" and not has_cut_scores:
        raise ValueError(f"The loss {loss!r} has no score per cut. Use the head 'shared'.")
    return head


def num_outputs(loss: str, num_classes: int, head: str) -> int:
    width = _objective(loss).width
    if width is not None:
        return width(num_classes)
    return num_classes - 1 if resolve_head(loss, head) == "per_cut" else 1


def output_names(loss: str, labels: list[str], head: str) -> list[str]:
    """What each output stands for, as a plain checkpoint's `id2label`."""
    width = _objective(loss).width
    if width is _per_class:
        return labels
    if width is _per_pair:
        return [f"{high} over {low}" for index, low in enumerate(labels) for high in labels[index + 1 :]]
    above = [f"above {label}" for label in labels[:-1]]
    return above if num_outputs(loss, len(labels), head) == len(above) else ["score"]


def has_output_per_class(loss: str) -> bool:
    return _objective(loss).width is _per_class


def outputs_are_scores(loss: str, head: str) -> bool:
    objective = _objective(loss)
    return objective.width is None or (objective.cut_scores is _outputs and head == "per_cut")


def read_out(loss: str, logits: Tensor, num_classes: int, head: str) -> Tensor:
    """Cut scores of shape (N, M - 1). With a shared head all columns are equal."""
    objective = _objective(loss)
    if resolve_head(loss, head) == "per_cut" and objective.cut_scores is not None:
        return objective.cut_scores(logits.float(), num_classes)
    return objective.single_score(logits.float(), num_classes)[:, None].repeat(1, num_classes - 1)


def settings_unused_by(loss: str) -> list[str]:
    accepted = inspect.signature(_objective(loss).loss).parameters
    return [name for name in SETTINGS if name not in accepted]


def build_loss(loss: str, **settings: Any) -> nn.Module:
    """The loss module, given those of `settings` that it takes."""
    build = _objective(loss).loss
    accepted = inspect.signature(build).parameters
    return build(**{name: value for name, value in settings.items() if name in accepted})
