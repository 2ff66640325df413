"""Fit a linear head on fixed features to convergence: a logistic regression per cut, with the cuts tied together."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..losses.cbamr import CBAMRLoss

_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001)
# Ordered classes mostly lie along one direction, so a cut's departure from the cuts' mean weights costs this much more.
_TIE = 8.0
_MOST_ITERATIONS = 100
_SECOND_STAGE_RATE, _SECOND_STAGE_BATCH = 5e-4, 128
SECOND_STAGE_LOSS: dict[str, Any] = {"sigma": 0.1, "rank_by": "score", "pointwise_weight": 1.0, "cache_size": 1024}


class LinearHead(NamedTuple):
    """For the features as they are, not standardised."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight, self.bias)

    def copy_to(self, layer: nn.Linear) -> None:
        with torch.no_grad():
            layer.weight.copy_(self.weight)
            if layer.bias is not None:
                layer.bias.copy_(self.bias)


def fit_head(features: Tensor, targets: Tensor, penalty: float, start: LinearHead | None = None) -> LinearHead:
    """`targets` has a column per cut: whether the row lies above it."""
    mean, scale = moments(features)
    standardized, num_cuts = (features - mean) / scale, targets.shape[1]
    weight = (start.weight * scale if start else torch.zeros(num_cuts, len(mean))).requires_grad_()
    bias = (start(mean) if start else torch.zeros(num_cuts)).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        shared = weight.mean(0)
        size = num_cuts * shared.square().sum() + _TIE * (weight - shared).square().sum()
        fit = functional.binary_cross_entropy_with_logits(standardized @ weight.T + bias, targets)
        (loss := num_cuts * fit + penalty / 2 * size).backward()
        return loss

    optimizer.step(objective)
    return unstandardized(weight, bias, mean, scale)


def tune_head(features: Tensor, targets: Tensor, is_check: Tensor) -> tuple[LinearHead, float]:
    """The head that the other rows give with the penalty that suits the rows `is_check`, and that penalty."""
    fitted, checked = (features[~is_check], targets[~is_check]), features[is_check]
    tried: list[tuple[float, LinearHead, float]] = []
    for penalty in _PENALTIES:
        head = fit_head(*fitted, penalty, tried[-1][1] if tried else None)
        loss = functional.binary_cross_entropy_with_logits(head(checked), targets[is_check]).item()
        if tried and loss > tried[-1][0]:
            break
        tried.append((loss, head, penalty))
    return tried[-1][1:]


def refine_head(head: LinearHead, features: Tensor, labels: Tensor, fpr: float, seed: int) -> LinearHead:
    """A short second stage with CBA-MR, which trades the rest of the curve for its part near `fpr`."""
    mean, scale = moments(features)
    standardized, layer = (features - mean) / scale, nn.Linear(*head.weight.shape[::-1])
    LinearHead(head.weight * scale, head(mean)).copy_to(layer)
    loss = CBAMRLoss(len(head.bias) + 1, len(mean), fpr, **SECOND_STAGE_LOSS)
    optimizer = torch.optim.Adam(layer.parameters(), lr=_SECOND_STAGE_RATE)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    for rows in order.split(_SECOND_STAGE_BATCH):
        loss(layer(standardized[rows]), labels[rows], standardized[rows], layer).backward()
        optimizer.step()
        optimizer.zero_grad()
    return unstandardized(layer.weight, layer.bias, mean, scale)


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """A feature that hardly varies here must not be blown up, since it may in other rows."""
    scale = features.std(0).nan_to_num()
    return features.mean(0), scale.clamp(min=max(0.01 * scale.mean().item(), 1e-6))


def unstandardized(weight: Tensor, bias: Tensor, mean: Tensor, scale: Tensor) -> LinearHead:
    return LinearHead(weight.detach() / scale, bias.detach() - weight.detach() @ (mean / scale))
