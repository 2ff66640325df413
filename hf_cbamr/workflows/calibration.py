"""New thresholds for a ranker, with all of its evidence redone or dropped."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..artifacts.redaction import public_name
from ..artifacts.staging import PREDICTIONS_FILE, RANKER_FILE, SPLIT_LIST_FILE, NotExportedError, refuse_others_files
from ..artifacts.writing import writing_to
from ..data.options import DataOptions
from ..data.origin import subject_column_of
from ..data.readers.sources import is_table
from ..data.splits import read_column, write_split_list
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..fitting.unused import FOR_DATA_SETS, warn_of_unused
from ..metrics.budget import Budget
from ..metrics.calibration import Calibration
from ..metrics.certification import advice_as_flags
from ..provenance.overlap import Overlap
from ..provenance.seen import SET_THRESHOLDS
from ..ranker.calibrating import calibrate_ranker, give_thresholds
from ..ranker.evidence import WITHOUT_TEST, measure_on_calibration_rows, measure_ranker, write_rows
from ..ranker.exported import seen_by
from ..ranker.held_out import TABLE_DIGEST, listed_rows, load_classifier, load_rows, load_score_table
from ..ranker.kept_budget import kept_budget, without_unseen_classes
from ..ranker.ranker import Ranker, open_ranker, staged_ranker
from ..ranker.score_table import read_predictions
from ..scorers.scorer import BATCH_SIZE
from ..signatures import Names, PathLike, Rates, workflow


@workflow(DataOptions)
def calibrate(
    ranker: Ranker | PathLike | Any,
    dataset: Any = None,
    *,
    fpr: Rates | None = None,
    fnr: Rates | None = None,
    cuts: Names | None = None,
    certify_each: str | None = None,
    rate_per: Literal["subject", "row"] | None = None,
    decide_per: Literal["row", "subject"] | None = None,
    grading: Literal["nested", "chained"] | None = None,
    prevalence: Rates | None = None,
    score_columns: Names | None = None,
    confidence: float | None = None,
    empirical: bool = False,
    allow_uncertified: bool = False,
    rows_are_new: bool = False,
    output_dir: PathLike | None = None,
    overwrite: bool = False,
    split: Literal["all", "validation", "test"] | None = None,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> Results:
    """Set thresholds without training: for a ranker, any transformers or timm classifier, or a table of scores.

    Args:
        ranker: The folder or Hub id of a ranker or a classifier, with --dataset; or a table of scores.
        fpr: The false positive rate, or one per cut (default: the ranker's, or 0.01).
        fnr: Also cap the rate of missed cases. 0 lifts the ranker's cap.
        cuts: The cuts to certify, each named by the lowest class that it flags.
        certify_each: Keep the rates for each class (class), or in each group of this column.
        rate_per: What a rate counts, where rows share a subject.
        decide_per: With subject, grade each subject by its highest scores (default: the ranker's, or row).
        grading: How flags become grades (default: the ranker's, or nested).
        prevalence: The share of inputs in service that each cut should flag, for the report's precision.
        score_columns: A table's score, or one per cut or per class (default: cut_0, cut_1, ... or score).
        confidence: The probability that all rates hold (default: the ranker's, or 0.95).
        empirical: Keep the rate on these rows only, with no guarantee.
        allow_uncertified: Go on if a cut has too few rows for its rate.
        rows_are_new: Vouch that the model has not learnt these rows, where that cannot be checked.
        output_dir: Where to write the new ranker (default: in place, which needs --overwrite).
        overwrite: Replace the ranker that is there, with its card and report.
        split: The part of --dataset to use (default: all that the run did not use).
        revision: A branch, tag or commit of a ranker on the Hub.
        device: Such as cpu or cuda:1 (default: the accelerator, if there is one).
        batch_size: The number of inputs that the model sees at once.
    """
    if output_dir is None and not (overwrite and isinstance(ranker, str | Path) and Path(ranker).is_dir()):
        raise ValueError("Name a folder for the new ranker with --output_dir, or replace a local one with --overwrite.")
    if empirical and confidence is not None:
        raise ValueError("--empirical thresholds have no confidence. Leave out one of the two.")
    data = DataOptions(dataset, **data_options)
    folder = Path(output_dir or str(ranker))

    def budget_for(old: Calibration | None, new: Ranker, highest: int) -> Budget:
        budget = kept_budget(
            old, new.labels, fpr=fpr, fnr=fnr, cuts=cuts, confidence=confidence, grading=grading, rate_per=rate_per
        )
        if empirical:
            budget = replace(budget, confidence=None)
        if allow_uncertified:
            budget = replace(budget, if_short="allow")
        return budget if cuts else without_unseen_classes(budget, new.labels, highest, new.manifest.reverse)

    with writing_to(folder):
        held_out = None
        origin = {}
        try:
            loaded = None if is_table(ranker) else copy.copy(open_ranker(ranker, revision=revision, device=device))
        except NotExportedError:
            refuse_others_files(folder, RANKER_FILE, overwrite)
            loaded, held_out = load_classifier(str(ranker), data, split, revision, device)
            origin = {"classifier": public_name(str(ranker))}
        each = certify_each or _kept_each(loaded, data)
        if each not in (None, "class") and not data.groups and loaded and loaded.scorer.modality != "scores":
            data = replace(data, group_columns=each)
        unit = decide_per or (loaded.manifest.decide_per if loaded else "row")

        if loaded is None or loaded.scorer.modality == "scores":
            if split or (loaded is None and dataset is not None):
                raise ValueError("A table of scores has its own labels, so --dataset and --split do not apply.")
            for_models = {
                "revision": revision,
                "device": device,
                "batch_size": batch_size != BATCH_SIZE,
                "rows_are_new": rows_are_new,
            }
            given = [*data_options, *(name for name, value in for_models.items() if value)]
            warn_of_unused(given, {"on a table of scores": [*for_models, *FOR_DATA_SETS]})
            data = data if loaded else replace(data, dataset=ranker)
            results = _calibrate_scores(
                loaded, data, score_columns, budget_for, each, unit, prevalence, folder, overwrite
            )
            return replace(results, footer=f"Wrote the thresholds to {folder}, which `predict` takes as a ranker.")

        warn_of_unused(["score_columns"] if score_columns else [], {"without a table of scores": ["score_columns"]})
        refuse_others_files(folder, RANKER_FILE, overwrite)
        held_out = load_rows(data, split, loaded) if held_out is None else held_out
        known = loaded.results
        source = loaded.folder
        budget = budget_for(loaded.calibration, loaded, max(read_column(held_out, "label")))
        subject_column = subject_column_of(held_out) or loaded.manifest.subject_column
        loaded.manifest = replace(loaded.manifest, subject_column=subject_column, decide_per=unit)
        if known.ranking and not Overlap.of(seen_by(loaded), held_out, rows_are_new=rows_are_new).is_known.all():
            known = replace(known, ranking=None)  # The run's test rows say nothing of new rows, as from another site.
        with advice_as_flags("--", loaded.labels):
            rows = calibrate_ranker(
                loaded, held_out, budget, each=each, batch_size=batch_size, rows_are_new=rows_are_new
            )

        results, measured = _measure(loaded, known, source, rows, read_column(held_out, "id"), prevalence)
        if measured is not rows and not loaded.manifest.group_column:
            warn_of_unused(data_options, {"without --certify_each, as the test rows are reported": ["group_columns"]})
        results = replace(results, recalibrated_on=public_name(data.name), extra={**results.extra, **origin})
        listed = listed_rows(source, rows)
        with staged_ranker(loaded, folder, results, overwrite=overwrite) as staging:
            if listed:
                write_split_list(listed, staging / SPLIT_LIST_FILE)
            if measured is not None:
                write_rows(staging, results, measured)
    return replace(results, ranker=loaded, footer=f"Wrote the ranker to {folder}.")


def _calibrate_scores(
    old: Ranker | None,
    data: DataOptions,
    score_columns: Names | None,
    budget_for: Callable[[Calibration | None, Ranker, int], Budget],
    each: str | None,
    decide_per: str,
    prevalence: Rates | None,
    folder: Path,
    overwrite: bool,
) -> Results:
    ranker, rows = load_score_table(data, score_columns, old)
    if each not in (None, "class", *rows.groups) and not data.groups:  # only a column group_NAME is found unnamed
        ranker, rows = load_score_table(replace(data, group_columns=each), score_columns, old)
    ranker.manifest = replace(ranker.manifest, decide_per=decide_per)
    with advice_as_flags("--", ranker.labels):
        give_thresholds(
            ranker,
            rows,
            budget_for(old.calibration if old else None, ranker, rows.labels.max()),
            "assumed",
            each,
        )
    results = measure_on_calibration_rows(ranker, rows, prevalence)
    results = replace(results, extra={TABLE_DIGEST: rows.digest()})
    with staged_ranker(ranker, folder, results, overwrite=overwrite) as staging:
        write_rows(staging, results, rows, title=Path(data.name).name)
    return results


def _kept_each(ranker: Ranker | None, data: DataOptions) -> str | None:
    """What --certify_each was for the ranker's thresholds."""
    if ranker is None or ranker.calibration is None:
        return None
    if ranker.calibration.each != "group":
        return ranker.calibration.each
    column = ranker.manifest.group_column
    if column is not None and (column in data.groups or not data.groups):
        return column
    if column is None and len(data.groups) == 1:  # thresholds that were set by hand name no column
        return data.groups[0]
    raise ValueError(
        f"The ranker is certified in each {column or 'group'}. Name that column with --certify_each, and among the "
        "--group_columns."
    )


def _measure(
    ranker: Ranker, known: Results, source: Path | None, rows: ScoredRows, given_ids: list[str], prevalence: Any
) -> tuple[Results, ScoredRows | None]:
    """The results at the new thresholds, and the rows to report: the run's test rows, or else the calibration rows."""

    def on_calibration_rows() -> tuple[Results, ScoredRows]:
        results = measure_on_calibration_rows(ranker, rows, prevalence)
        return replace(results, run=known.run, extra={**known.extra, **results.extra}), rows

    options: dict[str, Any] = {"prevalence": prevalence, "calibration_rows": rows}
    if not known.ranking or known.extra.get(WITHOUT_TEST):
        return on_calibration_rows()
    if source is None or not (source / PREDICTIONS_FILE).is_file():
        if known.decide_per != ranker.manifest.decide_per:  # its figures count something else
            return on_calibration_rows()
        # The figures of its ranking stay, as no threshold changes them.
        delivery = measure_ranker(ranker, rows, num_resamples=1, shared_rows=len(rows.labels), **options).delivery
        return replace(known.with_calibration(ranker.calibration), delivery=delivery), None
    test = read_predictions(source / PREDICTIONS_FILE, ranker.labels)
    if not set(test.ids) <= set(given_ids):  # a part of the run's data, such as one site, is another population
        return on_calibration_rows()
    seen = seen_by(ranker)
    shared_rows = int((seen.in_split("test") & seen.used_as(SET_THRESHOLDS)).sum())
    results = measure_ranker(ranker, test, known.ranking.fprs, shared_rows=shared_rows, **options)
    return replace(results, run=known.run, extra=known.extra), test
