"""The record of the rows that a model has met, by content. docs/formats.md describes its file."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.files import is_image
from ..data.fingerprints import SKETCH_LENGTH, digest, group_copies, stack_sketches
from ..data.labels import fold
from ..data.splits import NEGATIVES, RECORDED_SPLITS, read_column, read_split_list
from .sketch_hashes import NUM_HASHES, hash_sketches, match_sketches

if TYPE_CHECKING:
    from datasets import Dataset

FORMAT_VERSION = 2
_ARRAYS = ("names", "sketches", "hashes", "scales", "splits", "uses", "places")
_OPTIONAL = ("sketches", "hashes", "scales", "places")

# What became of a row, as bits.
LEARNT = 1  # It trained or chose the model.
KEPT_APART = 2  # It must stay an independent test.
SET_THRESHOLDS = 4  # It set the present ones.


@dataclass(frozen=True, eq=False)
class SeenRows:
    """Each row has three `names`, digests of its file, its content and its subject.

    Attributes:
        sketches: Tiny copies of the images that are at hand. They are never stored.
        hashes: What is stored in a sketch's place, with its entry of `scales`.
        places: Each row's position and share in this model's own `Staircase`, or zeros. A row with a position counts
            as learnt for every purpose but this model's thresholds.
        learnt_ids: Digests of the file names of the rows that were learnt, each with its label.
        is_complete: The model learnt from no other rows, its publisher's pretraining aside.
        is_lost: hf-cbamr trained the model on rows that are missing here.
    """

    names: np.ndarray = field(default_factory=lambda: np.empty((0, 3), dtype=np.uint64))
    sketches: np.ndarray = field(default_factory=lambda: np.empty((0, SKETCH_LENGTH), dtype=np.uint8))
    splits: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint8))
    uses: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint8))
    hashes: np.ndarray = field(default_factory=lambda: np.empty((0, NUM_HASHES), dtype=np.uint64))
    scales: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.uint8))
    places: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.float64))
    learnt_ids: frozenset[int] = frozenset()
    is_complete: bool = True
    is_lost: bool = False

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def of(cls, dataset: "Dataset", split: str = "test", use: int = 0) -> "SeenRows":
        from ..data.checks import fingerprints_of, subjects_of  # pyarrow is not part of the light install

        found = fingerprints_of(dataset)
        subjects = subjects_of(dataset, found)
        names = [[_name(f.digest), _name(f.content), _name(s)] for f, s in zip(found, subjects, strict=True)]
        splits, uses = (np.full(len(found), value, dtype=np.uint8) for value in (RECORDED_SPLITS.index(split), use))
        has_trained = use & LEARNT and split != NEGATIVES
        ids = frozenset[int]().union(*map(digests_of_ids, _names_and_labels(dataset) if has_trained else ()))
        return cls(np.array(names, dtype=np.uint64).reshape(-1, 3), stack_sketches(found), splits, uses, learnt_ids=ids)

    @classmethod
    def from_split_list(cls, path: Path) -> "SeenRows":
        """What a run without a record tells: each row's subject, which by default is the digest of its file."""
        rows, uses = read_split_list(path), {"calibration": SET_THRESHOLDS, "test": KEPT_APART}
        return cls(
            names=np.array([[_name(row["subject"])] * 3 for row in rows], dtype=np.uint64).reshape(-1, 3),
            splits=np.array([RECORDED_SPLITS.index(row["split"]) for row in rows], dtype=np.uint8),
            uses=np.array([uses.get(row["split"], LEARNT) for row in rows], dtype=np.uint8),
            learnt_ids=digests_of_ids((row["id"], row["label"]) for row in rows if row["split"] == "train"),
            is_complete=False,
        )

    def __add__(self, other: "SeenRows") -> "SeenRows":
        joined: dict[str, Any] = {}
        for name in _ARRAYS:
            is_absent = name in _OPTIONAL and not len(getattr(self, name)) + len(getattr(other, name))
            joined[name] = (
                getattr(self, name) if is_absent else np.concatenate([self._padded(name), other._padded(name)])
            )
        joined |= {"learnt_ids": self.learnt_ids | other.learnt_ids, "is_lost": self.is_lost or other.is_lost}
        return SeenRows(**joined, is_complete=self.is_complete and other.is_complete)

    def __getitem__(self, rows: np.ndarray) -> "SeenRows":
        arrays: dict[str, Any] = {n: values[rows] for n in _ARRAYS if len(values := getattr(self, n)) == len(self)}
        return replace(self, **arrays)

    def distinct(self) -> "SeenRows":
        keys = np.column_stack([self.names, self.in_split(NEGATIVES).astype(np.uint64)])
        return self[np.sort(np.unique(keys, axis=0, return_index=True)[1])]

    def digest(self, *, in_order: bool = False) -> str:
        """Of the files alone: what they decode to can depend on the library's version."""
        files = self.names[:, 0] if in_order else np.unique(self.names[:, 0])
        return digest(repr((files.tolist(), self.is_complete)).encode())

    def used_as(self, use: int) -> np.ndarray:
        return (self.uses & use) > 0

    def learnt(self) -> "SeenRows":
        """The rows that a model which builds on this one can never take for new."""
        return replace(self[np.flatnonzero(self.used_as(LEARNT))], places=self.places[:0])

    @property
    def positions_and_shares(self) -> np.ndarray:
        return self._padded("places").T

    def in_split(self, split: str) -> np.ndarray:
        return self.splits == RECORDED_SPLITS.index(split)

    def link(self, other: "SeenRows") -> tuple[np.ndarray, np.ndarray]:
        """A number for each row here and in `other`. Copies of one input, and rows of one subject, share it."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        both = self + other
        names = np.unique(both.names, return_inverse=True)[1].reshape(-1, 3)
        has_sketch = np.flatnonzero(both.sketches.any(axis=1))
        copies = group_copies(both.names[has_sketch, 1], both.sketches[has_sketch])
        hashed, unknown = np.flatnonzero(both.hashes.any(axis=1)), has_sketch
        unknown = unknown[~np.isin(names[unknown, 1], names[hashed, 1])] if len(hashed) else unknown[:0]
        stored, found = match_sketches(both.hashes[hashed], both.scales[hashed], both.sketches[unknown])
        starts = np.concatenate([names[:, 0], names[:, 0], names[has_sketch, 0], names[hashed[stored], 0]])
        ends = np.concatenate([names[:, 1], names[:, 2], names.size + copies, names[unknown[found], 0]])
        size = names.size + len(both)
        numbers = connected_components(coo_array((np.ones(len(starts)), (starts, ends)), (size, size)))[1][names[:, 0]]
        return numbers[: len(self)], numbers[len(self) :]

    def namesakes(self, dataset: "Dataset", labelled: bool = True) -> np.ndarray:
        """Whether each row has the file name and the label of a row that was learnt. An edited copy shows no more.

        Rows that are not `labelled` may have any label.
        """
        is_namesake, classes = np.zeros(len(dataset), dtype=bool), getattr(dataset.features["label"], "names", ())
        for rows in _names_and_labels(dataset) if self.learnt_ids and len(dataset) else ():
            for label in [None] if labelled else classes:
                forms = (_forms_of_id(name, label or own) for name, own in rows)
                is_namesake |= [not self.learnt_ids.isdisjoint(map(_name, one)) for one in forms]
        return is_namesake

    def to_bytes(self) -> bytes:
        return self._stored

    @cached_property
    def _stored(self) -> bytes:
        stored: dict[str, Any] = {n: getattr(self, n) for n in (*_ARRAYS, "is_complete", "is_lost") if n != "sketches"}
        if (has_sketch := self.sketches.any(axis=1)).any():
            stored |= {name: self._padded(name).copy() for name in ("hashes", "scales")}
            stored["hashes"][has_sketch], stored["scales"][has_sketch] = hash_sketches(self.sketches[has_sketch])
        stored["learnt_ids"] = np.array(sorted(self.learnt_ids), dtype=np.uint64)
        np.savez(content := io.BytesIO(), format_version=FORMAT_VERSION, **stored)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "SeenRows":
        try:
            with np.load(io.BytesIO(content)) as file:
                stored: Mapping[str, np.ndarray] = dict(file)
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                names = ("names", "splits", "uses", *(("sketches",) if version == 1 else ("hashes", "scales")))
                parts: dict[str, Any] = {name: stored[name] for name in names}
                if version > 1:
                    parts |= {
                        "places": stored["places"],
                        "learnt_ids": frozenset(stored["learnt_ids"].tolist()),
                        "is_lost": bool(stored["is_lost"]),
                    }
                return cls(**parts, is_complete=bool(stored["is_complete"]))
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError(f"{path} is damaged. Restore it, or delete it to go on without checking rows.") from None
        raise ValueError(f"{path} has format version {stored['format_version']}. Upgrade hf-cbamr.")

    def _padded(self, name: str) -> np.ndarray:
        """Rows without a sketch or its hashes get zeros, which no image gives."""
        values = getattr(self, name)
        return values if len(values) else np.zeros((len(self), *values.shape[1:]), dtype=values.dtype)


def digests_of_ids(rows: Iterable[tuple[str, str]]) -> frozenset[int]:
    """Of ids with their labels. A file is also known by its bare name, unless others share that, as with left.png."""
    forms = [_forms_of_id(*row) for row in rows]
    counts = Counter(own[-1] for own in forms if own)
    return frozenset(_name(form) for own in forms if own for form in own[: 1 + (counts[own[-1]] == 1)])


def _forms_of_id(name: str, label: str) -> list[str]:
    """An id without its suffix, and then also without its folders. A row's number is no name."""
    name = fold(name).replace("\\", "/")
    if is_image(name):
        name = name.rpartition(".")[0]
    elif re.fullmatch(r"(.*:|row[ _-]?)?[\d.]*(#\d+)?", name):
        return []
    return [f"{fold(label)}\0{form}" for form in (name, name.rpartition("/")[2])]


def _names_and_labels(dataset: "Dataset") -> list[list[tuple[str, str]]]:
    """Each row's label with its id, and again with its file's name where the id is another."""
    from ..data.checks import paths_of

    ids = read_column(dataset, "id") if "id" in dataset.column_names else [""] * len(dataset)
    files = ["" if is_image(str(name)) else path for name, path in zip(ids, paths_of(dataset), strict=True)]
    classes = getattr(dataset.features["label"], "names", None)
    labels = [str(classes[label] if classes else label) for label in read_column(dataset, "label")]
    return [[(str(name or ""), label) for name, label in zip(names, labels, strict=True)] for names in (ids, files)]


def _name(text: str) -> int:
    return int(digest(text.encode())[:16], 16)
