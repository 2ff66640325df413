"""List the labels that are likely wrong."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.checks import fingerprints_of
from ..data.fingerprints import group_copies
from ..data.options import DataOptions
from ..data.seen import SeenRows
from ..data.splits import assign_folds, modality_of_data, read_column
from ..data.spreadsheet import from_text, write_csv
from ..data.tables import read_table
from ..evidence.listing import preview, write_listing
from ..metrics.label_noise import find_outliers, suspect_labels
from ..models.forward import choose_device
from ..models.loading import load_model
from ..models.processors import fit_processor
from ..models.vocabulary import model_that_reads
from ..training.frozen import FrozenBackbone
from .presets import SMALL_IMAGE_MODEL
from .unused import warn_of_unused

LIST_FILE, PAGE_FILE = "audit.csv", "audit.html"
FORMAT_VERSION = 1
_BACKBONES = {"image": SMALL_IMAGE_MODEL, "text": "sentence-transformers/all-MiniLM-L6-v2"}
_FOLDS, _SHOWN_PER_ISSUE = 5, 48
_LIKELY_WRONG = 10  # odds of 40 to 1 for the class next door, or 4 to 1 for two classes off
WRONG_LABEL, COPIES_DISAGREE, OUTLIER = "likely wrong label", "copies disagree", "outlier"
_HEADER = ["id", "label", "suggested", "issue", "suspicion", "corrected", "format_version", "content"]
_ADVICE = f"Write each true class into the column 'corrected' of {LIST_FILE}, and give that to train as --corrections."


def audit(
    dataset: Any,
    *,
    output_dir: str | os.PathLike[str],
    model: str | None = None,
    image_size: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
    **data_options: Any,
) -> str:
    """`hf-cbamr audit`: write every row, the most suspect first, and a page of the first. Returns a summary."""
    with writing_to(folder := Path(output_dir)):
        for name in (LIST_FILE, PAGE_FILE):
            refuse_existing(folder / name, overwrite)
        typed, data = _typed_cells(folder / LIST_FILE), DataOptions(dataset, **data_options)
        rows = data.load(split=False, link_copies=True)["test"]
        modality, names = modality_of_data(rows), rows.features["label"].names
        unused = {"in an audit": ["group_columns"], "on text": ["image_size"] if modality == "text" else []}
        warn_of_unused([*data_options, *(["image_size"] if image_size else [])], unused)
        labels, ids = np.array(read_column(rows, "label")), read_column(rows, "id")
        if len(set(labels)) < 2:
            raise ValueError("An audit needs rows of at least two classes.")
        folds = assign_folds(rows, _FOLDS, data.split_seed)
        model = model or (model_that_reads(_BACKBONES["text"], rows) if modality == "text" else _BACKBONES["image"])
        backbone, processor = load_model(model, modality=modality, output_names=["score"], image_size=image_size)
        processor = fit_processor(processor, rows, None, whole_image=True)
        frozen = FrozenBackbone(backbone.to(choose_device(device)), processor, mean_tokens=True)
        features = frozen.features(rows).features.numpy()

        odds, suggested = suspect_labels(features, labels, folds)
        found = {
            WRONG_LABEL: (suggested != labels) & (odds >= _LIKELY_WRONG),
            COPIES_DISAGREE: _copies_disagree(rows, labels),
        }
        found[OUTLIER] = find_outliers(features)
        issues = ["; ".join(name for name, has in found.items() if has[row]) for row in range(len(rows))]
        order = np.argsort(-odds, kind="stable").tolist()
        counts = ", ".join(f"{name}: {has.sum():,}" for name, has in found.items())
        summary = f"Of {len(rows):,} rows, {counts}."

        def card(row: int) -> dict[str, str]:
            caption = f"labelled {names[labels[row]]}, suggested {names[suggested[row]]}"
            return {"id": ids[row], "caption": caption, **preview(rows, row)}

        galleries = {
            name.capitalize(): [card(row) for row in [r for r in order if has[r]][:_SHOWN_PER_ISSUE]]
            for name, has in found.items()
        }
        with staged_files(folder, LIST_FILE, overwrite=overwrite) as staging:
            contents = [found.content for found in fingerprints_of(rows)]
            suspicions = odds.round(3).tolist()
            listed = {
                ids[r]: {"label": names[labels[r]], "suggested": names[suggested[r]], "issue": issues[r]}
                | {"suspicion": suspicions[r], "content": contents[r]}
                for r in order
            }
            _write_list(staging / LIST_FILE, listed, typed)
            title = f"Audit of {Path(data.name).absolute().name}"
            write_listing(staging / PAGE_FILE, title, [summary, _ADVICE], is_alarm=False, galleries=galleries)
    return f"{summary}\nThe list and its page are in {folder}."


def _typed_cells(path: Path) -> list[dict[str, str]]:
    """The rows of an earlier list in which a person has typed, in `corrected` or in a column of their own."""
    if not path.is_file():
        return []
    table = read_table(path, expected=_HEADER).rename(
        columns=lambda name: low if (low := name.lower()) in _HEADER else name
    )
    if not {"id", "corrected"} <= set(table):
        raise ValueError(
            f"{path} is not an audit's list, so what it holds cannot be kept. Move it, or choose another folder."
        )
    own = [name for name in table if name == "corrected" or name not in _HEADER]
    rows = table.reindex(columns=["id", "content", *own], fill_value="").map(from_text).to_dict("records")
    return [row for row in rows if any(row[name] for name in own)]


def _write_list(path: Path, listed: dict[str, dict[str, Any]], typed: list[dict[str, str]]) -> None:
    """What was typed stays with its row. If that row is gone, or was typed in twice, it is listed at the end."""
    rows, unmatched = {name: {"id": name, **cells} for name, cells in listed.items()}, []
    by_content = {row["content"]: row for row in rows.values()}
    for row in typed:
        named = rows.get(row["id"])
        found = named if named and row["content"] in ("", named["content"]) else by_content.get(row["content"])
        if found and "corrected" not in found:
            found |= {name: cell for name, cell in row.items() if name not in ("id", "content")}
        else:
            unmatched.append(row)
    header = list(dict.fromkeys([*_HEADER, *(typed[0] if typed else ())]))
    cells = ([*map((row | {"format_version": FORMAT_VERSION}).get, header)] for row in [*rows.values(), *unmatched])
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        write_csv(file, header, cells)


def _copies_disagree(rows: Any, labels: np.ndarray) -> np.ndarray:
    found = SeenRows.of(rows)
    groups, classes = group_copies(found.names[:, 1], found.sketches).tolist(), defaultdict[int, set[int]](set)
    for group, label in zip(groups, labels.tolist(), strict=True):
        classes[group].add(label)
    return np.array([len(classes[group]) > 1 for group in groups])
