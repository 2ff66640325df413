"""AUC constraints as weights Γ on five elementary measures.

Two groups and two classes make four cells, always in the order H0, H1, G0, G1: the negatives of the reference and of
the group, then their positives. Every gap is a weighted sum of the six AUCs between two cells.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

Constraint = str | Sequence[float]

H0, H1, G0, G1 = range(4)

# ELEMENTARY[m, i, j] is the weight of AUC(cell i, cell j) - 1/2 in measure m.
ELEMENTARY = np.zeros((5, 4, 4))
ELEMENTARY[0, H0, H1] = 1
ELEMENTARY[1, G0, G1] = -1
ELEMENTARY[2, H0, G0] = 1
ELEMENTARY[2, H0, G1] = -1
ELEMENTARY[3, H0, G1] = 1
ELEMENTARY[3, H1, G0] = -1
ELEMENTARY[4, H1, G0] = 1
ELEMENTARY[4, H1, G1] = -1

# Γ depends linearly on the group's shares h1 of the negatives and g1 of the positives. Rows: constant, h1, g1.
_ZERO = (0, 0, 0, 0, 0)
NAMED_CONSTRAINTS = {
    "intra_group": ((0, 0, 1, 1, 1), _ZERO, _ZERO),
    "bnsp": ((0, 0, 1, 0, 0), (0, 0, -1, 0, 1), _ZERO),
    "bpsn": ((0, 0, 1, 1, 0), _ZERO, (0, 0, -1, 0, 1)),
    "xauc": ((0, 0, 0, 1, 0), _ZERO, _ZERO),
    "equality_gap": ((0, 1, 0, 0, 0), _ZERO, _ZERO),
}
# What the plain name "auc" stands for: of the five, this one is about a group's false alarms.
DEFAULT_AUC_CONSTRAINT = "bpsn"


def constraint_from_mixtures(
    p: Sequence[float], q: Sequence[float], p_other: Sequence[float], q_other: Sequence[float]
) -> tuple[float, ...]:
    """Build the constraint whose gap is AUC(p, q) - AUC(p_other, q_other).

    Each argument mixes the four cells with weights that sum to 1, in this order: the reference's negatives, the
    group's negatives, the reference's positives and the group's positives.

    Args:
        p: The rows that should score low in the first AUC.
        q: The rows that should score high in it.
        p_other: The rows that should score low in the second AUC.
        q_other: The rows that should score high in it.

    Returns:
        Five weights Γ on the elementary measures, which `auc_gap`, `AUCPenalty` and `FairScorer` take as `constraint`.

    Raises:
        ValueError: If even identically distributed groups would show a gap.

    Examples:
        The AUC within the reference, less the AUC within the group:

        >>> constraint_from_mixtures([1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1])
        (0.0, 0.0, 1.0, 1.0, 1.0)
    """
    mixtures = [np.asarray(mixture, dtype=np.float64) for mixture in (p, q, p_other, q_other)]
    for mixture in mixtures:
        if mixture.shape != (4,) or (mixture < 0).any() or not np.isclose(mixture.sum(), 1):
            raise ValueError(f"A mixture is four non-negative weights that sum to 1; got {mixture.tolist()}.")
    weights = np.outer(*mixtures[:2]) - np.outer(*mixtures[2:])
    weights -= weights.T  # AUC(j, i) - 1/2 is minus AUC(i, j) - 1/2.
    negatives_against_positives = weights[:G0, G0:]
    if not np.isclose(negatives_against_positives.sum(), 0):
        raise ValueError(
            "These two AUCs differ even when the groups are identically distributed, so their gap does not measure "
            "fairness. Give both the same balance of negatives and positives."
        )
    gamma = (weights[H0, H1], -weights[G0, G1], weights[H0, G0], weights[H0, G0:].sum(), -weights[H1, G1])
    return tuple(float(value) + 0.0 for value in gamma)  # Adding zero turns -0.0 into 0.0.


def constraint_terms(constraint: Constraint) -> np.ndarray:
    """Return the weights (3, 4, 4) of the AUCs between cells: the constant part and the parts in h1 and in g1."""
    gamma: Any
    if isinstance(constraint, str):
        name = DEFAULT_AUC_CONSTRAINT if constraint == "auc" else constraint
        gamma = NAMED_CONSTRAINTS.get(name)
    elif np.shape(constraint) == (5,) and np.isfinite(constraint).all() and np.any(constraint):
        gamma = (constraint, _ZERO, _ZERO)
    else:
        gamma = None
    if gamma is None:
        raise ValueError(
            f"Unknown AUC constraint {constraint!r}. Give one of {', '.join(NAMED_CONSTRAINTS)}, "
            "or five finite weights on the elementary measures, not all zero."
        )
    return np.tensordot(np.asarray(gamma, dtype=np.float64), ELEMENTARY, axes=1)


def cells_used(terms: np.ndarray) -> np.ndarray:
    """Return which of the four cells a constraint reads."""
    used = np.abs(terms).sum(axis=0)
    return (used + used.T).sum(axis=0) > 1e-12


def pair_weights(terms: Any, counts: Any) -> Any:
    """Return the weights (..., 4, 4) of the AUCs given the cells' sizes (..., 4), as arrays or tensors."""
    h1 = counts[..., H1] / (counts[..., H0] + counts[..., H1]).clip(min=1)
    g1 = counts[..., G1] / (counts[..., G0] + counts[..., G1]).clip(min=1)
    constant, per_h1, per_g1 = terms
    return constant + h1[..., None, None] * per_h1 + g1[..., None, None] * per_g1
