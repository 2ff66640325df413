"""Start an embedding's head from what the training identities show without any gradient."""

import torch
from torch import nn

from ..training.frozen import Features


@torch.no_grad()
def whiten(head: nn.Linear, rows: Features) -> None:
    """Centre the features, and shrink the directions in which images of one identity differ (within-class covariance
    normalisation). An orthogonal `head` that is narrower than the features keeps their main directions."""
    features, identities = rows.features.double(), rows.targets.unique(return_inverse=True)[1]
    sums = torch.zeros(int(identities.max()) + 1, features.shape[1], dtype=torch.double).index_add_(
        0, identities, features
    )
    within = features - (sums / identities.bincount()[:, None])[identities]
    variances, directions = torch.linalg.eigh(within.T @ within)
    # Adding the mean variance leaves alone the directions that too few rows cannot judge.
    matrix = directions * (1 + variances / variances.mean().clamp(min=1e-12)).rsqrt()
    if head.out_features < head.in_features:
        matrix = matrix @ torch.linalg.eigh((features @ matrix).T.cov())[1][:, -head.out_features :]
        head.weight.copy_(matrix.T)
    else:
        head.weight.copy_(head.weight.cpu().double() @ matrix.T)
    if head.bias is not None:
        head.bias.copy_(-head.weight.cpu().double() @ features.mean(0))
