"""Measure and close the gaps between groups (Vogel, Bellet and Clémençon, AISTATS 2021)."""

from typing import TYPE_CHECKING

from ..lazy import lazy_names
from .constraints import constraint_from_mixtures
from .measures import auc_gap, elementary_measures, fairness_summary, roc_gap

if TYPE_CHECKING:
    from .estimator import FairScorer
    from .penalties import AUCPenalty, ROCPenalty
    from .plots import plot_group_roc

__all__ = [
    "AUCPenalty",
    "FairScorer",
    "ROCPenalty",
    "auc_gap",
    "constraint_from_mixtures",
    "elementary_measures",
    "fairness_summary",
    "plot_group_roc",
    "roc_gap",
]

_MODULES = {
    "AUCPenalty": ".penalties",
    "FairScorer": ".estimator",
    "ROCPenalty": ".penalties",
    "plot_group_roc": ".plots",
}
__getattr__ = lazy_names(__name__, _MODULES)
__dir__ = __all__.copy
