"""Gaps between groups in AUC and at points of the ROC curve."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..metrics.inputs import check_rate
from ..metrics.operating_point import tpr_at_fpr
from .comparisons import CELLS_AMONG, Comparison, GroupedScores, TooFewRowsError, compared_groups
from .constraints import G1, H1, NAMED_CONSTRAINTS, Constraint

_ELEMENTARY_CONSTRAINTS = {f"c{index + 1}": gamma for index, gamma in enumerate(np.eye(5).tolist())}


def elementary_measures(
    y_true: Any, y_score: Any, groups: Any, *, cut: int | None = None, group: Any = None, num_classes: int | None = None
) -> np.ndarray:
    """Compute the five measures of which every AUC gap is a weighted sum.

    With H0 and G0 the reference's negatives and positives, and H1 and G1 the group's, they are AUC(H0, H1) - 1/2,
    1/2 - AUC(G0, G1), AUC(H0, G0) - AUC(H0, G1), AUC(H0, G1) - AUC(H1, G0) and AUC(H1, G0) - AUC(H1, G1).

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: Scores, shape (N,) or (N, M-1).
        groups: One group per row. Rows with None or NaN are left out with a warning.
        cut: The cut to measure. Needed with more than two classes.
        group: The group to set against the rest. With two groups it defaults to the one that sorts last.
        num_classes: M, for when the highest classes are absent.

    Returns:
        The measures C1 to C5. All are zero for identically distributed groups.

    Examples:
        Every negative of group b scores above those of group a, and all positives score alike:

        >>> labels = np.repeat([0, 1, 0, 1], 20)
        >>> scores = np.repeat([0.1, 0.9, 0.2, 0.9], 20)
        >>> elementary_measures(labels, scores, np.repeat(["a", "b"], 40)).tolist()
        [0.5, 0.0, 0.0, 0.0, 0.0]
    """
    comparison = _select(GroupedScores(y_true, y_score, groups, num_classes), cut, group)
    return np.array([comparison.auc_gap(gamma) for gamma in _ELEMENTARY_CONSTRAINTS.values()])


def auc_gap(
    y_true: Any,
    y_score: Any,
    groups: Any,
    constraint: Constraint,
    *,
    cut: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
) -> float:
    """Return the signed gap of an AUC constraint between a group and its reference.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: Scores, shape (N,) or (N, M-1).
        groups: One group per row. Rows with None or NaN are left out with a warning.
        constraint: "intra_group", "bnsp", "bpsn", "xauc", "equality_gap", or five weights on the elementary measures.
        cut: The cut to measure. Needed with more than two classes.
        group: The group to set against the rest. With two groups it defaults to the one that sorts last.
        num_classes: M, for when the highest classes are absent.

    Returns:
        The gap, which is zero for identically distributed groups.

    Raises:
        ValueError: If a group has fewer than 20 of the negatives or positives that the constraint reads.

    Examples:
        The scores rank group a perfectly, and group b no better than chance:

        >>> labels = np.repeat([0, 1, 0, 1], 20)
        >>> scores = np.repeat([0.1, 0.9, 0.5, 0.5], 20)
        >>> auc_gap(labels, scores, np.repeat(["a", "b"], 40), "intra_group")
        0.5
    """
    return _select(GroupedScores(y_true, y_score, groups, num_classes), cut, group).auc_gap(constraint)


def roc_gap(
    y_true: Any,
    y_score: Any,
    groups: Any,
    alpha: float,
    *,
    among: str = "negatives",
    cut: int | None = None,
    group: Any = None,
    num_classes: int | None = None,
) -> float:
    """Return how much more often the group is flagged, at the threshold that flags a share `alpha` of the reference.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: Scores, shape (N,) or (N, M-1).
        groups: One group per row. Rows with None or NaN are left out with a warning.
        alpha: The share of the reference that is flagged.
        among: "negatives" for a gap in FPR, or "positives" for one in TPR.
        cut: The cut to measure. Needed with more than two classes.
        group: The group to set against the rest. With two groups it defaults to the one that sorts last.
        num_classes: M, for when the highest classes are absent.

    Returns:
        The group's rate less the reference's.

    Raises:
        ValueError: If a side has fewer than 20 such rows, or fewer than 1 / alpha.

    Examples:
        Group b's negatives score 10 higher, so 20% of them are flagged where 10% of group a's are:

        >>> scores = np.concatenate([np.arange(100), np.arange(100) + 10, [200, 200]])
        >>> labels = [0] * 200 + [1, 1]
        >>> groups = ["a"] * 100 + ["b"] * 100 + ["a", "b"]
        >>> round(roc_gap(labels, scores, groups, alpha=0.1), 3)
        0.1
    """
    alpha = check_rate(alpha, "alpha")
    if among not in CELLS_AMONG:
        raise ValueError(f"among must be 'negatives' or 'positives'; got {among!r}.")
    return _select(GroupedScores(y_true, y_score, groups, num_classes), cut, group).roc_gap(among, alpha)


def fairness_summary(
    y_true: Any, y_score: Any, groups: Any, *, fpr: float, num_classes: int | None = None
) -> dict[str, Any]:
    """Compute every measure for every cut and group.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: Scores, shape (N,) or (N, M-1).
        groups: One group per row, or None or NaN where it is unknown.
        fpr: The false positive rate at which the ROC gaps are measured.
        num_classes: M, for when the highest classes are absent.

    Returns:
        A dict that is ready for JSON. "unknown_rows" counts the rows without a group, and "notes" holds remarks on
        the whole. "comparisons" lists one flat dict per cut and group: `cut`, `group`, `reference`, the group's
        `negatives` and `positives`, the cut's overall `tpr` at `fpr`, `roc_gap_negatives` (at alpha = fpr),
        `roc_gap_positives` (at alpha = tpr), the five named AUC gaps, `c1` to `c5`, and `notes`. A measure that
        cannot be judged is None, and `notes` says why.

    Examples:
        >>> labels = np.repeat([0, 1, 0, 1], 20)
        >>> scores = np.repeat([0.1, 0.9, 0.5, 0.5], 20)
        >>> [row] = fairness_summary(labels, scores, np.repeat(["a", "b"], 40), fpr=0.1)["comparisons"]
        >>> row["group"], row["reference"], row["intra_group"], row["roc_gap_negatives"]
        ('b', 'a', 0.5, 1.0)
    """
    fpr = check_rate(fpr, "fpr")
    data = GroupedScores(y_true, y_score, groups, num_classes)
    unknown = int((data.codes < 0).sum())
    notes = [_unknown_note(data)] if unknown else []
    if len(data.names) < 2:
        notes.append(f"A gap needs two groups; found {data.names}.")
    comparisons = []
    point = tpr_at_fpr(data.labels, data.scores, fpr, num_classes=data.num_cuts + 1)
    for cut, tpr in enumerate(point.cut_tpr.tolist()):
        comparisons += [_measure_all(data.compare(cut, code), fpr, tpr) for code in compared_groups(len(data.names))]
    return {"fpr": fpr, "unknown_rows": unknown, "notes": notes, "comparisons": comparisons}


def _select(data: GroupedScores, cut: int | None, group: Any) -> Comparison:
    if (data.codes < 0).any():
        warnings.warn(_unknown_note(data), stacklevel=3)
    return data.select(cut, group)


def _unknown_note(data: GroupedScores) -> str:
    return f"{(data.codes < 0).sum()} of {len(data.codes)} rows have no group and are on neither side of a gap."


def _measure_all(comparison: Comparison, fpr: float, tpr: float) -> dict[str, Any]:
    def positives_gap() -> float:
        if not tpr > 0:
            raise TooFewRowsError(f"Cut {comparison.cut} has no true positives to compare at this FPR.")
        return comparison.roc_gap("positives", tpr)

    constraints: dict[str, Constraint] = {name: name for name in NAMED_CONSTRAINTS}
    constraints.update(_ELEMENTARY_CONSTRAINTS)
    measures: dict[str, Callable[[], float]] = {
        "roc_gap_negatives": partial(comparison.roc_gap, "negatives", fpr),
        "roc_gap_positives": positives_gap,
        **{name: partial(comparison.auc_gap, constraint) for name, constraint in constraints.items()},
    }
    row: dict[str, Any] = {
        "cut": comparison.cut,
        "group": comparison.group,
        "reference": comparison.reference,
        "negatives": len(comparison.cells[H1]),
        "positives": len(comparison.cells[G1]),
        "tpr": None if np.isnan(tpr) else tpr,
    }
    notes = []
    for name, measure in measures.items():
        try:
            row[name] = measure()
        except TooFewRowsError as error:
            row[name] = None
            notes.append(str(error))
    return row | {"notes": list(dict.fromkeys(notes))}
