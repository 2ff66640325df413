"""Similarity ranking: verification as the true positive rate at a false positive rate, on pairs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .evaluation import calibrate_pairs, evaluate_pairs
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

# Imported on first use: evaluating embeddings needs neither torch nor scikit-learn.
_MODULES = {
    "BilinearSimilarity": ".bilinear",
    "PairRankLoss": ".losses",
    "PairTrainer": ".trainer",
    "PointwiseROCLoss": ".losses",
    "TreeRank": ".treerank",
    "Verifier": ".verifier",
    "load_identities": ".identities",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
