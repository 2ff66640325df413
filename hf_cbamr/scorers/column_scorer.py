"""Columns of anyone's scores, as a scorer."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..artifacts.digests import digest_of_json
from ..data.labels import column_key
from ..metrics.inputs import mirrored_scores
from ..metrics.read_outs import are_probabilities, cut_scores_of_logits, log_probabilities


@dataclass
class ColumnScorer:
    """Turns a table's score columns into cut scores, in the way that calibration did.

    Attributes:
        columns: Their names, from the lowest class or cut up.
        kind: "cuts" for one score or a score per cut; "logits" or "probabilities" for a column per class.
        reverse: The classes are ranked from the highest down, so the scores are mirrored.
        width: The number of cuts.
    """

    columns: list[str]
    kind: Literal["cuts", "logits", "probabilities"]
    reverse: bool
    width: int

    modality, num_workers = "scores", 1

    def prepare(self, item: Any) -> np.ndarray:
        """One row's numbers: a number, a sequence of them, or a mapping with the columns' names."""
        if isinstance(item, Mapping):
            by_key = {column_key(str(name)): value for name, value in item.items()}
            item = [by_key.get(column_key(name)) for name in self.columns]
        try:
            values = np.atleast_1d(item)
            # Through text, as a table would hold it: float32's 0.1 lies above 0.1.
            values = (values.astype(str) if values.dtype == np.float32 else values).astype(np.float64)
        except (TypeError, ValueError, OverflowError):
            values = np.array([np.nan])
        if values.shape != (len(self.columns),) or not np.isfinite(values).all():
            raise ValueError(f"This ranker needs a finite number for {', '.join(self.columns)}; found {item!r:.60}.")
        if self.kind == "probabilities" and not are_probabilities(values[None]):
            raise ValueError(f"This ranker was calibrated on probabilities that sum to 1; found {item!r:.60}.")
        return values

    def __call__(self, prepared: Sequence[Any] | np.ndarray) -> np.ndarray:
        scores = np.asarray(prepared, dtype=np.float64)
        if self.kind != "cuts":
            scores = cut_scores_of_logits(log_probabilities(scores) if self.kind == "probabilities" else scores)
        return np.broadcast_to(mirrored_scores(scores) if self.reverse else scores, (len(scores), self.width))

    def statistics(self, prepared: Any) -> np.ndarray:
        return np.empty(0)

    def state(self) -> str:
        return digest_of_json(asdict(self))

    def save(self, folder: Path) -> None:
        """It has no file of its own: calibration.json holds its fields."""
