"""Measure a ranker, or a table of anyone's scores."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..artifacts.staging import CALIBRATION_FILE, PREDICTIONS_FILE, REPORT_FILE, RESULTS_FILE, marker_in, write_json
from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.options import DataOptions
from ..data.readers.sources import is_table
from ..evidence.gate import CHANGES_FILE, Shipped, compare_rankers, write_changes
from ..evidence.measure import NUM_RESAMPLES, measure
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..fitting.unused import FOR_DATA_SETS, warn_of_unused
from ..metrics.inputs import check_rate
from ..ranker.calibrating import as_decided, score_rows
from ..ranker.evidence import measure_ranker, write_rows
from ..ranker.exported import in_service
from ..ranker.held_out import load_rows, load_score_table, new_rows, rows_that_set_thresholds
from ..ranker.ranker import Ranker, open_ranker
from ..ranker.score_table import pair_with
from ..scorers.scorer import BATCH_SIZE
from ..signatures import Names, PathLike, Rates, workflow


@workflow(DataOptions)
def evaluate(
    model: Ranker | PathLike | Any,
    dataset: Any = None,
    *,
    baseline: Ranker | PathLike | Any = None,
    require_better: bool = False,
    fpr: Rates = (0.01, 0.003, 0.03),
    prevalence: Rates | None = None,
    score_columns: Names | None = None,
    num_resamples: int = NUM_RESAMPLES,
    output_dir: PathLike = "evaluation",
    overwrite: bool = False,
    thumbnails: bool = False,
    rows_are_new: bool = False,
    split: Literal["all", "validation", "test"] | None = None,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """Measure a ranker on labelled data, or a table of anyone's scores and labels, and write a report.

    Args:
        model: A ranker's folder or Hub id, with --dataset; or a table of scores and labels.
        baseline: A second ranker, or a table of the same rows, for paired intervals.
        require_better: Exit with 3 unless the ranker delivers more than the baseline, and seems to keep its budget.
        fpr: The rates to report. The first sets a table's thresholds.
        prevalence: The share of inputs in service that each cut should flag, for the report's precision.
        score_columns: A table's score, or one per cut or per class (default: cut_0, cut_1, ... or score).
        num_resamples: For the bootstrap intervals.
        output_dir: The folder for the report and the results.
        overwrite: Replace an earlier evaluation there.
        thumbnails: Show the images or texts of the worst errors in the report.
        rows_are_new: Vouch that the model has not learnt these rows, where that cannot be checked.
        split: The part of --dataset to use (default: all that the run did not use).
        revision: A branch, tag or commit of a ranker on the Hub.
        device: Such as cpu or cuda:1 (default: the accelerator, if there is one).
        batch_size: The number of inputs that the model sees at once.
    """
    folder, data = Path(output_dir), DataOptions(dataset, **data_options)
    if (folder / marker_in(folder)).exists() or (folder / CALIBRATION_FILE).exists():
        raise ValueError(f"{folder} holds a ranker and the evidence of its run. Choose another --output_dir.")
    with writing_to(folder):
        for file in (RESULTS_FILE, PREDICTIONS_FILE, REPORT_FILE, CHANGES_FILE):
            refuse_existing(folder / file, overwrite)
        fprs = [check_rate(rate, "--fpr") for rate in ([fpr] if isinstance(fpr, float | int) else fpr)]
        entrants = [
            one if is_table(one) else open_ranker(one, revision=revision if one is model else None, device=device)
            for one in ([model] if baseline is None else [model, baseline])
        ]
        rankers = [one for one in entrants if isinstance(one, Ranker)]
        models = [ranker for ranker in rankers if ranker.scorer.modality != "scores"]
        if (dataset is not None and not rankers) or (split and not models):
            raise ValueError("A table of scores has its own labels, so --dataset and --split do not apply.")
        if require_better and len(rankers) < 2:
            raise ValueError(
                "--require_better compares two rankers at their thresholds. Name the other with --baseline."
            )
        given = {"score_columns": score_columns, "prevalence": prevalence, "thumbnails": thumbnails, "device": device}
        given |= {"revision": revision, "batch_size": batch_size != BATCH_SIZE, "rows_are_new": rows_are_new}
        unused = {
            "without a table of scores": ["score_columns"] if len(rankers) == len(entrants) else [],
            "on a table of scores": [] if entrants[0] is next(iter(rankers), None) else ["prevalence", "revision"],
            "without a model": [] if models else ["thumbnails", "device", "batch_size", "rows_are_new", *FOR_DATA_SETS],
        }
        warn_of_unused([*data_options, *(name for name, value in given.items() if value)], unused)
        held_out = new_rows(load_rows(data, split, models[0]), models, rows_are_new) if models else None
        # Beside a ranker, the data flags describe --dataset.
        of_tables = DataOptions(labels=rankers[0].labels, encoding=data.encoding) if rankers else data

        def scored(entrant: Any) -> ScoredRows:
            if not isinstance(entrant, Ranker):
                return load_score_table(replace(of_tables, dataset=entrant), score_columns, None)[1]
            if held_out and entrant in models:
                own = score_rows(entrant, held_out.dataset, batch_size=batch_size)
                return replace(own, staircase=held_out.staircase)
            return load_score_table(data, None, entrant)[1]

        rows, *others = map(scored, entrants)
        options: dict[str, Any] = {"baseline": pair_with(rows, others[0]) if others else None}

        def set_thresholds_of(ranker: Ranker, own: ScoredRows) -> np.ndarray:
            if held_out and ranker in models:
                is_shared = dict(zip(own.ids, held_out.have_set[models.index(ranker)], strict=True))
            else:
                is_shared = dict(zip(own.ids, rows_that_set_thresholds(ranker, own), strict=True))
            return np.array([is_shared[name] for name in rows.ids], dtype=bool)

        shipped = None
        if isinstance(first := entrants[0], Ranker):
            shared = set_thresholds_of(first, rows)
            more = {"shared_rows": int(shared.sum()), "prevalence": prevalence, "num_resamples": num_resamples}
            results = measure_ranker(first, rows, fprs, **options, **more)
            if len(rankers) == 2:
                is_fresh = ~shared & ~set_thresholds_of(rankers[1], others[0])
                shipped = _as_shipped(rankers, [rows, options["baseline"]], is_fresh, require_better)
            if shipped:
                results = replace(results, gate=compare_rankers(*shipped, rankers[0].manifest, rankers[1].manifest))
        else:
            results = measure(rows, None, fprs, **options, num_resamples=num_resamples, reverse=data.reverse)
        names = [DataOptions(model).name if not isinstance(model, Ranker) else "ranker", *[data.name] * bool(rankers)]
        title = " on ".join(Path(name).absolute().name for name in names)
        with staged_files(folder, RESULTS_FILE, overwrite=overwrite, leaving=[CHANGES_FILE] * overwrite) as staging:
            write_rows(staging, results, rows, title=title, **options, thumbnails=thumbnails)
            if shipped:
                write_changes(staging / CHANGES_FILE, *shipped, results.reverse)
            write_json(staging / RESULTS_FILE, results.to_dict())
    return replace(results, footer=f"Report: {folder / REPORT_FILE}")


def _as_shipped(
    rankers: list[Ranker], scored: list[ScoredRows], is_fresh: np.ndarray, is_required: bool
) -> tuple[Shipped, Shipped] | None:
    """Each ranker's rows that set no thresholds, with its own thresholds. None if the two cannot be compared so."""
    ours, theirs = (in_service(ranker) for ranker in rankers)
    if ours is None or theirs is None:
        problem = "One of the rankers has no valid thresholds. Calibrate it."
    elif rankers[0].manifest.decide_per != rankers[1].manifest.decide_per:
        problem = "One ranker decides per subject and the other per row. Calibrate both with the same --decide_per."
    elif not is_fresh.any():
        problem = "Every row has set the thresholds of one of the rankers. Give rows that are new to both."
    else:
        first, second = (as_decided(one, own[is_fresh]) for one, own in zip(rankers, scored, strict=True))
        return (first, ours), (second, theirs)
    if is_required:
        raise ValueError(f"The rankers cannot be compared as they ship. {problem}")
    warnings.warn(f"Only the rankers' scores are compared, and not their grades. {problem}", stacklevel=4)
    return None
