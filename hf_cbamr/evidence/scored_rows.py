"""Labelled rows with their scores: all that evidence is made from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.splits import read_column
from ..data.spreadsheet import write_csv
from ..metrics.inputs import check_inputs

if TYPE_CHECKING:
    from datasets import Dataset

GROUP_PREFIX = "group_"
_OWN_COLUMNS = ("image", "text", "label", "id", "subject")


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """N rows of M classes.

    Attributes:
        label_names: The classes, lowest first.
        labels: Class indices, shape (N,).
        cut_scores: Float64, shape (N, M - 1).
        score: One score for all cuts, shape (N,).
        subjects: Each row's unit of independence; None when every row is its own.
        groups: For each group column, a value per row, None where it is unknown.
        inputs: The rows' `image` or `text` column, where it is at hand.
    """

    label_names: list[str]
    ids: list[str]
    labels: np.ndarray
    cut_scores: np.ndarray
    score: np.ndarray
    subjects: list[str] | None = None
    groups: dict[str, list[str | None]] = field(default_factory=dict)
    inputs: "Dataset | None" = None

    @classmethod
    def from_dataset(cls, dataset: "Dataset", cut_scores: Any) -> "ScoredRows":
        """Join a split from `load_data` with its scores."""
        columns, label_names = dataset.column_names, dataset.features["label"].names
        labels, cut_scores = check_inputs(read_column(dataset, "label"), cut_scores, len(label_names))
        input_columns = [name for name in ("image", "text") if name in columns]
        return cls(
            label_names=label_names,
            ids=read_column(dataset, "id") if "id" in columns else [str(row) for row in range(len(labels))],
            labels=labels,
            cut_scores=cut_scores,
            score=cut_scores.mean(axis=1),
            subjects=read_column(dataset, "subject") if "subject" in columns else None,
            groups={name: read_column(dataset, name) for name in columns if name not in _OWN_COLUMNS},
            inputs=dataset.select_columns(input_columns) if input_columns else None,
        )

    def sides(self, cut: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the negatives and of the positives at a cut."""
        return self.cut_scores[self.labels <= cut, cut], self.cut_scores[self.labels > cut, cut]

    def write_csv(self, path: Path) -> None:
        columns: dict[str, Any] = {"id": self.ids, "label": self.labels.tolist(), "score": self.score.tolist()}
        columns |= {f"cut_{cut}": scores.tolist() for cut, scores in enumerate(self.cut_scores.T)}
        if self.subjects is not None:
            columns["subject"] = self.subjects
        columns |= {GROUP_PREFIX + name: values for name, values in self.groups.items()}
        with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            write_csv(file, list(columns), zip(*columns.values(), strict=True))
