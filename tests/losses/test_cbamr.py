import copy
import math
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional

from hf_cbamr import CBAMRLoss

SURROGATES = {
    "logistic": lambda margin: torch.log(1 + torch.exp(-margin)),
    "hinge": lambda margin: torch.clamp(1 - margin, min=0),
    "exponential": lambda margin: torch.exp(-margin),
}


def by_the_equations(caches, head, embeddings, labels, fpr, sigma, gamma, rank_by, surrogate, cut_weights):
    for embedding, label in zip(embeddings, labels, strict=True):
        caches[label].append(embedding.detach())
    total = weight_sum = 0
    for cut, cut_weight in enumerate(cut_weights):
        column = cut if head.out_features > 1 else 0
        positives = [e for e, label in zip(embeddings, labels, strict=True) if label > cut]
        negatives = [e for e, label in zip(embeddings, labels, strict=True) if label <= cut]
        if not positives or not negatives:
            continue
        cached = [e for cache in caches[: cut + 1] for e in cache]
        cached_scores = [head(e)[column].item() for e in cached]
        cached_ranks = [sum(other > score for other in cached_scores) for score in cached_scores]
        probabilities = []
        for e in negatives:
            if rank_by == "score":
                rank = sum(other > head(e)[column].item() for other in cached_scores)
            else:
                a = [math.exp(gamma * functional.cosine_similarity(e, other, dim=0).item()) for other in cached]
                rank = sum(a_j * r_j for a_j, r_j in zip(a, cached_ranks, strict=True)) / sum(a)  # Eq. 13, 14
            probabilities.append(math.exp(-((rank / len(cached) - fpr) ** 2) / (2 * sigma**2)))  # Eq. 15
        for positive in positives:
            for negative, probability in zip(negatives, probabilities, strict=True):
                pair = SURROGATES[surrogate](head(positive)[column] - head(negative)[column])
                total = total + cut_weight * pair * probability / sum(probabilities) / len(positives)  # Eq. 16, 7
        weight_sum += cut_weight
    return total / weight_sum


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("rank_by", ["similarity", "score"])
@pytest.mark.parametrize(
    ("surrogate", "gamma", "cache_size"), [("logistic", 40, 7), ("hinge", 2, 2), ("exponential", 400, 50)]
)
def test_values_and_gradients_follow_the_equations(outputs, rank_by, surrogate, gamma, cache_size):
    torch.manual_seed(0)
    options = {"fpr": 0.1, "sigma": 0.2, "gamma": gamma, "rank_by": rank_by, "surrogate": surrogate}
    options["cut_weights"] = [1, 2, 0.5]
    loss, head = CBAMRLoss(4, 5, cache_size=cache_size, **options), nn.Linear(5, outputs)
    caches = [deque(maxlen=cache_size) for _ in range(4)]
    for step in range(5):
        embeddings = torch.randn(12, 5, requires_grad=True)
        labels = torch.randint(1 if step in (0, 3) else 0, 4, (12,))
        actual = loss(head(embeddings), labels, embeddings, head)
        expected = by_the_equations(caches, head, embeddings, labels, **options)
        torch.testing.assert_close(actual, expected)
        wanted = [embeddings, head.weight]
        torch.testing.assert_close(torch.autograd.grad(actual, wanted), torch.autograd.grad(expected, wanted))
        nn.init.normal_(head.weight, std=0.5)  # the cache must be scored with the current head


def batch(labels=(0, 0, 1, 1, 2, 2), seed=0):
    torch.manual_seed(seed)
    head, embeddings = nn.Linear(4, 2), torch.randn(len(labels), 4, requires_grad=True)
    return head(embeddings), torch.tensor(labels), embeddings, head


def test_the_pointwise_term_is_binary_cross_entropy():
    scores, labels, *_ = arguments = batch()
    added = CBAMRLoss(3, 4, pointwise_weight=2)(*arguments) - CBAMRLoss(3, 4)(*arguments)
    targets = (labels[:, None] > torch.arange(2)).float()
    torch.testing.assert_close(added, 2 * functional.binary_cross_entropy(scores.sigmoid(), targets))


@pytest.mark.parametrize("label", [0, 2])
def test_a_one_class_batch_steps_any_optimiser(label):
    loss, arguments = CBAMRLoss(3, 4), batch([label] * 4)
    value, head = loss(*arguments), arguments[3]
    value.backward()
    torch.optim.AdamW(head.parameters()).step()
    assert value == 0 and not head.weight.grad.any() and not head.bias.grad.any()
    assert loss.cache.filled().sum() == (4 if label == 0 else 0)


@pytest.mark.parametrize("surrogate", SURROGATES)
@pytest.mark.parametrize("rank_by", ["similarity", "score"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("margin", [0.0, 1000.0, -1000.0])
def test_huge_margins_empty_caches_and_tiny_sigma_stay_finite(surrogate, rank_by, training, margin):
    head, embeddings = nn.Linear(1, 1), torch.tensor([[0.0], [0.0], [margin], [margin]], requires_grad=True)
    nn.init.ones_(head.weight)
    loss = CBAMRLoss(2, 1, sigma=1e-4, surrogate=surrogate, rank_by=rank_by).train(training)
    value = loss(head(embeddings), torch.tensor([0, 0, 1, 1]), embeddings, head)
    value.backward()
    assert value.isfinite() and embeddings.grad.isfinite().all()
    assert margin > 0 or embeddings.grad[2] < 0  # a misranked pair still pulls


def test_evaluation_reads_the_cache_without_changing_it():
    loss = CBAMRLoss(3, 4)
    loss(*batch())
    before = copy.deepcopy(loss.eval().state_dict())
    assert loss(*batch(seed=1)) == loss(*batch(seed=1)) != CBAMRLoss(3, 4).eval()(*batch(seed=1))
    torch.testing.assert_close(loss.state_dict(), before)


def test_the_state_dict_is_all_the_state():
    loss, restored = CBAMRLoss(3, 4, cache_size=3), CBAMRLoss(3, 4, cache_size=3)
    loss(*batch())
    restored.load_state_dict(loss.state_dict())
    assert loss(*batch(seed=1)) == restored(*batch(seed=1))
    torch.testing.assert_close(loss.state_dict(), restored.state_dict())


@pytest.mark.parametrize("poisoned", [0, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_batch_stays_out_of_the_cache(poisoned, value):
    loss, arguments = CBAMRLoss(3, 4), batch()
    arguments[poisoned].data[5, 0] = value
    loss(*arguments)
    assert not loss.cache.pushed.any() and not loss.cache.embeddings.any()
    assert loss(*batch()).isfinite()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_a_float32_loss(dtype):
    _, labels, embeddings, head = arguments = batch()
    with torch.autocast("cpu", dtype):
        exact = CBAMRLoss(3, 4)(*arguments)
    assert exact == CBAMRLoss(3, 4)(*arguments)
    head, embeddings = copy.deepcopy(head).to(dtype), embeddings.to(dtype)
    value = CBAMRLoss(3, 4)(head(embeddings), labels, embeddings, head)
    assert value.dtype == torch.float32 and value.item() == pytest.approx(exact.item(), rel=0.05)


@pytest.mark.parametrize("rank_by", ["similarity", "score"])
def test_needs_no_value_on_the_host(rank_by):
    """Tensors on the meta device have no values, so reading one, or a shape that depends on one, would raise."""
    with torch.device("meta"):
        scores, labels, embeddings, head = batch()
        CBAMRLoss(3, 4, rank_by=rank_by, pointwise_weight=1)(scores, labels, embeddings, head).backward()
    assert head.weight.grad.shape == (2, 4)


def test_diagnostics():
    loss = CBAMRLoss(3, 4, sigma=1e3, cache_size=8)
    loss(*batch())
    assert loss.diagnostics() == pytest.approx({"cache_fill": 4 / 16, "effective_negatives": (2 + 4) / 2})


def test_a_plain_loop_learns_to_rank():
    torch.manual_seed(0)
    body, head, loss = nn.Linear(6, 8), nn.Linear(8, 1), CBAMRLoss(3, 8, cache_size=64)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    for _ in range(150):
        labels = torch.randint(3, (32,))
        embeddings = body(torch.randn(32, 6) + functional.pad(labels[:, None], (0, 5)))
        optimizer.zero_grad()
        loss(head(embeddings), labels, embeddings, head).backward()
        optimizer.step()
    assert functional.normalize(head.weight @ body.weight)[0, 0] > 0.95  # only the first feature tells the class


@pytest.mark.parametrize(
    "options",
    [
        {"fpr": 1},
        {"sigma": 0},
        {"gamma": -1},
        {"cache_size": 0},
        {"rank_by": "x"},
        {"surrogate": "x"},
        {"cut_weights": [1]},
    ],
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CBAMRLoss(3, 4, **options)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(6, 3), "1 output"),
        (1, torch.tensor([0, 1, 2, 3, 0, 0]), "between 0 and 2"),
        (1, torch.zeros(6), "integer class indices"),
        (2, torch.zeros(6, 5), "embedding_dim"),
        (3, nn.Identity(), "nn.Linear"),
    ],
)
def test_bad_arguments(position, value, message):
    arguments = list(batch())
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        CBAMRLoss(3, 4)(*arguments)
