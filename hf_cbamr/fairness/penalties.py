"""Penalties on the gaps between groups, to add to any loss.

Each is weight * c * (a smooth gap on the batch). The multiplier c in [-1, 1] stands in for the sign of the true gap:
it rises while the hard gap over recent rows is positive and falls while it is negative, so it settles at the pressure
that closes the gap.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..losses.cuts import full_precision
from ..metrics.inputs import check_rate, to_numpy
from .comparisons import compared_groups
from .constraints import NAMED_CONSTRAINTS, Constraint, cells_used, constraint_terms, pair_weights

PENALTY_KINDS = ("roc", "auc", *NAMED_CONSTRAINTS)

# A gap of this many standard errors moves c by a full step. Smaller ones are partly noise and move it less.
_CLEAR_GAP = 3
# The model lags behind c, so a bare sum of steps swings round the answer. c runs this many steps ahead to damp that.
_LEAD_STEPS = 15
# In standard deviations of the scores. A wider sigmoid is satisfied by moving rows that are far from the threshold.
_ROC_WIDTH = 0.2


class _AdaptivePenalty(nn.Module):
    """Holds c, the scores' scale and the recent rows. K cuts, P compared groups, J constraints each."""

    c: Tensor
    summed_steps: Tensor
    scale: Tensor
    recent_scores: Tensor
    recent_labels: Tensor
    recent_groups: Tensor
    compared: Tensor

    def __init__(
        self, num_constraints: int, num_classes: int, num_groups: int, weight: float, step: float, memory_size: int
    ) -> None:
        super().__init__()
        if num_classes < 2 or num_groups < 2:
            raise ValueError(
                f"A fairness penalty needs two classes and two groups; got {num_classes} and {num_groups}."
            )
        if not 0 <= weight < math.inf:
            raise ValueError(f"The penalty's weight must be finite and at least 0; got {weight}.")
        if not 0 < step <= 1:
            raise ValueError(f"step must be above 0 and at most 1; got {step}.")
        if memory_size < 1:
            raise ValueError(f"memory_size must be at least 1; got {memory_size}.")
        self.num_cuts = num_classes - 1
        self.num_groups = num_groups
        self.weight = weight
        self.step = step
        self.register_buffer("compared", torch.tensor(compared_groups(num_groups)), persistent=False)
        self.register_buffer("c", torch.zeros(self.num_cuts, len(self.compared), num_constraints))
        self.register_buffer("summed_steps", torch.zeros_like(self.c))
        self.register_buffer("scale", torch.ones(self.num_cuts))
        self.register_buffer("recent_scores", torch.zeros(memory_size, self.num_cuts))
        self.register_buffer("recent_labels", torch.full((memory_size,), -1))  # -1 marks an empty slot.
        self.register_buffer("recent_groups", torch.full((memory_size,), -1))

    def forward(self, scores: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return the penalty. In training mode the batch first joins the recent rows, and c adapts to them.

        Args:
            scores: Shape (N,), (N, 1) or (N, M-1), on any scale.
            labels: Class indices, shape (N,).
            groups: Group indices, shape (N,); -1 where unknown.

        Returns:
            A float32 scalar to add to the loss.
        """
        with full_precision(scores.device):
            scores, labels, groups = self._checked(scores, labels, groups)
            if self.training:
                self._remember(scores.detach(), labels, groups)
                self._adapt(self.recent_scores, self.recent_labels, self.recent_groups)
            gaps, usable = self._smooth_gaps(scores, self._cells(labels, groups))
            return self.weight * (self.c * usable * gaps).sum(dim=-1).mean()

    def adapt(self, scores: Tensor, labels: Tensor, groups: Tensor) -> None:
        """Adapt c once to these rows. To steer by held-out rows alone, call this and keep the module in eval mode.

        Args:
            scores: Shape (N,), (N, 1) or (N, M-1), on any scale.
            labels: Class indices, shape (N,).
            groups: Group indices, shape (N,); -1 where unknown.

        Examples:
            >>> penalty = AUCPenalty("bpsn").eval()
            >>> penalty.adapt(torch.randn(64), torch.arange(64) % 2, torch.arange(64) // 32)
        """
        with full_precision(scores.device):
            self._adapt(*self._checked(scores.detach(), labels, groups))

    def _checked(self, scores: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_one_per_row = labels.shape == groups.shape == scores.shape[:1]
        if not is_one_per_row or scores.shape[1:] not in {(), (1,), (self.num_cuts,)}:
            raise ValueError(
                f"Expected scores of shape (N,) or (N, {self.num_cuts}), and labels and groups of shape (N,); "
                f"got {tuple(scores.shape)}, {tuple(labels.shape)} and {tuple(groups.shape)}."
            )
        _check_indices(labels, "labels", 0, self.num_cuts)
        _check_indices(groups, "groups", -1, self.num_groups - 1)
        if scores.ndim == 1:
            scores = scores[:, None]
        scores = scores.float().expand(-1, self.num_cuts)
        # A step that overflows in half precision is skipped by the scaler and must not spoil the state.
        labels = torch.where(scores.isfinite().all(dim=1), labels.long(), -1)
        return scores, labels, groups.long()

    def _remember(self, scores: Tensor, labels: Tensor, groups: Tensor) -> None:
        _shift_in(self.recent_scores, scores)
        _shift_in(self.recent_labels, labels)
        _shift_in(self.recent_groups, groups)

    def _sides(self, labels: Tensor) -> Tensor:
        """Return (N, K, 2): is the row a negative, a positive of each cut."""
        is_positive = labels[:, None] > torch.arange(self.num_cuts, device=labels.device)
        is_negative = ~is_positive & (labels[:, None] >= 0)
        return torch.stack([is_negative, is_positive], dim=-1)

    def _cells(self, labels: Tensor, groups: Tensor) -> Tensor:
        """Return (N, K, P, 4): is the row in H0, H1, G0, G1."""
        in_group = groups[:, None] == self.compared
        in_reference = ~in_group & (groups[:, None] >= 0)
        membership = torch.stack([in_reference, in_group], dim=-1)
        by_side_and_group = self._sides(labels)[:, :, None, :, None] & membership[:, None, :, None, :]
        return by_side_and_group.flatten(-2).float()

    def _adapt(self, scores: Tensor, labels: Tensor, groups: Tensor) -> None:
        filled = labels[:, None] >= 0
        scores = torch.where(filled, scores, 0)
        count = filled.sum().clamp(min=1)
        deviations = torch.where(filled, scores - scores.sum(dim=0) / count, 0)
        spread = (deviations.square().sum(dim=0) / count).sqrt()
        self.scale.copy_(torch.where(spread > 1e-6, spread, self.scale))
        gaps = self._standardized_gaps(scores, labels, self._cells(labels, groups))
        steps = self.step * (gaps / _CLEAR_GAP).clamp(-1, 1)
        self.summed_steps.add_(steps).clamp_(-1, 1)
        self.c.copy_((self.summed_steps + _LEAD_STEPS * steps).clamp(-1, 1))

    def _standardized_gaps(self, scores: Tensor, labels: Tensor, cells: Tensor) -> Tensor:
        """Return (K, P, J): the hard gaps over their standard errors. An empty cell gives 0: no step."""
        raise NotImplementedError

    def _smooth_gaps(self, scores: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return (K, P, J) twice: the differentiable gaps, and whether the batch has the rows that each needs."""
        raise NotImplementedError


class ROCPenalty(_AdaptivePenalty):
    """Make groups share their rates at chosen points of the ROC curve.

    Args:
        fprs: Overall FPRs at whose thresholds the groups should have equal FPRs.
        tprs: Overall TPRs at whose thresholds the groups should have equal TPRs.
        num_classes: Ordered classes. The penalty is the mean over their cuts.
        num_groups: With more than two, the penalty is the mean over each group against the rest.
        weight: The largest pressure that c can apply.
        step: How fast c adapts: the most that one adaptation adds to it for good.
        memory_size: Recent rows kept to place the thresholds t and to measure the hard gaps.
        shift_both_classes: Push all of a group's rows near a threshold, not only the constrained class. A network
            that can fit its rows then has to learn a shift for the group, which carries over to new rows.

    Examples:
        >>> penalty = ROCPenalty(fprs=[0.1])
        >>> scores = torch.randn(64, requires_grad=True)
        >>> labels = torch.arange(64) % 2
        >>> groups = torch.arange(64) // 32
        >>> loss = nn.functional.binary_cross_entropy_with_logits(scores, labels.float())
        >>> (loss + penalty(scores, labels, groups)).backward()
    """

    t: Tensor
    alphas: Tensor
    side: Tensor

    def __init__(
        self,
        *,
        fprs: Sequence[float] = (),
        tprs: Sequence[float] = (),
        num_classes: int = 2,
        num_groups: int = 2,
        weight: float = 1.0,
        step: float = 0.01,
        memory_size: int = 1024,
        shift_both_classes: bool = False,
    ) -> None:
        points = [("negatives", check_rate(rate, "fprs")) for rate in to_numpy(fprs, "fprs").ravel()]
        points += [("positives", check_rate(rate, "tprs")) for rate in to_numpy(tprs, "tprs").ravel()]
        if not points:
            raise ValueError("A ROC penalty needs at least one rate in fprs or tprs.")
        super().__init__(len(points), num_classes, num_groups, weight, step, memory_size)
        self.points = points
        self.shift_both_classes = shift_both_classes
        self.register_buffer("alphas", torch.tensor([alpha for _, alpha in points]), persistent=False)
        sides = [1 if among == "positives" else 0 for among, _ in points]
        self.register_buffer("side", torch.tensor(sides), persistent=False)
        self.register_buffer("t", torch.zeros(self.num_cuts, len(points)))

    def _rate_gaps(self, flags: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the group's mean of flags (N, K, J) less the reference's, and their sizes (K, P, J, 2)."""
        rows = cells.unflatten(-1, (2, 2))[:, :, :, self.side]
        counts = rows.sum(dim=0)
        rates = (flags[:, :, None, :, None] * rows).sum(dim=0) / counts.clamp(min=1)
        return rates[..., 1] - rates[..., 0], counts

    def _move_thresholds(self, scores: Tensor, labels: Tensor) -> None:
        """Set each t to the score that a share alpha of its side exceeds. Without rows of that side, it stays."""
        sides = self._sides(labels)
        by_cut_and_side = torch.where(sides, scores[..., None], -torch.inf).permute(1, 2, 0)
        descending = by_cut_and_side.sort(descending=True).values[:, self.side]
        sizes = sides.sum(dim=0)[:, self.side]
        ranks = (self.alphas * sizes).long().clamp(max=len(scores) - 1)
        quantiles = descending.gather(2, ranks[..., None])[..., 0]
        self.t.copy_(torch.where(sizes > 0, quantiles, self.t))

    def _standardized_gaps(self, scores: Tensor, labels: Tensor, cells: Tensor) -> Tensor:
        self._move_thresholds(scores, labels)
        flags = (scores[..., None] > self.t).float()
        gaps, counts = self._rate_gaps(flags, cells)
        variances = self.alphas * (1 - self.alphas) * counts.reciprocal().sum(dim=-1)
        return gaps / variances.sqrt()

    def _smooth_gaps(self, scores: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        if self.shift_both_classes:
            cells = cells + cells.roll(2, dims=-1)  # Each cell gains its group's other class.
        flags = torch.sigmoid((scores[..., None] - self.t) / (_ROC_WIDTH * self.scale[:, None]))
        gaps, counts = self._rate_gaps(flags, cells)
        return gaps, (counts > 0).all(dim=-1)


class AUCPenalty(_AdaptivePenalty):
    """Close the gap of an AUC constraint.

    Args:
        constraint: "intra_group", "bnsp", "bpsn", "xauc", "equality_gap", or five weights on the elementary measures.
        num_classes: Ordered classes. The penalty is the mean over their cuts.
        num_groups: With more than two, the penalty is the mean over each group against the rest.
        weight: The largest pressure that c can apply.
        step: How fast c adapts: the most that one adaptation adds to it for good.
        memory_size: Recent rows kept to measure the hard gap.

    Examples:
        >>> penalty = AUCPenalty("bpsn")
        >>> scores = torch.randn(64, requires_grad=True)
        >>> labels = torch.arange(64) % 2
        >>> groups = torch.arange(64) // 32
        >>> loss = nn.functional.binary_cross_entropy_with_logits(scores, labels.float())
        >>> (loss + penalty(scores, labels, groups)).backward()
    """

    terms: Tensor
    used: Tensor

    def __init__(
        self,
        constraint: Constraint,
        *,
        num_classes: int = 2,
        num_groups: int = 2,
        weight: float = 1.0,
        step: float = 0.01,
        memory_size: int = 1024,
    ) -> None:
        super().__init__(1, num_classes, num_groups, weight, step, memory_size)
        terms = constraint_terms(constraint)
        self.register_buffer("terms", torch.tensor(terms, dtype=torch.float32), persistent=False)
        self.register_buffer("used", torch.tensor(cells_used(terms)).nonzero()[:, 0], persistent=False)

    def _auc_gaps(self, beaten: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gaps and the sizes of the cells they read, given how much of each cell each row outscores."""
        counts = cells.sum(dim=0)
        wins = torch.einsum("nkpi,nkpj->kpij", beaten, cells)
        aucs = wins / (counts[..., :, None] * counts[..., None, :]).clamp(min=1)
        gaps = (pair_weights(self.terms, counts) * (aucs - 0.5)).sum(dim=(-2, -1))
        return gaps[..., None], counts[..., None, self.used]

    def _standardized_gaps(self, scores: Tensor, labels: Tensor, cells: Tensor) -> Tensor:
        by_cut = scores.T.contiguous()
        ranked, order = by_cut.sort()

        def pick(values: Tensor, rows: Tensor) -> Tensor:
            return values.take_along_dim(rows.T[..., None, None], dim=0)

        # Counting in integers is exact, and deterministic on every device.
        ascending_cells = torch.cat([torch.zeros_like(cells[:1]), pick(cells, order)])
        running_counts = ascending_cells.long().cumsum(dim=0)
        below = pick(running_counts, torch.searchsorted(ranked, by_cut))
        below_or_equal = pick(running_counts, torch.searchsorted(ranked, by_cut, right=True))
        gaps, counts = self._auc_gaps((below + below_or_equal) / 2, cells)
        variances = counts.reciprocal().sum(dim=-1) / 12  # As of an AUC between identical distributions.
        return gaps / variances.sqrt()

    def _smooth_gaps(self, scores: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        scaled = (2 / self.scale * scores).T
        outscores = torch.sigmoid(scaled[:, :, None] - scaled[:, None, :])
        beaten = torch.einsum("knm,mkpi->nkpi", outscores, cells)
        gaps, counts = self._auc_gaps(beaten, cells)
        return gaps, (counts > 0).all(dim=-1)


def build_penalty(kind: str, *, num_classes: int, num_groups: int, fpr: float, weight: float) -> nn.Module:
    """Return the Trainer's penalty: "roc" for equal FPRs at `fpr`, or the name of an AUC constraint."""
    if kind not in PENALTY_KINDS:
        raise ValueError(f"Unknown fairness penalty {kind!r}. Choose from {', '.join(PENALTY_KINDS)}.")
    if kind != "roc":
        return AUCPenalty(kind, num_classes=num_classes, num_groups=num_groups, weight=weight)
    # Enough rows to hold some thirty above the threshold.
    memory_size = min(max(1024, round(30 / check_rate(fpr, "fpr"))), 16384)
    return ROCPenalty(
        fprs=[fpr],
        num_classes=num_classes,
        num_groups=num_groups,
        weight=weight,
        memory_size=memory_size,
        shift_both_classes=True,
    )


def _check_indices(values: Tensor, name: str, low: int, high: int) -> None:
    if not values.is_cpu:  # Reading values from an accelerator would stall every step.
        return
    is_valid = (values >= low) & (values <= high) & (values == values.long())
    if not is_valid.all():
        raise ValueError(f"{name} must be integers from {low} to {high}; got {values.unique().tolist()}.")


def _shift_in(memory: Tensor, new: Tensor) -> None:
    """Put `new` at the end of `memory`, whose oldest rows make room."""
    memory.copy_(torch.cat([memory, new])[-len(memory) :])
