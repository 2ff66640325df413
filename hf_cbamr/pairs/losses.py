"""Losses on the pairs inside a batch of embeddings, aimed at one false positive rate."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..losses.cache import EmbeddingCache
from ..losses.cuts import full_precision
from ..losses.ranks import rank_among, rank_weights
from ..losses.surrogates import logistic
from ..metrics.inputs import check_rate
from ..metrics.operating_point import false_positive_budget
from .items import check_count, loosened_level

_MULTIPLIER_STEP = 0.01


def _check_positive(value: float, name: str) -> float:
    if not 0 < value < torch.inf:
        raise ValueError(f"{name} must be a positive number, but is {value}.")
    return value


class _PairLoss(nn.Module):
    """Scores a batch's pairs by cosine over `temperature`, and remembers the latest negative pairs' scores."""

    def __init__(self, temperature: float, cache_size: int) -> None:
        super().__init__()
        self.temperature = _check_positive(temperature, "temperature")
        self.cache = EmbeddingCache(1, check_count(cache_size, "cache_size"), 1)

    def forward(self, embeddings: Tensor, identities: Tensor) -> Tensor:
        """Compute the loss of all pairs inside a batch.

        Args:
            embeddings: Shape (N, D).
            identities: Each row's identity as a number, shape (N,).

        Returns:
            A float32 scalar. It is zero if the batch lacks positive or negative pairs.
        """
        if embeddings.ndim != 2 or identities.shape != embeddings.shape[:1]:
            raise ValueError(
                f"embeddings has shape {tuple(embeddings.shape)} and identities {tuple(identities.shape)}. "
                "Pass (N, D) and (N,)."
            )
        if embeddings.device != self.cache.embeddings.device:
            raise ValueError(f"The loss holds a cache: move it with loss.to('{embeddings.device}').")
        with full_precision(embeddings.device):
            unit = functional.normalize(embeddings.float())
            scores = unit @ unit.T / self.temperature
            same = identities[:, None] == identities
            positives = scores[same.triu(1)]
            negatives = scores[(~same).triu(1)]
            if not scores.isfinite().all():
                return scores.sum()  # let the trainer or the gradient scaler see it, and keep it out of the state
            if self.training:
                self._remember(negatives)
            if not (len(positives) and len(negatives)):
                return 0 * scores.sum()
            cached = self._cached_negatives()
            return self._loss(positives, negatives, cached if len(cached) else negatives.detach())

    def _remember(self, negatives: Tensor) -> None:
        # A batch may have more pairs than the cache; an even stride then keeps all its rows represented.
        stride = len(negatives) // self.cache.size + 1
        kept = negatives[::stride]
        self.cache.push(kept[:, None], torch.zeros_like(kept, dtype=torch.long), accept=kept.isfinite())

    def _cached_negatives(self) -> Tensor:
        """The cache holds each score as an embedding of width 1, all in one class."""
        slots = self.cache.embeddings[:-1, 0]
        is_filled = self.cache.filled()[0]
        return slots[is_filled].float()

    def _loss(self, positives: Tensor, negatives: Tensor, cached: Tensor) -> Tensor:
        raise NotImplementedError


class PairRankLoss(_PairLoss):
    """CBA-MR on pairs: each negative pair is weighted by how near to `fpr` it ranks among those of recent batches.

    In evaluation mode the cache is only read. All state is in `state_dict()`.

    Args:
        fpr: The target false positive rate.
        sigma: The width of the Gaussian weight, in shares of the negative pairs. Smaller is more focused.
        temperature: Cosines are divided by it.
        cache_size: The number of negative pairs' scores that are kept.

    Examples:
        >>> embeddings = torch.randn(8, 16, requires_grad=True)
        >>> identities = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
        >>> PairRankLoss(fpr=0.1)(embeddings, identities).backward()
        >>> embeddings.grad.shape
        torch.Size([8, 16])
    """

    def __init__(
        self, fpr: float = 0.01, *, sigma: float = 0.1, temperature: float = 0.2, cache_size: int = 4096
    ) -> None:
        super().__init__(temperature, cache_size)
        self.fpr = check_rate(fpr, "fpr")
        self.sigma = _check_positive(sigma, "sigma")

    def _loss(self, positives: Tensor, negatives: Tensor, cached: Tensor) -> Tensor:
        is_cached = torch.ones_like(cached, dtype=torch.bool)
        [ranks] = rank_among(negatives.detach()[None], cached[None], is_cached[None])
        weights = rank_weights(ranks, torch.ones_like(ranks, dtype=torch.bool), self.fpr, self.sigma)
        loss_per_negative = logistic(positives[:, None] - negatives).mean(dim=0)
        return loss_per_negative @ weights


class PointwiseROCLoss(_PairLoss):
    """Pointwise ROC optimisation: 1 - AUC + weight x c x (r - fpr - tolerance), smoothed by sigmoids.

    r is the smoothed share of negative pairs above the threshold that lets `fpr + tolerance` of recent negative pairs
    through. The multiplier c moves within [0, 1] by 0.01 a training step, upwards while r is over that level.

    Args:
        fpr: The target false positive rate.
        tolerance: Loosens the constraint, to allow for sampling error in the training pairs.
        weight: The largest weight of the constraint.
        temperature: Cosines are divided by it.
        cache_size: The number of negative pairs' scores from which the threshold is read.

    Examples:
        >>> embeddings = torch.randn(8, 16, requires_grad=True)
        >>> identities = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3])
        >>> PointwiseROCLoss(fpr=0.1, tolerance=0.02)(embeddings, identities).backward()
        >>> embeddings.grad.shape
        torch.Size([8, 16])
    """

    multiplier: Tensor

    def __init__(
        self,
        fpr: float = 0.01,
        *,
        tolerance: float = 0.0,
        weight: float = 1.0,
        temperature: float = 0.2,
        cache_size: int = 4096,
    ) -> None:
        super().__init__(temperature, cache_size)
        self.level = loosened_level(fpr, tolerance, "fpr")
        self.weight = _check_positive(weight, "weight")
        self.register_buffer("multiplier", torch.zeros(()))

    def _loss(self, positives: Tensor, negatives: Tensor, cached: Tensor) -> Tensor:
        allowed = false_positive_budget(self.level, len(cached))
        threshold = cached.kthvalue(len(cached) - allowed).values
        excess = torch.sigmoid(negatives - threshold).mean() - self.level
        if self.training:
            self.multiplier.add_(_MULTIPLIER_STEP * excess.detach().sign()).clamp_(0, 1)
        auc = torch.sigmoid(2 * (positives[:, None] - negatives)).mean()
        return 1 - auc + self.weight * self.multiplier * excess
