"""Measure a ranker, or a table of anyone's scores."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.download import locate_export
from ..artifacts.staging import PREDICTIONS_FILE, RANKER_FILE, REPORT_FILE, RESULTS_FILE, refuse_existing, write_json
from ..data.options import DataOptions
from ..data.tables import is_table
from ..evidence.measure import NUM_RESAMPLES, measure
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.score_table import pair_with, read_scores
from ..inference.calibrating import score_rows
from ..inference.ranker import Ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.inputs import check_rate
from .held_out import load_held_out


def evaluate(
    model: str | os.PathLike[str],
    dataset: Any = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    fpr: float | Sequence[float] = (0.01, 0.003, 0.03),
    score_columns: Sequence[str] | None = None,
    num_resamples: int = NUM_RESAMPLES,
    output_dir: str | os.PathLike[str] = "evaluation",
    overwrite: bool = False,
    thumbnails: bool = False,
    split: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """`hf-cbamr evaluate`: measure a ranker on labelled data, or a table of scores and labels, and write a report."""
    folder, data = Path(output_dir), DataOptions(dataset, **data_options)
    if (folder / RANKER_FILE).exists():
        raise ValueError(f"{folder} holds a ranker and the evidence of its run. Choose another --output_dir.")
    for file in (RESULTS_FILE, PREDICTIONS_FILE, REPORT_FILE):
        refuse_existing(folder / file, overwrite)
    fprs = [check_rate(rate, "--fpr") for rate in (fpr if isinstance(fpr, Sequence) else [fpr])]

    names = [model] if baseline is None else [model, baseline]
    sources = {
        n: locate_export(n, RANKER_FILE, revision=revision if n == model else None) for n in names if not is_table(n)
    }
    scored, calibrations, table_options = {}, {}, data
    if sources:
        held_out = load_held_out(data, split, list(sources.values()), used_for=("train", "validation", "calibration"))
        for name, source in sources.items():
            ranker = Ranker.from_pretrained(source, device=device)
            scored[name], calibrations[name] = score_rows(ranker, held_out, batch_size=batch_size), ranker.calibration
        table_options = DataOptions(labels=ranker.labels)  # the data flags describe --dataset
    elif dataset is not None or split:
        raise ValueError(f"{model} is a table with its own labels, so --dataset and --split do not apply.")
    rows, *others = (scored.get(name) or read_scores(name, table_options, score_columns) for name in names)
    paired = pair_with(rows, others[0]) if others else None

    results = measure(rows, calibrations.get(model), fprs, baseline=paired, num_resamples=num_resamples)
    folder.mkdir(parents=True, exist_ok=True)
    title = " on ".join(Path(name).absolute().name for name in (model, *([data.name] if sources else [])))
    write_report(folder / REPORT_FILE, results, rows, title=title, baseline=paired, thumbnails=thumbnails)
    rows.write_csv(folder / PREDICTIONS_FILE)
    write_json(folder / RESULTS_FILE, results.to_dict())
    return replace(results, footer=f"Report: {folder / REPORT_FILE}")
