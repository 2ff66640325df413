"""Similarity ranking: verification as the true positive rate at a false positive rate, on pairs."""

from typing import TYPE_CHECKING

from ..lazy import lazy_names
from .calibration import calibrate_pairs
from .evaluation import evaluate_pairs
from .partitions import partitioned_mean, partitioned_sgd, partitioned_variance

if TYPE_CHECKING:
    from .bilinear import BilinearSimilarity
    from .identities import load_identities
    from .losses import PairRankLoss, PointwiseROCLoss
    from .trainer import PairTrainer
    from .treerank import TreeRank
    from .verifier import Verifier

__all__ = [
    "BilinearSimilarity",
    "PairRankLoss",
    "PairTrainer",
    "PointwiseROCLoss",
    "TreeRank",
    "Verifier",
    "calibrate_pairs",
    "evaluate_pairs",
    "load_identities",
    "partitioned_mean",
    "partitioned_sgd",
    "partitioned_variance",
]

_MODULES = {
    "BilinearSimilarity": ".bilinear",
    "PairRankLoss": ".losses",
    "PairTrainer": ".trainer",
    "PointwiseROCLoss": ".losses",
    "TreeRank": ".treerank",
    "Verifier": ".verifier",
    "load_identities": ".identities",
}
__getattr__ = lazy_names(__name__, _MODULES)
__dir__ = __all__.copy
