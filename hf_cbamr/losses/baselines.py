"""The competitors of the paper's Table 2, but for the decision graphs in `ddag`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cuts import CutLoss, binary_cross_entropies, normalized
from .surrogates import get_surrogate

_EBAN_RATE = 0.001


class CrossEntropyLoss(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels)


class SoftLabelLoss(nn.Module):
    """Cross-entropy to a softmax of minus the distance between classes (Diaz and Marathe, 2019)."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        distance = (labels[:, None] - torch.arange(logits.shape[1], device=labels.device)).abs()
        return functional.cross_entropy(logits.float(), (-distance.float()).softmax(1))


class NNRankLoss(CutLoss):
    """The squared error of a sigmoid per cut (Cheng, Wang and Pollastri, 2008)."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        scores, sides = self._by_cut(logits, labels)
        return self._mean_over_cuts((scores.sigmoid() - sides.positive).square().mean(-1))


class FrankHallLoss(CutLoss):
    """A binary cross-entropy per cut (Frank and Hall, 2001), called as `criterion(output, target)`.

    The target holds class indices, or soft labels with a column for each class, as from mixup.

    Args:
        num_classes: The number of ordered classes, M. The model has M - 1 outputs.
        cut_weights: The weight of each of the M - 1 cuts; equal by default.

    Examples:
        >>> criterion = FrankHallLoss(num_classes=3)
        >>> criterion(torch.zeros(2, 2), torch.tensor([0, 2]))
        tensor(0.6931)
    """

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            logits: The log-odds at each cut, of shape (N, M - 1).
            labels: N class indices in rank order, or soft labels of shape (N, M).

        Returns:
            The weighted mean over the cuts, as a float32 scalar.
        """
        scores, sides = self._by_cut(logits, labels)
        return self._mean_over_cuts(binary_cross_entropies(scores, sides))


class AUCLoss(CutLoss):
    """CBA-MR's pairwise loss with equal weights on the negatives."""

    def __init__(
        self, num_classes: int, cut_weights: Sequence[float] | None = None, surrogate: str = "logistic"
    ) -> None:
        super().__init__(num_classes, cut_weights)
        self.surrogate = get_surrogate(surrogate)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        scores, sides = self._by_cut(logits, labels)
        return self._mean_over_pairs(scores, sides, normalized(sides.negative), self.surrogate)


class EbanLoss(CutLoss):
    """The loss on positives, under a Lagrangian bound on the loss on negatives (Eban et al., 2017)."""

    multipliers: Tensor

    def __init__(
        self,
        num_classes: int,
        cut_weights: Sequence[float] | None = None,
        surrogate: str = "logistic",
        fpr: float = 0.01,
    ) -> None:
        super().__init__(num_classes, cut_weights)
        self.surrogate = get_surrogate(surrogate)
        self.fpr = fpr
        self.register_buffer("multipliers", torch.ones(num_classes - 1))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        scores, sides = self._by_cut(logits, labels)
        on_positives = (self.surrogate(scores) * normalized(sides.positive)).sum(-1)
        on_negatives = (self.surrogate(-scores) * normalized(sides.negative)).sum(-1)
        losses = on_positives + self.multipliers.clone() * on_negatives
        if len(labels) == 1:  # a single row never has both sides, so the one that it has must do
            loss = self._mean_over_cuts(losses)
            is_measured = sides.negative[:, 0] > 0
        else:
            loss = self._mean_over_cuts(losses, sides)
            is_measured = sides.has_both()
        if self.training:
            excess = torch.where(is_measured & loss.isfinite(), on_negatives.detach() - self.fpr, 0)
            self.multipliers.add_(_EBAN_RATE * excess).clamp_(min=0)
        return loss
