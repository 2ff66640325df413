import itertools

import numpy as np
import pytest
import torch
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss, mean_squared_error

from hf_cbamr.losses import LOSSES, build_loss, num_outputs, output_names, read_out, resolve_head

M = 4
LABELS = np.array([0, 0, 1, 1, 1, 2, 3, 3, 2, 0])
ABOVE = LABELS[:, None] > np.arange(M - 1)
PAIRS = list(itertools.combinations(range(M), 2))


def outputs(loss, head="per_cut"):
    return np.random.default_rng(0).normal(0, 2, (len(LABELS), num_outputs(loss, M, head)))


def value(loss, logits):
    loss = build_loss(loss, num_classes=M) if isinstance(loss, str) else loss
    return loss(torch.tensor(logits), torch.tensor(LABELS)).item()


def scores(loss, logits, head):
    return read_out(loss, torch.tensor(logits), M, head).numpy()


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_cross_entropy_and_soft_labels():
    logits = outputs("ce")
    probabilities = softmax(logits, axis=1)
    assert value("ce", logits) == close(log_loss(LABELS, probabilities))
    targets = [softmax([-abs(label - other) for other in range(M)]) for label in LABELS]
    assert value("soft_label", logits) == close(-(targets * np.log(probabilities)).sum(1).mean())
    for loss in ("ce", "soft_label"):
        assert scores(loss, logits, "per_cut") == close(logit(1 - probabilities.cumsum(1)[:, :-1]))
        assert scores(loss, logits, "shared")[:, 1] == close(probabilities @ np.arange(M))


def test_nnrank_and_frank_hall():
    logits = outputs("fh")
    assert value("nnrank", logits) == close(mean_squared_error(ABOVE, expit(logits)))
    assert value("fh", logits) == close(log_loss(ABOVE.ravel(), expit(logits).ravel()))
    for loss in ("nnrank", "fh"):
        assert scores(loss, logits, "per_cut") == close(logits)
        assert scores(loss, logits, "shared")[:, 1] == close(expit(logits).sum(1))


@pytest.mark.parametrize("head", ["per_cut", "shared"])
def test_auc_loss(head):
    logits = outputs("fh_auc", head)
    columns = np.broadcast_to(logits, ABOVE.shape).T
    cuts = [
        np.mean([np.log1p(np.exp(n - p)) for p in s[y] for n in s[~y]]) for s, y in zip(columns, ABOVE.T, strict=True)
    ]
    assert value("fh_auc", logits) == close(np.mean(cuts))
    assert scores("fh_auc", logits, head) == close(columns.T)


def test_eban_moves_its_multipliers_only_in_training():
    logits, loss = outputs("eban", "shared"), build_loss("eban", num_classes=M, fpr=0.1)
    on_positives = np.array([np.log1p(np.exp(-logits[y])).mean() for y in ABOVE.T])
    on_negatives = np.array([np.log1p(np.exp(logits[~y])).mean() for y in ABOVE.T])
    for step in range(3):
        assert value(loss, logits) == close(
            np.mean(on_positives + (1 + step * 0.001 * (on_negatives - 0.1)) * on_negatives)
        )
    assert value(loss.eval(), logits) == value(loss, logits)
    loss.train().multipliers.zero_()
    value(loss, logits - 100)
    assert not loss.multipliers.any()


def test_duels():
    logits, losses = outputs("pr_ddag"), []
    for duel, (low, high) in enumerate(PAIRS):
        rows = np.isin(LABELS, [low, high])
        losses.append(log_loss(LABELS[rows] == high, expit(logits[rows, duel])))
    assert value("cr_ddag", logits) == value("pr_ddag", logits) == close(np.mean(losses))


def test_walking_and_flowing_through_the_graph():
    def walk(wins, low, high):
        after = (low + 1, high) if wins[low, high] > 0.5 else (low, high - 1)
        return after[0] + wins[low, high] if high - low == 1 else walk(wins, *after)

    def flow(wins, low, high):
        if low == high:
            return np.eye(M)[low]
        return wins[low, high] * flow(wins, low + 1, high) + (1 - wins[low, high]) * flow(wins, low, high - 1)

    logits = outputs("pr_ddag")
    rows = [dict(zip(PAIRS, expit(row), strict=True)) for row in logits]
    probabilities = np.array([flow(wins, 0, M - 1) for wins in rows])
    assert scores("cr_ddag", logits, "shared")[:, 0] == close([walk(wins, 0, M - 1) for wins in rows])
    assert scores("pr_ddag", logits, "shared")[:, 0] == close(probabilities @ np.arange(M))
    assert scores("pr_ddag", logits, "per_cut") == close(logit(1 - probabilities.cumsum(1)[:, :-1]))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("num_classes", [2, 5])
def test_read_outs_are_finite_for_saturated_outputs(loss, num_classes):
    head = resolve_head(loss, None)
    width = num_outputs(loss, num_classes, head)
    cut_scores = read_out(loss, 1000 * torch.randn(6, width, generator=torch.manual_seed(0)), num_classes, head)
    assert cut_scores.shape == (6, num_classes - 1) and cut_scores.isfinite().all()
    assert len(set(output_names(loss, list("abcde")[:num_classes], head))) == width


def test_unknown_names():
    for loss, head, message in [
        ("x", None, "Unknown loss"),
        ("ce", "x", "Unknown head"),
        ("cr_ddag", "per_cut", "no score"),
    ]:
        with pytest.raises(ValueError, match=message):
            resolve_head(loss, head)
