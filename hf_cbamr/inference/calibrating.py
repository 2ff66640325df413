"""The one route from labelled rows to a ranker's thresholds."""

from typing import TYPE_CHECKING

from ..evidence.scored_rows import ScoredRows
from ..metrics import calibrate
from ..metrics.budget import Budget
from .ranker import Ranker
from .scorer import BATCH_SIZE

if TYPE_CHECKING:
    from datasets import Dataset


def score_rows(ranker: Ranker, dataset: "Dataset", *, batch_size: int = BATCH_SIZE) -> ScoredRows:
    """The rows of a split from `load_data` with the scores that `predict` gives them."""
    if (names := dataset.features["label"].names) != ranker.labels:
        raise ValueError(f"The data has the classes {names}, but the ranker has {ranker.labels}, in that order.")
    return ScoredRows.from_dataset(dataset, ranker.score(dataset, batch_size=batch_size))


def calibrate_ranker(ranker: Ranker, rows: ScoredRows, budget: Budget) -> None:
    ranker.calibration = calibrate(
        rows.labels, rows.cut_scores, budget.fpr, budget.confidence, rows.subjects, num_classes=len(ranker.labels)
    )
