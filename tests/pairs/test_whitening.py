import pytest
import torch
from torch import nn

from hf_cbamr.pairs import evaluate_pairs
from hf_cbamr.pairs.whitening import whiten
from hf_cbamr.training.frozen import Features


@pytest.mark.parametrize("width", [24, 32, 40])
def test_it_removes_what_varies_within_new_identities_too(width):
    torch.manual_seed(0)
    identities = torch.arange(400) // 4
    features = torch.randn(100, 32)[identities] + 0.3 * torch.randn(400, 32) + 5
    features[:, :2] += 8 * torch.randn(400, 2)  # such as the light and the pose
    nn.init.orthogonal_((head := nn.Linear(32, width)).weight)
    whiten(head, Features(features[:200], identities[:200]))
    before, after = (
        evaluate_pairs(x, identities[200:], num_resamples=0).tpr for x in (features[200:], head(features[200:]))
    )
    assert after > before + 0.5
