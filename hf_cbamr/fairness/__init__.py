"""Measure and close the gaps between groups (Vogel, Bellet and Clémençon, AISTATS 2021)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .constraints import constraint_from_mixtures
from .measures import auc_gap, elementary_measures, fairness_summary, roc_gap

if TYPE_CHECKING:
    from .estimator import FairScorer
    from .penalties import AUCPenalty, ROCPenalty
    from .penalties import build_penalty as build_penalty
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

# Imported on first use: measuring needs neither torch nor matplotlib.
_MODULES = {
    "AUCPenalty": ".penalties",
    "FairScorer": ".estimator",
    "ROCPenalty": ".penalties",
    "build_penalty": ".penalties",
    "plot_group_roc": ".plots",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
