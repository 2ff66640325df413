"""Labelled rows with their scores: all that evidence is made from."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import compress, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.csv
import xxhash

from ..data.checks import fingerprints_of, subjects_of
from ..data.splits import read_column
from ..data.spreadsheet import as_text
from ..metrics import Calibration
from ..metrics.actions import highest_per_subject
from ..metrics.budget import Budget
from ..metrics.inputs import check_inputs
from ..metrics.orders import OtherScores
from ..metrics.staircase import Staircase
from ..metrics.thresholds import set_thresholds

if TYPE_CHECKING:
    from datasets import Dataset

GROUP_PREFIX = "group_"
OWN_COLUMNS = ("image", "text", "text_pair", "label", "id", "subject")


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
        repeats: How often each row's input has occurred before, among the rows of its subject.
        statistics: What describes each input apart from its class, where the scorer tells.
        staircase: Present if the classes were held out in unequal shares.
    """

    label_names: list[str]
    ids: list[str]
    labels: np.ndarray
    cut_scores: np.ndarray
    score: np.ndarray
    subjects: list[str] | None = None
    groups: dict[str, list[str | None]] = field(default_factory=dict)
    inputs: "Dataset | None" = None
    repeats: np.ndarray | None = None
    statistics: np.ndarray | None = None
    staircase: Staircase | None = None

    @property
    def weights(self) -> np.ndarray:
        """With these, the rows mix as the population does."""
        return 1 / self.staircase.shares if self.staircase else np.ones(len(self.labels))

    @property
    def is_random_sample(self) -> np.ndarray:
        """Whether each row is among those that mix so without weights."""
        return self.staircase.samples() if self.staircase else np.ones(len(self.labels), dtype=bool)

    @classmethod
    def from_dataset(cls, dataset: "Dataset", cut_scores: Any, label_names: list[str]) -> "ScoredRows":
        """Join rows that have a `label` and an `image` or `text` with their scores."""
        columns = dataset.column_names
        labels, cut_scores = check_inputs(read_column(dataset, "label"), cut_scores, len(label_names))
        fingerprints = fingerprints_of(dataset)
        contents = [found.content for found in fingerprints]
        subjects = subjects_of(dataset, fingerprints)
        ids = read_column(dataset, "id") if "id" in columns else [str(row) for row in range(len(labels))]
        return cls(
            label_names=label_names,
            ids=ids,
            labels=labels,
            cut_scores=cut_scores,
            score=cut_scores.mean(axis=1),
            subjects=subjects,
            groups={name: read_column(dataset, name) for name in columns if name not in OWN_COLUMNS},
            inputs=dataset.select_columns([name for name in ("image", "text", "text_pair") if name in columns]),
            repeats=count_repeats(zip(subjects, contents, labels.tolist(), strict=True), ids),
        )

    def calibrate(
        self,
        budget: Budget,
        each: str | None = None,
        errors_only: "ScoredRows | None" = None,
        other_scores: OtherScores | None = None,
    ) -> Calibration:
        """`each` is "class" or a group column. `errors_only` rows can raise a threshold, but are no evidence."""
        if each not in (None, "class", *self.groups):
            raise ValueError(f"--certify_each takes class or a column of --group_columns, but is {each!r}.")
        parts = [self, errors_only] if errors_only else [self]
        labels = np.concatenate([part.labels for part in parts])
        repeats = [np.zeros_like(self.labels) if self.repeats is None else self.repeats]
        repeats += [np.arange(len(part.labels)) + len(self.labels) for part in parts[1:]]
        return set_thresholds(
            budget,
            labels,
            np.concatenate([part.cut_scores for part in parts]),
            subjects=self.subjects and [subject for part in parts for subject in part.subjects or ()],
            groups=labels if each == "class" else each and [group for part in parts for group in part.groups[each]],
            repeats=np.concatenate(repeats),
            num_classes=len(self.label_names),
            other_scores=other_scores,
            staircase=self.staircase
            and self.staircase._replace(
                positions=np.pad(self.staircase.positions, (0, len(labels) - len(self.labels)))
            ),
        )

    def __getitem__(self, is_kept: np.ndarray) -> "ScoredRows":
        def kept(values: Any) -> Any:
            return (
                values
                if values is None
                else list(compress(values, is_kept))
                if isinstance(values, list)
                else values[is_kept]
            )

        parts = {
            name: kept(vars(self)[name]) for name in ("ids", "labels", "cut_scores", "score", "subjects", "repeats")
        }
        groups = {name: kept(values) for name, values in self.groups.items()}
        return ScoredRows(self.label_names, **parts, groups=groups)

    def per_subject(self, reverse: bool) -> "ScoredRows":
        """A row for each subject, with its highest label and scores, and the groups and input of its highest row."""
        names, subjects = np.unique(self.subjects or self.ids, return_inverse=True)
        labels, scores = (highest_per_subject(own, subjects, reverse) for own in (self.labels, self.cut_scores))
        order = np.lexsort((self.score if reverse else -self.score, subjects))
        shown = order[np.unique(subjects[order], return_index=True)[1]].tolist()
        groups = {name: [values[row] for row in shown] for name, values in self.groups.items()}
        inputs = self.inputs and self.inputs.select(shown)
        own = ScoredRows(self.label_names, names.tolist(), labels, scores, scores.mean(axis=1), names.tolist(), groups)
        return replace(own, inputs=inputs, staircase=self.staircase and self.staircase.select(np.array(shown)))

    def digest(self) -> str:
        """Of the labels and scores, in any order of the rows."""
        table = np.column_stack([self.labels, self.cut_scores])
        return xxhash.xxh3_128_hexdigest(np.sort(table, axis=0).tobytes())

    def events(self) -> list[Any] | None:
        """What can be one error: a subject, and each further occurrence of one of its inputs."""
        if self.subjects is None or self.repeats is None:
            return self.subjects
        return [f"{subject}#{repeat}" for subject, repeat in zip(self.subjects, self.repeats.tolist(), strict=True)]

    def sides(self, cut: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores of the negatives and of the positives at a cut."""
        return self.cut_scores[self.labels <= cut, cut], self.cut_scores[self.labels > cut, cut]

    def write_csv(self, path: Path) -> None:
        columns: dict[str, Any] = {"id": self.ids, "label": self.labels, "score": self.score}
        columns |= {f"cut_{cut}": scores for cut, scores in enumerate(self.cut_scores.T)}
        if self.subjects is not None:
            columns["subject"] = self.subjects
        columns |= {GROUP_PREFIX + name: values for name, values in self.groups.items()}
        if self.repeats is not None and self.repeats.any():
            columns["repeat"] = self.repeats
        cells = {as_text(name): own if isinstance(own, np.ndarray) else _as_texts(own) for name, own in columns.items()}
        pyarrow.csv.write_csv(pyarrow.table(cells), path)


def _as_texts(values: list[Any]) -> pyarrow.Array:
    """A file's name may hold bytes that are no text."""
    cells = (one if one is None else as_text(str(one)).encode(errors="backslashreplace") for one in values)
    return pyarrow.array(cells, pyarrow.string())


def count_repeats(keys: Iterable[Hashable], ids: Iterable[Any] | None = None) -> np.ndarray:
    """How often each key has occurred before under other ids. `load_data` adds #2 to an id that is listed again."""
    earlier: dict[Hashable, dict[str, int]] = defaultdict(dict)
    names = (re.sub(r"#\d+$", "", str(name)) for name in (count() if ids is None else ids))
    return np.array(
        [earlier[key].setdefault(name, len(earlier[key])) for key, name in zip(keys, names, strict=False)],
        dtype=np.int64,
    )
