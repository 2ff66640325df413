"""Start an embedding's head from what the training identities show without any gradient."""

import torch
from torch import Tensor, nn

from ..training.frozen import Features


@torch.no_grad()
def whiten(head: nn.Linear, rows: Features) -> None:
    """Set `head` to centre the features, and to shrink the directions in which images of one identity differ.

    This is within-class covariance normalisation. A head that is narrower than the features keeps their main
    directions.
    """
    features = rows.features.double()
    residuals = features - _identity_means(features, rows.targets)
    variances, directions = torch.linalg.eigh(residuals.T @ residuals)
    # Adding the mean variance leaves alone the directions that too few rows cannot judge.
    relative_variances = 1 + variances / variances.mean().clamp(min=1e-12)
    whitening = directions * relative_variances.rsqrt()
    if head.out_features < head.in_features:
        _, ascending_directions = torch.linalg.eigh((features @ whitening).T.cov())
        main_directions = ascending_directions[:, -head.out_features :]
        head.weight.copy_((whitening @ main_directions).T)
    else:
        head.weight.copy_(head.weight.cpu().double() @ whitening.T)
    if head.bias is not None:
        head.bias.copy_(-head.weight.cpu().double() @ features.mean(dim=0))


def _identity_means(features: Tensor, identities: Tensor) -> Tensor:
    """For each row, the mean of its identity's rows."""
    _, codes, sizes = identities.unique(return_inverse=True, return_counts=True)
    sums = features.new_zeros(len(sizes), features.shape[1])
    sums.index_add_(0, codes, features)
    return (sums / sizes[:, None])[codes]
