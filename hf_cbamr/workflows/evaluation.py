"""Measure a ranker, or a table of anyone's scores."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.download import locate_export
from ..artifacts.staging import PREDICTIONS_FILE, RANKER_FILE, REPORT_FILE, RESULTS_FILE, marker_in, write_json
from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.options import DataOptions
from ..data.seen import LEARNT, SET_THRESHOLDS
from ..data.tables import is_table
from ..evidence.measure import NUM_RESAMPLES, measure
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.score_table import pair_with, read_scores
from ..inference.calibrating import score_rows
from ..inference.exported import seen_by
from ..inference.overlap import Overlap
from ..inference.ranker import Ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.inputs import check_rate
from .held_out import load_rows
from .release import measure_ranker
from .unused import FOR_DATA_SETS, warn_of_unused


def evaluate(
    model: str | os.PathLike[str],
    dataset: Any = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    fpr: float | Sequence[float] = (0.01, 0.003, 0.03),
    prevalence: float | Sequence[float] | None = None,
    score_columns: Sequence[str] | None = None,
    num_resamples: int = NUM_RESAMPLES,
    output_dir: str | os.PathLike[str] = "evaluation",
    overwrite: bool = False,
    thumbnails: bool = False,
    rows_are_new: bool = False,
    split: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """`hf-cbamr evaluate`: measure a ranker on labelled data, or a table of scores and labels, and write a report."""
    folder, data = Path(output_dir), DataOptions(dataset, **data_options)
    if (folder / marker_in(folder)).exists():
        raise ValueError(f"{folder} holds a ranker and the evidence of its run. Choose another --output_dir.")
    with writing_to(folder):
        for file in (RESULTS_FILE, PREDICTIONS_FILE, REPORT_FILE):
            refuse_existing(folder / file, overwrite)
        fprs = [check_rate(rate, "--fpr") for rate in (fpr if isinstance(fpr, Sequence) else [fpr])]
        names = [model] if baseline is None else [model, baseline]
        sources = {
            name: locate_export(name, RANKER_FILE, revision=revision if name == model else None)
            for name in names
            if not is_table(name)
        }
        rankers = {name: Ranker.from_pretrained(source, device=device) for name, source in sources.items()}
        scored, shared_rows, table_options = {}, 0, data
        if rankers:
            loaded = list(rankers.values())
            held_out, shared_rows = _new_rows(load_rows(data, split, loaded[0]), loaded, rows_are_new)
            for name, ranker in rankers.items():
                scored[name] = score_rows(ranker, held_out, batch_size=batch_size)
            table_options = DataOptions(labels=ranker.labels)  # the data flags describe --dataset
        elif dataset is not None or split:
            raise ValueError(f"{model} is a table with its own labels, so --dataset and --split do not apply.")
        given = {"score_columns": score_columns, "prevalence": prevalence, "thumbnails": thumbnails, "device": device}
        given |= {
            "revision": revision,
            "batch_size": batch_size != BATCH_SIZE,
            "rows_are_new": rows_are_new,
            **data_options,
        }
        unused = {
            "without a table of scores": ["score_columns"] if rankers.keys() == set(names) else [],
            "on a table of scores": [] if model in rankers else ["prevalence", "thumbnails", "revision"],
            "without a ranker": [] if rankers else ["device", "batch_size", "rows_are_new", *FOR_DATA_SETS],
        }
        warn_of_unused([name for name, value in given.items() if value], unused)
        rows, *others = (scored.get(name) or read_scores(name, table_options, score_columns) for name in names)
        paired = pair_with(rows, others[0]) if others else None

        options: dict[str, Any] = {"baseline": paired, "num_resamples": num_resamples}
        if model in rankers:
            results = measure_ranker(
                rankers[model], rows, fprs, **options, shared_rows=shared_rows, prevalence=prevalence
            )
        else:
            results = measure(rows, None, fprs, **options, reverse=data.reverse)
        title = " on ".join(Path(name).absolute().name for name in (model, *([data.name] if rankers else [])))
        with staged_files(folder, RESULTS_FILE, overwrite=overwrite) as staging:
            write_report(staging / REPORT_FILE, results, rows, title=title, baseline=paired, thumbnails=thumbnails)
            rows.write_csv(staging / PREDICTIONS_FILE)
            write_json(staging / RESULTS_FILE, results.to_dict())
    return replace(results, footer=f"Report: {folder / REPORT_FILE}")


def _new_rows(dataset: Any, rankers: list[Ranker], rows_are_new: bool) -> tuple[Any, int]:
    """The rows that are new to every ranker or among its test rows, and how many set the first's thresholds."""
    shared = 0
    for ranker in rankers[::-1]:
        overlap = Overlap.of(seen := seen_by(ranker), dataset)
        if overlap.basis(rows_are_new) == "assumed" and not rows_are_new:
            warnings.warn(
                "There is no full record of the rows that this model has learnt from. Every figure assumes that these "
                "rows are new to it.",
                stacklevel=3,
            )
        is_new = overlap.without(seen.used_as(LEARNT) | ~seen.in_split("test"))
        dataset, shared = (
            dataset.select(np.flatnonzero(is_new)),
            overlap.among(seen.used_as(SET_THRESHOLDS))[is_new].sum(),
        )
    return dataset, int(shared)
