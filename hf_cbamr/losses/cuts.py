"""What the objectives share: an ordinal task seen as one binary task per cut."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..metrics.inputs import check_cut_weights


class Sides(NamedTuple):
    """Each row's share on either side of each cut, shape (cuts, rows). It is 0 or 1, unless the labels are soft."""

    positive: Tensor
    negative: Tensor

    def has_both(self) -> Tensor:
        return (self.positive > 0).any(-1) & (self.negative > 0).any(-1)


class CutLoss(nn.Module):
    """Base of the objectives that are a weighted mean over cuts. Their tensors have the cuts first."""

    cut_weights: Tensor

    def __init__(self, num_classes: int, cut_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"num_classes must be at least 2, but is {num_classes}.")
        self.num_classes = num_classes
        weights = torch.tensor(check_cut_weights(cut_weights, num_classes - 1), dtype=torch.float32)
        self.register_buffer("cut_weights", weights, persistent=False)

    def _by_cut(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Sides]:
        """Float32 scores of shape (cuts, rows), and the rows' sides."""
        num_cuts = self.num_classes - 1
        if scores.ndim == 1:
            scores = scores[:, None]
        if scores.ndim != 2 or scores.shape[1] not in (1, num_cuts):
            raise ValueError(
                f"The scores have shape {tuple(scores.shape)}, but {self.num_classes} classes need a head with 1 "
                f"output (a shared score) or {num_cuts} (a score per cut)."
            )
        if labels.shape == (len(scores), self.num_classes):
            sides = _sides_of_soft_labels(labels.float())
        else:
            scores = self._check_indices(scores, labels)
            is_positive = labels > torch.arange(num_cuts, device=labels.device)[:, None]
            sides = Sides(is_positive.float(), (~is_positive).float())
        return scores.float().T.expand(num_cuts, -1), sides

    def _check_indices(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Returns the scores, which carry the fault where a device cannot raise it."""
        if labels.shape != scores.shape[:1] or labels.is_floating_point():
            raise ValueError(
                f"labels must be {len(scores)} integer class indices, or soft labels of shape ({len(scores)}, "
                f"{self.num_classes}), but is {labels.dtype} of shape {tuple(labels.shape)}."
            )
        in_range = ((labels >= 0) & (labels < self.num_classes)).all()
        message = f"labels must lie between 0 and {self.num_classes - 1}. Number the classes from 0 in rank order."
        # Reading the value would make a device wait.
        if labels.is_cuda or torch.compiler.is_compiling():
            torch._assert_async(in_range, message)
        elif not labels.is_cpu:  # Apple's has no assertions before torch 2.13, so the loss becomes NaN.
            return scores * torch.where(in_range, 1.0, torch.nan)
        elif not in_range:
            raise ValueError(message)
        return scores

    def _mean_over_cuts(self, losses: Tensor, sides: Sides | None = None) -> Tensor:
        """Given `sides`, cuts that lack one are left out. With none left: zero, still in the graph."""
        weights = self.cut_weights.to(losses.device)
        if sides is not None:
            weights = weights * sides.has_both()
        return (losses * weights).sum() / weights.sum().clamp(min=torch.finfo(torch.float32).tiny)

    def _mean_over_pairs(
        self, scores: Tensor, sides: Sides, negative_weights: Tensor, surrogate: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Eq. 7: at each cut, the mean over positives of the weighted loss against the negatives."""
        if scores.shape[1] == 1:
            # A single row never has a partner, so it is ranked against a score of zero.
            losses = sides.positive * surrogate(scores) + sides.negative * surrogate(-scores)
            return self._mean_over_cuts(losses[:, 0])
        pairs = surrogate(scores[:, :, None] - scores[:, None, :])
        of_positives = (pairs * negative_weights[:, None, :]).sum(-1)
        return self._mean_over_cuts((of_positives * normalized(sides.positive)).sum(-1), sides)


def _sides_of_soft_labels(shares: Tensor) -> Sides:
    """Each side is summed by itself, so that an empty one is exactly zero."""
    up_to = shares.cumsum(1)
    down_to = shares.flip(1).cumsum(1).flip(1)
    return Sides(positive=down_to[:, 1:].T, negative=up_to[:, :-1].T)


def class_indices(labels: Tensor) -> Tensor:
    """A soft label counts as its likeliest class."""
    if has_column_per_class(labels):
        return labels.argmax(1)
    if labels.is_floating_point():
        labels = labels.round()
    return labels.flatten().long()


def has_column_per_class(labels: Tensor) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def smoothed(labels: Tensor, num_classes: int, share: float) -> Tensor:
    """Soft labels, with `share` of each spread evenly over the classes."""
    if labels.ndim == 1:
        labels = functional.one_hot(labels, num_classes)
    return (1 - share) * labels + share / num_classes


def full_precision(device: torch.device) -> AbstractContextManager:
    """Suspend mixed precision, whose rounding ties distinct scores."""
    available = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if available else nullcontext()


def normalized(weights: Tensor) -> Tensor:
    """Scaled to sum to 1 along the last axis. Zeros stay zeros."""
    total = weights.sum(-1, keepdim=True)
    return weights / torch.where(total > 0, total, 1)


def binary_cross_entropies(scores: Tensor, sides: Sides) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, sides.positive, reduction="none").mean(-1)
