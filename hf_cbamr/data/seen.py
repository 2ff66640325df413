"""The record of the rows that a model has met, by content. docs/guarantee.md describes it and its file."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .fingerprints import SKETCH_LENGTH, digest, group_copies, stack_sketches
from .splits import SPLITS, read_column, read_split_list

if TYPE_CHECKING:
    from datasets import Dataset

FORMAT_VERSION = 1
_ARRAYS = ("names", "sketches", "splits", "uses")

# What became of a row, as bits.
LEARNT = 1  # It trained or chose the model.
KEPT_APART = 2  # It must stay an independent test.
SET_THRESHOLDS = 4  # It set the present ones.


@dataclass(frozen=True, eq=False)
class SeenRows:
    """Each row has three `names`, digests of its file, its content and its subject, and an image also has a sketch.

    `is_complete` says that the model learnt from no other rows, its publisher's pretraining aside.
    """

    names: np.ndarray = field(default_factory=lambda: np.empty((0, 3), dtype=np.uint64))
    sketches: np.ndarray = field(default_factory=lambda: np.empty((0, SKETCH_LENGTH), dtype=np.uint8))
    splits: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint8))
    uses: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint8))
    is_complete: bool = True

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, dataset: "Dataset", split: str = "test", use: int = 0) -> "SeenRows":
        from .checks import fingerprints_of  # pyarrow is not part of the light install

        found = fingerprints_of(dataset)
        subjects = read_column(dataset, "subject") if "subject" in dataset.column_names else [f.digest for f in found]
        names = [[_name(f.digest), _name(f.content), _name(str(s))] for f, s in zip(found, subjects, strict=True)]
        splits, uses = (np.full(len(found), value, dtype=np.uint8) for value in (SPLITS.index(split), use))
        return cls(np.array(names, dtype=np.uint64).reshape(-1, 3), stack_sketches(found), splits, uses)

    @classmethod
    def from_split_list(cls, path: Path) -> "SeenRows":
        """What a run without a record tells: each row's subject, which by default is the digest of its file."""
        rows, uses = read_split_list(path), {"calibration": SET_THRESHOLDS, "test": KEPT_APART}
        return cls(
            names=np.array([[_name(row["subject"])] * 3 for row in rows], dtype=np.uint64).reshape(-1, 3),
            splits=np.array([SPLITS.index(row["split"]) for row in rows], dtype=np.uint8),
            uses=np.array([uses.get(row["split"], LEARNT) for row in rows], dtype=np.uint8),
            is_complete=False,
        )

    def __add__(self, other: "SeenRows") -> "SeenRows":
        parts = [self, other]
        if len(self.sketches) or len(other.sketches):
            parts = [replace(part, sketches=part._padded_sketches()) for part in parts]
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
        return SeenRows(**joined, is_complete=self.is_complete and other.is_complete)

    def __getitem__(self, rows: np.ndarray) -> "SeenRows":
        arrays: dict[str, Any] = {n: values[rows] for n in _ARRAYS if len(values := getattr(self, n)) == len(self)}
        return replace(self, **arrays)

    def distinct(self) -> "SeenRows":
        return self[np.sort(np.unique(self.names, axis=0, return_index=True)[1])]

    def digest(self) -> str:
        """Of the files alone, in any order: what they decode to can depend on the library's version."""
        return digest(repr((np.unique(self.names[:, 0]).tolist(), self.is_complete)).encode())

    def used_as(self, use: int) -> np.ndarray:
        return (self.uses & use) > 0

    def learnt(self) -> "SeenRows":
        return self[np.flatnonzero(self.used_as(LEARNT))]

    def in_split(self, split: str) -> np.ndarray:
        return self.splits == SPLITS.index(split)

    def link(self, other: "SeenRows") -> tuple[np.ndarray, np.ndarray]:
        """A number for each row here and in `other`. Copies of one input, and rows of one subject, share it."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        both = self + other
        names = np.unique(both.names, return_inverse=True)[1].reshape(-1, 3)
        has_sketch = np.flatnonzero(both.sketches.any(axis=1))
        copies = group_copies(both.names[has_sketch, 1], both.sketches[has_sketch])
        starts = np.concatenate([names[:, 0], names[:, 0], names[has_sketch, 0]])
        ends = np.concatenate([names[:, 1], names[:, 2], names.size + copies])
        size = names.size + len(both)
        numbers = connected_components(coo_array((np.ones(len(starts)), (starts, ends)), (size, size)))[1][names[:, 0]]
        return numbers[: len(self)], numbers[len(self) :]

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        stored: dict[str, Any] = {name: getattr(self, name) for name in (*_ARRAYS, "is_complete")}
        np.savez(content, format_version=FORMAT_VERSION, **stored)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "SeenRows":
        try:
            with np.load(io.BytesIO(content)) as file:
                stored: Mapping[str, np.ndarray] = dict(file)
            if stored["format_version"] <= FORMAT_VERSION:
                return cls(**{name: stored[name] for name in _ARRAYS}, is_complete=bool(stored["is_complete"]))
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is damaged. Restore it, or delete it to go on without checking rows.") from None
        raise ValueError(f"{path} has format version {stored['format_version']}. Upgrade hf-cbamr.")

    def _padded_sketches(self) -> np.ndarray:
        """Rows from a split list have none, and get zeros, which no image gives."""
        return self.sketches if len(self.sketches) else np.zeros((len(self), SKETCH_LENGTH), dtype=np.uint8)


def _name(text: str) -> int:
    return int(digest(text.encode())[:16], 16)
