import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import binary_cross_entropy_with_logits

from hf_cbamr.training.head import _TIE, fit_head, tune_head


def rows(count, width, seed=0):
    torch.manual_seed(seed)
    labels = torch.arange(count) % 4
    features = torch.randn(count, width)
    features[:, :3] += labels[:, None] / 2
    return 5 * features + 3, labels, (labels[:, None] > torch.arange(3)).float()


def test_the_head_is_scikit_learns_regression_on_shared_and_own_weights():
    features, _, above = rows(200, 5)
    standardized, penalty = ((features - features.mean(0)) / features.std(0)).numpy(), 0.1
    # In a basis of the cuts' mean and two contrasts, scaled by their penalties, it is one plain regression.
    basis = np.linalg.qr(np.c_[np.ones(3), np.eye(3)[:, :2]])[0] / np.sqrt([1, _TIE, _TIE])
    design = np.c_[np.kron(basis, standardized), 100 * np.kron(np.eye(3), np.ones((200, 1)))]
    model = LogisticRegression(C=1 / (200 * penalty), fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    expected = model.fit(design, above.T.flatten()).decision_function(design).reshape(3, -1).T
    np.testing.assert_allclose(fit_head(features, above, penalty)(features), expected, atol=5e-3)


@pytest.mark.slow
def test_the_penalty_follows_the_rows():
    new, _, above = rows(4000, 100, seed=1)
    heads = [tune_head(*rows(count, 100)[::2], torch.arange(count) % 5) for count in (100, 4000)]
    assert heads[0](new).std() < heads[1](new).std()
    for penalty in (1e-4, 3.0):
        losses = (
            binary_cross_entropy_with_logits(one(new), above)
            for one in (heads[0], fit_head(*rows(100, 100)[::2], penalty))
        )
        assert next(losses) < next(losses)
