"""Score labelled data with a ranker."""

from typing import TYPE_CHECKING

from ..report.scores import ScoredRows
from .ranker import BATCH_SIZE, Ranker

if TYPE_CHECKING:
    from datasets import Dataset


def score_rows(ranker: Ranker, dataset: "Dataset", *, batch_size: int = BATCH_SIZE) -> ScoredRows:
    """The rows of a split from `load_data` with the scores that `predict` gives them."""
    if (names := dataset.features["label"].names) != ranker.labels:
        raise ValueError(f"The data has the classes {names}, but the ranker has {ranker.labels}, in that order.")
    logits = ranker._all_logits(dataset, batch_size, progress=True)
    single_score = ranker._read_out(logits, "shared")[:, 0]
    return ScoredRows.from_dataset(dataset, ranker._read_out(logits, ranker.head), single_score)
