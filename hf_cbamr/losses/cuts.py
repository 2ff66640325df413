"""What the objectives share: an ordinal task seen as one binary task per cut."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..metrics.inputs import check_cut_weights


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

    def _by_cut(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 scores and whether each row is a positive, both of shape (cuts, rows)."""
        num_cuts = self.num_classes - 1
        if scores.ndim == 1:
            scores = scores[:, None]
        if scores.ndim != 2 or scores.shape[1] not in (1, num_cuts):
            raise ValueError(
                f"The scores have shape {tuple(scores.shape)}, but {self.num_classes} classes need a head with 1 "
                f"output (a shared score) or {num_cuts} (a score per cut)."
            )
        if labels.shape != scores.shape[:1] or labels.is_floating_point():
            raise ValueError(
                f"labels must be {len(scores)} integer class indices, but is {labels.dtype} of shape "
                f"{tuple(labels.shape)}. Soft labels, as from mixup, have no rank."
            )
        in_range = ((labels >= 0) & (labels < self.num_classes)).all()
        message = f"labels must lie between 0 and {self.num_classes - 1}. Number the classes from 0 in rank order."
        # Reading the value would make a device wait.
        if labels.is_cuda or torch.compiler.is_compiling():
            torch._assert_async(in_range, message)
        elif not labels.is_cpu:  # Apple's has no assertions before torch 2.13, so the loss becomes NaN.
            scores = scores * torch.where(in_range, 1.0, torch.nan)
        elif not in_range:
            raise ValueError(message)
        return scores.float().T.expand(num_cuts, -1), labels > torch.arange(num_cuts, device=labels.device)[:, None]

    def _mean_over_cuts(self, losses: Tensor, is_positive: Tensor | None = None) -> Tensor:
        """Given `is_positive`, cuts that lack a side are left out. With none left: zero, still in the graph."""
        weights = self.cut_weights.to(losses.device)
        weights = weights if is_positive is None else weights * has_both_sides(is_positive)
        return (losses * weights).sum() / weights.sum().clamp(min=torch.finfo(torch.float32).tiny)


def full_precision(device: torch.device) -> AbstractContextManager:
    """Suspend mixed precision, whose rounding ties distinct scores."""
    available = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if available else nullcontext()


def has_both_sides(is_positive: Tensor) -> Tensor:
    return is_positive.any(-1) & ~is_positive.all(-1)


def equal_weights(mask: Tensor) -> Tensor:
    """Weights that sum to 1 over the entries of `mask`, along the last axis."""
    return mask / mask.sum(-1, keepdim=True).clamp(min=1)


def pair_losses(
    scores: Tensor, is_positive: Tensor, negative_weights: Tensor, surrogate: Callable[[Tensor], Tensor]
) -> Tensor:
    """Eq. 7 for each cut: the mean over positives of the weighted loss against the negatives."""
    pairs = surrogate(scores[:, :, None] - scores[:, None, :])
    return ((pairs * negative_weights[:, None, :]).sum(-1) * equal_weights(is_positive)).sum(-1)


def binary_cross_entropies(scores: Tensor, is_positive: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, is_positive.float(), reduction="none").mean(-1)
