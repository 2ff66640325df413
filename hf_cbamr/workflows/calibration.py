"""New thresholds for a ranker, with all of its evidence redone or dropped."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.download import locate_export
from ..artifacts.staging import PREDICTIONS_FILE, RANKER_FILE, SPLIT_LIST_FILE, refuse_existing
from ..data.options import DataOptions
from ..evidence.measure import measure
from ..evidence.results import Results
from ..evidence.score_table import read_predictions
from ..inference.calibrating import calibrate_ranker, score_rows
from ..inference.ranker import Ranker, staged_ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.budget import Budget
from .held_out import extend_split_list, has_split_list, load_held_out
from .release import public_name, write_rows


def calibrate(
    ranker: str | os.PathLike[str],
    dataset: Any = None,
    *,
    fpr: float | None = None,
    confidence: float | None = None,
    empirical: bool = False,
    output_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    split: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """`hf-cbamr calibrate`: set a ranker's thresholds again, on new data or at a new rate, without training."""
    if output_dir is None and not (overwrite and Path(ranker).is_dir()):
        raise ValueError("Name a folder for the new ranker with --output_dir, or replace a local one with --overwrite.")
    source, data = locate_export(ranker, RANKER_FILE, revision=revision), DataOptions(dataset, **data_options)
    folder = Path(output_dir or source)
    refuse_existing(folder / RANKER_FILE, overwrite)
    loaded = Ranker.from_pretrained(source, device=device)
    old = loaded.calibration or Budget()
    confidence = (old.confidence or Budget.confidence) if confidence is None else confidence
    budget = Budget(old.fpr if fpr is None else fpr, None if empirical else confidence)

    # The test rows stay out too, since they measure the new thresholds.
    held_out = load_held_out(data, split, [source], used_for=("train", "validation", "test"))
    rows = score_rows(loaded, held_out, batch_size=batch_size)
    calibrate_ranker(loaded, rows, budget)
    results, test = replace(loaded.results, recalibrated_on=public_name(data.name)), None
    if (source / PREDICTIONS_FILE).is_file():
        test = read_predictions(source / PREDICTIONS_FILE, loaded.labels)
        measured = measure(test, loaded.calibration, *([results.ranking.fprs] if results.ranking else []))
        results = replace(results, ranking=measured.ranking, outcome=measured.outcome)
    with staged_ranker(loaded, folder, results, overwrite=overwrite) as staging:
        if has_split_list(source):
            extend_split_list(source / SPLIT_LIST_FILE, staging / SPLIT_LIST_FILE, rows)
        if test is not None:
            write_rows(staging, results, test)
    if not has_split_list(source):  # one that is there belongs to the ranker that was just replaced
        (folder / SPLIT_LIST_FILE).unlink(missing_ok=True)
    return replace(results, footer=f"Wrote the ranker to {folder}.")
