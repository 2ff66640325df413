"""Train, calibrate and ship rankers for a fixed false positive rate."""

from typing import TYPE_CHECKING

from .lazy import lazy_names

if TYPE_CHECKING:
    from .data.sources import load_benchmark, load_data
    from .evaluate_module import register_metric
    from .inference.ranker import Ranker
    from .losses.cbamr import CBAMRLoss
    from .metrics import calibrate, cut_scores, tpr_at_fpr
    from .metrics.summary import compute_metrics
    from .training.config import CBAMRConfig
    from .training.trainer import CBAMRTrainer

__version__ = "0.1.0"

__all__ = [
    "CBAMRConfig",
    "CBAMRLoss",
    "CBAMRTrainer",
    "Ranker",
    "calibrate",
    "compute_metrics",
    "cut_scores",
    "load_benchmark",
    "load_data",
    "register_metric",
    "tpr_at_fpr",
]

_MODULES = {
    "CBAMRConfig": ".training.config",
    "CBAMRLoss": ".losses.cbamr",
    "CBAMRTrainer": ".training.trainer",
    "Ranker": ".inference.ranker",
    "calibrate": ".metrics",
    "compute_metrics": ".metrics.summary",
    "cut_scores": ".metrics",
    "load_benchmark": ".data.sources",
    "load_data": ".data.sources",
    "register_metric": ".evaluate_module",
    "tpr_at_fpr": ".metrics",
}
__getattr__ = lazy_names(__name__, _MODULES)
__dir__ = __all__.copy
