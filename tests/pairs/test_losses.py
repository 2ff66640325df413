import math
from itertools import combinations

import pytest
import torch
from torch.nn.functional import cosine_similarity

from hf_cbamr.pairs import PairRankLoss, PointwiseROCLoss

IDENTITIES = torch.tensor([5, 5, 9, 9, 9, 2, 7, 2])
BOTH = pytest.mark.parametrize("kind", [PairRankLoss, PointwiseROCLoss])


def batch(seed):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(seed), requires_grad=True)


def pair_scores(embeddings, temperature):
    positives, negatives = [], []
    for i, j in combinations(range(8), 2):
        score = cosine_similarity(embeddings[i], embeddings[j], dim=0) / temperature
        (positives if IDENTITIES[i] == IDENTITIES[j] else negatives).append(score)
    return positives, negatives


def assert_same_value_and_gradient(actual, expected, embeddings):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, embeddings)[0] for value in (actual, expected)))


def test_rank_loss_equals_its_loop_transcription_as_the_cache_turns_over():
    loss, cache = PairRankLoss(0.1, sigma=0.2, temperature=0.5, cache_size=50), []
    for seed in range(4):
        embeddings = batch(seed)
        positives, negatives = pair_scores(embeddings, 0.5)
        cache = [*cache, *negatives][-50:]
        ranks = [sum(bool(other > score) for other in cache) / len(cache) for score in negatives]
        weights = [math.exp(-((rank - 0.1) ** 2) / (2 * 0.2**2)) for rank in ranks]
        terms = [w * torch.log1p(torch.exp(n - p)) for w, n in zip(weights, negatives, strict=True) for p in positives]
        assert_same_value_and_gradient(loss(embeddings, IDENTITIES), sum(terms) / sum(weights) / 5, embeddings)


def test_pointwise_loss_equals_its_loop_transcription():
    loss, cache, multiplier = PointwiseROCLoss(0.05, tolerance=0.05, weight=30, temperature=0.5), [], 0
    for seed in range(3):
        embeddings = batch(seed)
        positives, negatives = pair_scores(embeddings, 0.5)
        cache += [score.item() for score in negatives]
        threshold = sorted(cache, reverse=True)[len(cache) // 10]
        excess = sum(torch.sigmoid(score - threshold) for score in negatives) / 23 - 0.1
        multiplier = max(0, multiplier + math.copysign(0.01, excess.item()))
        auc = sum(torch.sigmoid(2 * (p - n)) for p in positives for n in negatives) / (5 * 23)
        assert_same_value_and_gradient(loss(embeddings, IDENTITIES), 1 - auc + 30 * multiplier * excess, embeddings)
    assert multiplier > 0


def test_tolerance_relieves_the_constraint():
    strict, loose = PointwiseROCLoss(0.01), PointwiseROCLoss(0.01, tolerance=0.9)
    for seed in range(120):
        strict(batch(seed), IDENTITIES), loose(batch(seed), IDENTITIES)
    assert strict.multiplier == 1
    assert loose.multiplier < 0.1


@BOTH
@pytest.mark.parametrize("identities", [[0] * 8, list(range(8))])
def test_batch_with_one_kind_of_pair_costs_nothing(kind, identities):
    embeddings = batch(0)
    value = kind()(embeddings, torch.tensor(identities))
    value.backward()
    assert value == 0
    assert not embeddings.grad.any()


@BOTH
def test_state_is_saved_and_only_finite_training_batches_change_it(kind):
    loss, restored = kind(cache_size=10), kind(cache_size=10)
    loss(batch(0), IDENTITIES)
    restored.load_state_dict(loss.state_dict())
    assert loss(batch(1) * torch.nan, IDENTITIES).isnan()
    assert loss.eval()(batch(1), IDENTITIES) == loss(batch(1), IDENTITIES)
    torch.testing.assert_close(loss.state_dict(), restored.state_dict())
    assert loss.train()(batch(2), IDENTITIES) == restored(batch(2), IDENTITIES)


@BOTH
def test_mixed_precision_does_not_round_the_scores(kind):
    embeddings = batch(0).bfloat16()
    with torch.autocast("cpu"):
        value = kind().eval()(embeddings, IDENTITIES)
    assert value == kind().eval()(embeddings.float(), IDENTITIES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PairRankLoss(sigma=0), "sigma"),
        (lambda: PairRankLoss(temperature=-1), "temperature"),
        (lambda: PointwiseROCLoss(0.5, tolerance=0.5), "tolerance"),
        (lambda: PairRankLoss()(batch(0), IDENTITIES[:3]), "shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
