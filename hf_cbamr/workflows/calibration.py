"""New thresholds for a ranker, with all of its evidence redone or dropped."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.download import locate_export
from ..artifacts.redaction import public_name
from ..artifacts.staging import PREDICTIONS_FILE, RANKER_FILE, SPLIT_LIST_FILE, NotExportedError, refuse_others_files
from ..artifacts.writing import writing_to
from ..data.options import DataOptions
from ..data.seen import SET_THRESHOLDS
from ..data.splits import read_column, subject_column_of, write_split_list
from ..data.tables import is_table
from ..evidence.results import Results
from ..evidence.score_table import read_predictions, read_scores
from ..evidence.scored_rows import ScoredRows
from ..inference.calibrating import calibrate_ranker
from ..inference.exported import seen_by
from ..inference.ranker import Ranker, staged_ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.budget import Budget, distinct_rates, rates_by_name
from ..metrics.calibration import Calibration, budget_of, cuts_in_use, is_certified
from ..metrics.certification import advice_as_flags
from .held_out import as_listed, listed_rows, load_classifier, load_rows
from .release import WITHOUT_TEST, measure_ranker, write_rows
from .score_thresholds import calibrate_scores
from .unused import FOR_DATA_SETS, warn_of_unused


def calibrate(
    ranker: str | os.PathLike[str],
    dataset: Any = None,
    *,
    fpr: float | Sequence[float] | None = None,
    fnr: float | Sequence[float] | None = None,
    cuts: Sequence[str] | None = None,
    certify_each: str | None = None,
    rate_per: str | None = None,
    grading: str | None = None,
    prevalence: float | Sequence[float] | None = None,
    score_columns: Sequence[str] | None = None,
    confidence: float | None = None,
    empirical: bool = False,
    allow_uncertified: bool = False,
    rows_are_new: bool = False,
    output_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    split: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """`hf-cbamr calibrate`: set thresholds, without training, for a ranker, a plain classifier or a table of scores."""
    if output_dir is None and not (overwrite and Path(ranker).is_dir()):
        raise ValueError("Name a folder for the new ranker with --output_dir, or replace a local one with --overwrite.")
    data, folder = DataOptions(dataset, **data_options), Path(output_dir or ranker)

    def budget_for(old: Calibration | None, labels: list[str], highest: int) -> Budget:
        budget = _budget(old, labels, cuts, fpr, fnr)
        sure = None if empirical else (budget.confidence or 0.95) if confidence is None else confidence
        budget = replace(
            budget, confidence=sure, grading=grading or budget.grading, rate_per=rate_per or budget.rate_per
        )
        is_named = fpr is not None or (old is not None and is_certified(old))
        budget = replace(budget, if_short="allow" if allow_uncertified else "refuse" if is_named else "raise fpr")
        return budget if cuts else _without_unseen_classes(budget, labels, highest)

    running = {
        "revision": revision,
        "device": device,
        "batch_size": batch_size != BATCH_SIZE,
        "rows_are_new": rows_are_new,
    }
    if is_table(ranker):
        if dataset is not None or split:
            raise ValueError(f"{ranker} is a table with its own labels, so --dataset and --split do not apply.")
        warn_of_unused(
            [*data_options, *filter(running.get, running)], {"on a table of scores": [*running, *FOR_DATA_SETS]}
        )
        rows = read_scores(ranker, data, score_columns)
        budget = budget_for(None, rows.label_names, rows.labels.max())
        options: dict[str, Any] = {"each": certify_each, "prevalence": prevalence, "reverse": data.reverse}
        with advice_as_flags("--", rows.label_names):
            return calibrate_scores(ranker, rows, budget, folder, **options, overwrite=overwrite)

    warn_of_unused(["score_columns"] if score_columns else [], {"without a table of scores": ["score_columns"]})
    with writing_to(folder):
        refuse_others_files(folder, RANKER_FILE, overwrite)
        replaces_a_ranker = (folder / RANKER_FILE).is_file()
        try:
            source = locate_export(ranker, RANKER_FILE, revision=revision)
            loaded = Ranker.from_pretrained(source, device=device)
            held_out, listed = load_rows(data, split, loaded), listed_rows(source)
        except NotExportedError:
            (loaded, held_out), source, listed = load_classifier(ranker, data, split, revision, device), None, []
        old, known = loaded.calibration, loaded.results
        budget = budget_for(old, loaded.labels, max(read_column(held_out, "label")))
        options = {"each": certify_each or _each(old, data), "batch_size": batch_size, "rows_are_new": rows_are_new}
        with advice_as_flags("--", loaded.labels):
            rows = calibrate_ranker(loaded, held_out, budget, **options)
        loaded.manifest = replace(
            loaded.manifest, subject_column=subject_column_of(held_out) or loaded.manifest.subject_column
        )

        results, measured = _measure(loaded, known, source, rows, prevalence)
        if measured is not rows and not (loaded.calibration and loaded.calibration.each == "group"):
            warn_of_unused(
                data_options, {"without --certify_each, as the run's test rows are reported": ["group_columns"]}
            )
        origin = {} if source else {"classifier": public_name(str(ranker))}
        results = replace(results, recalibrated_on=public_name(data.name), extra={**results.extra, **origin})
        with staged_ranker(loaded, folder, results, overwrite=overwrite) as staging:
            if listed:
                names = {(row["id"], row["subject"]) for row in listed}
                added = [row for row in as_listed(rows) if (row["id"], row["subject"]) not in names]
                write_split_list([*listed, *added], staging / SPLIT_LIST_FILE)
            if measured is not None:
                write_rows(staging, results, measured)
        if replaces_a_ranker and not listed:  # a split list that is there was that ranker's
            (folder / SPLIT_LIST_FILE).unlink(missing_ok=True)
    return replace(results, footer=f"Wrote the ranker to {folder}.")


def _budget(old: Calibration | None, labels: list[str], cuts: Sequence[str] | None, fpr: Any, fnr: Any) -> Budget:
    """What is not given stays as the ranker has it."""
    budget = budget_of(old) if old else Budget()
    kept = [label for label, on in zip(labels[1:], cuts_in_use(old), strict=True) if on] if old else labels[1:]
    named = [cuts] if isinstance(cuts, str) else cuts or (kept if len(kept) < len(labels) - 1 else None)
    rates: dict[str, Any] = {}
    for name, given in (("fpr", fpr), ("fnr", fnr)):
        previous = getattr(budget, name)
        if given is None and cuts and previous is not None and len(given := distinct_rates(previous)) > 1:
            raise ValueError(f"The ranker has a rate for each of its cuts. Give those of --cuts with --{name}.")
        if name == "fnr" and given is not None and not np.any(given):
            rates[name] = None
        else:
            rates[name] = previous if given is None else rates_by_name(labels, named, given, f"--{name}")
    return replace(budget, **rates)


def _each(old: Calibration | None, data: DataOptions) -> str | None:
    if old is None or old.each != "group":
        return old.each if old else None
    if len(data.group_columns or ()) != 1:
        raise ValueError("The ranker is certified in each group. Name their column with --certify_each.")
    return (data.group_columns or [])[0]


def _without_unseen_classes(budget: Budget, labels: list[str], highest: int) -> Budget:
    """Rows of the lowest classes alone say nothing about the negatives of the cuts above them."""
    if highest >= len(labels) - 2 or not isinstance(budget.fpr, float):
        return budget
    warnings.warn(
        f"There are no rows above {labels[highest]!r}, so the cuts above {labels[highest + 1]!r} are off. To certify "
        "them for such rows all the same, name them with --cuts.",
        stacklevel=3,
    )
    return replace(budget, fpr=tuple(budget.fpr if cut <= highest else None for cut in range(len(labels) - 1)))


def _measure(
    ranker: Ranker, known: Results, source: Path | None, rows: ScoredRows, prevalence: Any
) -> tuple[Results, ScoredRows | None]:
    """The results at the new thresholds, and the rows to report: the run's test rows, or else the calibration rows."""
    options: dict[str, Any] = {"prevalence": prevalence, "calibration_rows": rows}
    if not known.ranking or known.extra.get(WITHOUT_TEST):
        results = measure_ranker(ranker, rows, shared_rows=len(rows.labels), **options)
        return replace(results, run=known.run, extra={**known.extra, WITHOUT_TEST: True}), rows
    if (
        source is None or not (source / PREDICTIONS_FILE).is_file()
    ):  # as from the Hub: its test figures stay, as far as they are true
        delivery = measure_ranker(ranker, rows, num_resamples=1, shared_rows=len(rows.labels), **options).delivery
        return replace(known.with_calibration(ranker.calibration), delivery=delivery), None
    seen, test = seen_by(ranker), read_predictions(source / PREDICTIONS_FILE, ranker.labels)
    shared_rows = int((seen.in_split("test") & seen.used_as(SET_THRESHOLDS)).sum())
    results = measure_ranker(ranker, test, known.ranking.fprs, shared_rows=shared_rows, **options)
    return replace(results, run=known.run, extra=known.extra), test
