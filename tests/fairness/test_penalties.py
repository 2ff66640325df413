import copy

import numpy as np
import pytest
import torch

from hf_cbamr import tpr_at_fpr
from hf_cbamr.fairness import AUCPenalty, ROCPenalty, auc_gap, roc_gap
from hf_cbamr.fairness.penalties import PENALTY_KINDS, build_penalty

KINDS = ["roc", "bpsn"]


def batch(seed, size=64, num_classes=3, num_groups=2):
    """Scores that rise with the label and with the group."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(num_classes, (size,), generator=generator)
    groups = torch.randint(num_groups, (size,), generator=generator)
    scores = torch.randn(size, num_classes - 1, generator=generator) + (labels + groups)[:, None]
    return scores.requires_grad_(), labels, groups


def warmed(kind, num_groups=2):
    penalty = build_penalty(kind, num_classes=3, num_groups=num_groups, fpr=0.1, weight=0.7)
    for seed in range(5):
        penalty(*batch(seed, num_groups=num_groups))
    return penalty


def same_state(first, second):
    return all(torch.equal(value, second.state_dict()[name]) for name, value in first.state_dict().items())


@pytest.mark.parametrize("both", [False, True])
def test_roc_penalty_matches_a_loop(both):
    penalty = ROCPenalty(fprs=[0.1, 0.25], tprs=[0.5], num_classes=3, num_groups=3, weight=0.7, shift_both_classes=both)
    scores, labels, groups = batch(0, size=200, num_groups=3)
    groups[:20] = -1
    value = penalty(scores, labels, groups)
    expected = 0
    for cut, group, point in np.ndindex(2, 3, 3):
        rows = labels > cut if point == 2 else labels <= cut
        t = scores[rows, cut].sort(descending=True).values[int([0.1, 0.25, 0.5][point] * rows.sum().item())]
        flags = torch.sigmoid((scores[:, cut] - t) / (0.2 * scores[:, cut].std(correction=0)))
        rows = rows | both
        gap = flags[rows & (groups == group)].mean() - flags[rows & (groups != group) & (groups >= 0)].mean()
        expected += 0.7 * penalty.c[cut, group, point] * gap / 6
        assert penalty.t[cut, point] == t
    assert value.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("constraint", [*PENALTY_KINDS[1:], (1, -2, 0.5, 0, 3)])
def test_auc_penalty_tends_to_the_measured_gap_and_c_takes_its_sign(constraint):
    scores, labels, groups = batch(0, size=900, num_groups=3)
    scores = scores.detach().round()
    gaps = [[auc_gap(labels, scores, groups, constraint, cut=cut, group=g) for g in range(3)] for cut in range(2)]
    penalty = AUCPenalty(constraint, num_classes=3, num_groups=3).eval()
    penalty.adapt(scores, labels, groups)
    assert np.array_equal(penalty.c[..., 0].sign(), np.sign(gaps))
    penalty.scale.fill_(1e-3)
    assert penalty(scores, labels, groups).item() == pytest.approx(np.mean(penalty.c[..., 0].numpy() * gaps), rel=1e-3)


def test_t_is_the_operating_threshold_of_the_recent_rows():
    penalty = ROCPenalty(fprs=[0.1], num_classes=3, memory_size=200)
    batches = [batch(seed) for seed in range(5)]
    for rows in batches:
        penalty(*rows)
    scores, labels, _ = (torch.cat(column)[-200:] for column in zip(*batches, strict=True))
    assert penalty.t[:, 0].tolist() == tpr_at_fpr(labels, scores, 0.1).thresholds.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_state_resumes_exactly_and_evaluation_leaves_it_alone(kind):
    penalty, random_state = warmed(kind), torch.get_rng_state()
    resumed = build_penalty(kind, num_classes=3, num_groups=2, fpr=0.1, weight=0.7)
    resumed.load_state_dict(penalty.state_dict())
    assert penalty.eval()(*batch(8)) == penalty(*batch(8))
    assert penalty.train()(*batch(9)) == resumed(*batch(9))
    assert same_state(penalty, resumed) and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("kind", KINDS)
def test_the_scale_and_offset_of_the_scores_do_not_matter(kind):
    plain, moved = (build_penalty(kind, num_classes=3, num_groups=2, fpr=0.1, weight=1) for _ in range(2))
    for seed in range(3):
        scores, *rest = batch(seed)
        value = plain(scores, *rest)
        assert moved(scores * 1000 - 5000, *rest).item() == pytest.approx(value.item(), rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("group", [0, 1, -1])
def test_a_batch_without_both_groups_adds_nothing_but_is_remembered(kind, group):
    penalty = warmed(kind)
    scores, labels, groups = batch(9)
    value = penalty(scores, labels, torch.full_like(groups, group))
    value.backward()
    assert value == 0 and not scores.grad.any()
    assert torch.equal(penalty.recent_scores[-64:], scores)


@pytest.mark.parametrize("kind", KINDS)
def test_odd_batches_keep_the_state_finite(kind):
    penalty = build_penalty(kind, num_classes=3, num_groups=2, fpr=0.1, weight=1)
    scores, labels, groups = batch(0)
    for rows in [(scores * 0, labels, groups), (scores[:1, 0], labels[:1], groups[:1]), (scores, labels * 0, groups)]:
        assert penalty(*rows).isfinite()
    penalty(scores * torch.nan, labels, groups)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        value = penalty(scores.bfloat16(), labels, groups) + penalty(scores[:, :1], labels, groups)
    value.backward()
    assert value.dtype == torch.float32 and value != 0 and scores.grad.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_no_value_is_read_back_from_the_device(kind):
    # Meta tensors have no values to read.
    assert warmed(kind).to("meta")(*(column.to("meta") for column in batch(0))).shape == ()


@pytest.mark.slow
def test_small_batches_close_the_gap_at_a_low_fpr():
    penalty = build_penalty("roc", num_classes=2, num_groups=2, fpr=0.03, weight=4)
    weights = torch.tensor([1.0, 0.0, 0.0], requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 700)

    def score(scores, groups):
        return weights[0] * scores[:, 0] + weights[1] * groups + weights[2]

    test_scores, test_labels, test_groups = batch(0, size=50_000, num_classes=2)
    assert roc_gap(test_labels, test_scores, test_groups, 0.03) > 0.14
    for seed in range(1, 701):
        scores, labels, groups = batch(seed, num_classes=2)
        # The group also raises the odds of being positive here, so the loss resists.
        keep = (labels == groups) | (torch.arange(64) % 2 == 0)
        scores, labels, groups = score(scores, groups)[keep], labels[keep], groups[keep]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels.float())
        optimizer.zero_grad()
        (loss + penalty(scores, labels, groups)).backward()
        optimizer.step()
        schedule.step()
    assert abs(roc_gap(test_labels, score(test_scores, test_groups), test_groups, 0.03)) < 0.03


def test_mistakes_are_named():
    settings = {"num_classes": 3, "num_groups": 2, "fpr": 0.1, "weight": 1}
    for message, kind, change in [
        ("Choose from roc, auc, intra_group", "parity", {}),
        ("two groups", "roc", {"num_groups": 1}),
        ("weight", "xauc", {"weight": -1}),
        ("between 0 and 1", "roc", {"fpr": 3}),
    ]:
        with pytest.raises(ValueError, match=message):
            build_penalty(kind, **settings | change)
    with pytest.raises(ValueError, match="at least one rate"):
        ROCPenalty()
    penalty = warmed("roc")
    before = copy.deepcopy(penalty)
    scores, labels, groups = batch(0)
    for message, rows in [
        ("groups must be integers from -1 to 1", (scores, labels, groups + 1)),
        ("labels must be integers from 0 to 2", (scores, labels / 2, groups)),
        ("Expected scores of shape", (scores.repeat(1, 2), labels, groups)),
        ("Expected scores of shape", (scores, labels[1:], groups)),
    ]:
        with pytest.raises(ValueError, match=message):
            penalty(*rows)
    assert same_state(penalty, before)
