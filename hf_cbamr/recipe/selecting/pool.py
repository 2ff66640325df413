"""An unlabelled pool, in a random order of its subjects that depends on no score and no label."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ...artifacts.digests import digest_of_json
from ...data.cache import cache_entry, read_entry, write_entry
from ...data.checks import fingerprints_of, paths_of
from ...data.images import decode_image
from ...data.options import DataOptions
from ...data.readers.columns import IMAGE_NAMES, TEXT_NAMES
from ...data.readers.paths import locate_images
from ...data.splits import modality_of_data, read_column, subject_column_of
from ...data.subjects import RememberedColumn, find_subject_column, is_switched_off
from ...evidence.scored_rows import OWN_COLUMNS, ScoredRows, count_repeats
from ...inference.calibrating import score_rows
from ...inference.exported import seen_by
from ...inference.ranker import Ranker
from ...inference.score_table import ScoreTable
from ...provenance.overlap import Overlap
from ...provenance.seen import SeenRows

if TYPE_CHECKING:
    from datasets import Dataset

_IMAGES_FOLDER, _CACHE_VERSION = "images", 1


@dataclass(frozen=True, eq=False)
class Pool:
    """Rows of inputs, or of a table of scores. Their labels are placeholders.

    Attributes:
        places: Each row's subject, by its place in the random order.
        order: The rows in that order, and at random within a subject.
        events: Rows that share one make at most one error together.
        inputs: A number that identical inputs share. One label serves them all.
        digest: Of the ids, subjects and contents.
    """

    ids: list[str]
    places: np.ndarray
    order: np.ndarray
    events: np.ndarray
    inputs: np.ndarray
    digest: str
    source: "Dataset | ScoreTable"

    @classmethod
    def of_inputs(cls, data: DataOptions, ranker: Ranker | None, purpose: str) -> "Pool":
        rows = _read_inputs(data, ranker)
        ids, subjects = read_column(rows, "id"), read_column(rows, "subject")
        contents = [found.content for found in fingerprints_of(rows)]
        repeats = count_repeats(zip(subjects, contents, strict=True), ids)
        return cls._of(ids, subjects, _hashes(contents, ""), repeats, f"{purpose}:{data.split_seed}", rows)

    @classmethod
    def of_scores(cls, table: ScoreTable, seed: int) -> "Pool":
        rows = table.rows
        contents = _hashes([row.tobytes().hex() for row in rows.cut_scores], "")
        pool = cls._of(rows.ids, rows.subjects or rows.ids, contents, rows.repeats, f"certify:{seed}", table)
        return replace(pool, inputs=np.arange(len(rows.ids)))  # equal scores are no sign of one input

    @classmethod
    def _of(
        cls, ids: list[str], subjects: list[str], contents: np.ndarray, repeats: Any, salt: str, source: Any
    ) -> "Pool":
        names, owners = _hashes(ids, salt), _hashes(subjects, salt)
        order, places = np.lexsort((names, owners)), np.unique(owners, return_inverse=True)[1]
        events = places if repeats is None else np.unique(places + repeats * len(ids), return_inverse=True)[1]
        digest = xxhash.xxh3_128_hexdigest(np.stack([names, owners, contents])[:, order].tobytes())
        return cls(ids, places, order, events, np.unique(contents, return_inverse=True)[1], digest, source)

    @cached_property
    def row_of(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    @property
    def dataset(self) -> "Dataset":
        assert not isinstance(self.source, ScoreTable)
        return self.source

    def compare_with(self, ranker: Ranker, rows_are_new: bool) -> tuple[Overlap | None, str]:
        """The pool beside the ranker's record of rows, and the basis of thresholds from its new rows."""
        if isinstance(self.source, ScoreTable):
            return None, "assumed"
        overlap = Overlap.of(seen_by(ranker), self.source)
        return overlap, overlap.basis(rows_are_new, labelled=False)

    def score(self, ranker: Ranker, rows: np.ndarray, batch_size: int) -> ScoredRows:
        """A model's scores are cached, so that each round does not compute them again."""
        if isinstance(self.source, ScoreTable):
            scores, zeros = self.source.rows.cut_scores[rows], np.zeros(len(rows), dtype=np.int64)
            ids = [self.ids[row] for row in rows.tolist()]
            return ScoredRows(ranker.labels, ids, zeros, scores, scores[:, 0], statistics=np.empty((len(rows), 0)))
        part = self.source.select(rows)
        key = [_CACHE_VERSION, identity_of(ranker), self.digest, read_column(part, "id")]
        entry = cache_entry("scores", digest_of_json(key))
        if (stored := read_entry(entry)) is None:
            scored = score_rows(ranker, part, batch_size=batch_size)
            np.savez(content := io.BytesIO(), scores=scored.cut_scores, statistics=np.asarray(scored.statistics))
            write_entry(entry, content.getvalue())
            return scored
        arrays = np.load(io.BytesIO(stored))
        return replace(ScoredRows.from_dataset(part, arrays["scores"], ranker.labels), statistics=arrays["statistics"])

    def cells(self, rows: Sequence[int], folder: Path) -> list[dict[str, Any]]:
        """What a labeller sees of each row. Images that are no files are written into `folder`."""
        columns = _shown_of_table(self.source, rows) if isinstance(self.source, ScoreTable) else None
        columns = _shown_of_inputs(self.dataset.select(rows), folder) if columns is None else columns
        return [{"id": self.ids[row]} | {n: own[i] for n, own in columns.items()} for i, row in enumerate(rows)]

    def as_record(self, rows: np.ndarray, use: int) -> SeenRows:
        return replace(SeenRows.of(self.dataset.select(rows), "train", use), learnt_ids=frozenset())


def identity_of(ranker: Ranker) -> str:
    return digest_of_json([ranker.scorer.state(), ranker.labels, ranker.loss, ranker.head])


def _read_inputs(data: DataOptions, ranker: Ranker | None) -> "Dataset":
    from ...data.assemble import label_rows

    listing = data.reader(modality=ranker.scorer.modality if ranker else None, labels="none").read(data.dataset)
    if isinstance(data.subject_column, RememberedColumn) and listing.subject_column is None:
        find_subject_column((), data.subject_column, data.name)
    labels = ranker.labels if ranker else ["0", "1"]
    for row in listing.rows:
        row.label, row.split = labels[0], None
        if row.id == row.input and row.id.startswith(data.name) and os.path.isdir(data.name):
            row.id, row.input = Path(row.id).relative_to(data.name).as_posix(), os.path.abspath(row.input)
    return label_rows(listing, replace(data, labels=labels, bins=None, reverse=False)).as_one_split()["test"]


def _hashes(names: Sequence[str], salt: str) -> np.ndarray:
    seed = xxhash.xxh3_64_intdigest(salt.encode())
    return np.fromiter((xxhash.xxh3_64_intdigest(n.encode(errors="replace"), seed) for n in names), np.uint64)


def _shown_of_table(table: ScoreTable, rows: Sequence[int]) -> dict[str, list[str]]:
    cells, layout = table.cells, table.layout
    frame, shown = cells.frame.iloc[list(rows)], {}
    if images := cells.present(IMAGE_NAMES):
        shown["image"] = locate_images(frame[images[0]].tolist(), cells.base, cells.name)
    if layout.id and not cells.frame[layout.id].is_unique:
        shown["listed as"] = frame[layout.id].tolist()
    others = cells.present([*TEXT_NAMES, "text_pair", "url", layout.subject or ""])
    return shown | {name: frame[name].tolist() for name in others}


def _shown_of_inputs(rows: "Dataset", folder: Path) -> dict[str, list[Any]]:
    subjects = ["subject"] if (named := subject_column_of(rows)) and not is_switched_off(named) else []
    names = [name for name in rows.column_names if name in ("text", "text_pair", *subjects) or name not in OWN_COLUMNS]
    shown = {name: read_column(rows, name) for name in names}
    if modality_of_data(rows) == "text":
        return shown
    paths, stored = paths_of(rows), rows.select_columns(["image"]).with_format("arrow")
    for row in (row for row, path in enumerate(paths) if not path):
        [image] = stored[row]["image"].to_pylist()
        name = f"{xxhash.xxh3_64_hexdigest(image['bytes'])}.{(decode_image(image).format or 'img').lower()}"
        (folder / _IMAGES_FOLDER).mkdir(exist_ok=True)
        (path := folder.absolute() / _IMAGES_FOLDER / name).write_bytes(image["bytes"])
        paths[row] = str(path)
    return {"image": paths} | shown
