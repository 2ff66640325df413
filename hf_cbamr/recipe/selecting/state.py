"""The folder of a selection: what was fixed beforehand, which rows were asked for, and every label that was typed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...artifacts.staging import check_version, read_json, write_json
from ...artifacts.writing import refuse_existing, staged_files
from ...data.label_sheet import SHEET_FILE, STATE_FILE, Sheet, read_sheet, write_sheet
from ...data.rows import some_of
from ...evidence.listing import thumbnail, write_listing
from .pool import Pool

FORMAT_VERSION = 1
PAGE_FILE = "to_label.html"
_MOST_THUMBNAILS, _THUMBNAIL_SIDE = 2000, 256
_WORDS_FOR = {"pool": "pool or --split_seed", "model": "model", "rates": "rate or cuts", "confidence": "confidence"}


@dataclass
class State:
    """selection.json. docs/formats.md describes it.

    Attributes:
        pool: A digest of the pool, in its random order.
        model: A digest of the ranker that is being certified, at `rates` and `confidence`. None when rows are to train.
        sample_size: The number of subjects in the random sample.
        pool_size: The number that is labelled from the top, once the sample has been labelled.
        rounds: The ids that each run has asked for.
        requests: For training rows: each run's ranker and number of rows, so that repeating it adds none.
        labels: What was typed for each id.
        is_certified: The ranker beside it was written by this selection, which may replace it.
    """

    pool: str
    model: str | None = None
    rates: list[float | None] | None = None
    confidence: float | None = None
    sample_size: int = 0
    pool_size: int | None = None
    rounds: list[list[str]] = field(default_factory=list)
    requests: list[list[Any]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    is_certified: bool = False

    @property
    def asked(self) -> list[str]:
        return [name for names in self.rounds for name in names]


class Session:
    """Reads the folder, and writes it again with more rows. It raises if the folder was begun with other settings."""

    def __init__(self, folder: Path, pool: Pool, wanted: State, encoding: str | None) -> None:
        self.folder, self.pool, self.state = folder, pool, _read_state(folder, wanted)
        self.sheet: Sheet = read_sheet(folder / SHEET_FILE, encoding)
        if unknown := [name for name in self.sheet if name not in pool.row_of]:
            raise ValueError(
                f"{folder / SHEET_FILE} has rows whose ids are not in the pool: {some_of(map(repr, unknown))}. Restore "
                "their ids, or take those rows out. Nothing was changed."
            )
        self.state.labels |= {name: row["label"] for name, row in self.sheet.items() if "label" in row}

    @property
    def unlabelled(self) -> list[str]:
        return [name for name in self.state.asked if name not in self.state.labels]

    def ask(self, rows: Sequence[int], marks: Sequence[dict[str, str]] = ()) -> None:
        """Add a round of rows, shuffled so that their order says nothing."""
        for row, mark in zip(rows, marks, strict=False):
            self.sheet.setdefault(self.pool.ids[row], {}).update(mark)
        shuffled = np.random.default_rng(len(self.state.rounds)).permutation(rows).tolist()
        self.state.rounds.append([self.pool.ids[row] for row in shuffled])

    def save(self, classes: Sequence[str] | None, files: dict[str, bytes] | None = None) -> None:
        """Write the sheet, its page, the state and other `files`, all or none."""
        names, labels = list(dict.fromkeys([*self.state.asked, *self.sheet, *self.state.labels])), self.state.labels
        shown = self.pool.cells([self.pool.row_of[name] for name in names], self.folder)
        sheet = {
            name: cells | {"label": ""} | self.sheet.get(name, {}) | cells | {"label": labels.get(name, "")}
            for name, cells in zip(names, shown, strict=True)
        }
        with staged_files(self.folder, STATE_FILE, overwrite=True) as staging:
            write_sheet(staging / SHEET_FILE, sheet)
            write_json(staging / STATE_FILE, {"format_version": FORMAT_VERSION, **asdict(self.state)})
            if "image" in shown[0]:
                _write_page(staging / PAGE_FILE, sheet, classes)
            for name, content in (files or {}).items():
                (staging / name).write_bytes(content)


def how_to_label(classes: Sequence[str] | None) -> str:
    named = f" ({some_of(classes, 12)})" if classes else ""
    return f"Write each row's class{named} into the column label, or skip if it has none."


def _read_state(folder: Path, wanted: State) -> State:
    if not (path := folder / STATE_FILE).exists():
        refuse_existing(folder / PAGE_FILE, overwrite=(folder / SHEET_FILE).exists())
        return wanted
    check_version(stored := read_json(path), path, FORMAT_VERSION)
    try:
        state = State(**{name: value for name, value in stored.items() if name != "format_version"})
    except TypeError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it.") from None
    if (state.rates is None) != (wanted.rates is None):
        purpose = "train" if state.rates is None else "certify"
        raise ValueError(f"{folder} holds rows that were selected to {purpose} a ranker. Choose another --output_dir.")
    if changed := [words for name, words in _WORDS_FOR.items() if getattr(state, name) != getattr(wanted, name)]:
        raise ValueError(
            f"The {' and the '.join(changed)} changed since {folder} was begun, which would bias the result. Run the "
            f"command as before, or begin again in another --output_dir. Copy {SHEET_FILE} there to keep its labels."
        )
    return state


def _write_page(path: Path, sheet: Sheet, classes: Sequence[str] | None) -> None:
    waiting, cards = [(line, row) for line, row in enumerate(sheet.values(), start=2) if not row["label"]], []
    for line, row in waiting[:_MOST_THUMBNAILS]:
        cards.append({"id": row["id"], "caption": f"Line {line}"})
        with suppress(ValueError):  # a table of scores may name images that are elsewhere
            cards[-1]["image"] = thumbnail(row["image"], _THUMBNAIL_SIDE)
    lines = [f"{len(waiting):,} rows of {SHEET_FILE} have no label.", how_to_label(classes)]
    lines += [f"The first {len(cards):,} are shown. Run the command again for the next."] * (len(waiting) > len(cards))
    write_listing(path, "Rows to label", lines, is_alarm=False, galleries={"Images": cards}, large=True)
