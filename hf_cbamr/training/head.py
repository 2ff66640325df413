"""Fit a linear head on fixed features to convergence: a logistic regression per cut, with the cuts tied together."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 0.0003, 0.0001)
# Ordered classes mostly lie along one direction, so a cut's departure from the cuts' mean weights costs this much more.
_TIE = 8.0
_MOST_ITERATIONS = 100
_CASES_TO_CHECK = 30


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
    standardized = (features - mean) / scale
    num_cuts = targets.shape[1]
    if start is None:
        weight = torch.zeros(num_cuts, len(mean))
        bias = torch.zeros(num_cuts)
    else:
        weight = start.weight * scale
        bias = start(mean)
    weight.requires_grad_()
    bias.requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MOST_ITERATIONS, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        shared = weight.mean(0)
        size = num_cuts * shared.square().sum() + _TIE * (weight - shared).square().sum()
        fit = functional.binary_cross_entropy_with_logits(standardized @ weight.T + bias, targets)
        loss = num_cuts * fit + penalty / 2 * size
        loss.backward()
        return loss

    optimizer.step(objective)
    return unstandardized(weight, bias, mean, scale)


def tune_head(features: Tensor, targets: Tensor, folds: Tensor) -> LinearHead:
    """The head of all rows, with the penalty that suits some of their `folds`: as many as hold enough rare cases."""
    rarest = torch.minimum(targets.sum(0), (1 - targets).sum(0)).median().clamp(min=1)
    count = math.ceil(min(_CASES_TO_CHECK / rarest.item(), 0.5) * (int(folds.max()) + 1))
    checks = [folds == fold for fold in range(count)]
    best_loss = math.inf
    best_penalty = _PENALTIES[0]
    heads: list[Any] = [None] * count
    for penalty in _PENALTIES:
        heads = [
            fit_head(features[~own], targets[~own], penalty, last) for own, last in zip(checks, heads, strict=True)
        ]
        losses = (
            functional.binary_cross_entropy_with_logits(head(features[own]), targets[own], reduction="sum").item()
            for own, head in zip(checks, heads, strict=True)
        )
        loss = sum(losses)
        if loss > best_loss:
            break
        best_loss = loss
        best_penalty = penalty
    return fit_head(features, targets, best_penalty, heads[0])


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """A feature that hardly varies here must not be blown up, since it may in other rows."""
    scale = features.std(0).nan_to_num()
    return features.mean(0), scale.clamp(min=max(0.01 * scale.mean().item(), 1e-6))


def unstandardized(weight: Tensor, bias: Tensor, mean: Tensor, scale: Tensor) -> LinearHead:
    return LinearHead(weight.detach() / scale, bias.detach() - weight.detach() @ (mean / scale))
