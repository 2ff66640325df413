"""Measure a ranker, and write the evidence that lies beside its export."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.staging import PREDICTIONS_FILE, REPORT_FILE
from ..data.splits import NEGATIVES
from ..evidence.measure import measure, rows_to_deliver_on
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..metrics.calibration import unless_void
from ..provenance.seen import LEARNT, SET_THRESHOLDS
from ..report.card import model_name
from ..report.page import write_report
from ..scorers.inputs import name_inputs
from .calibrating import as_decided
from .exported import seen_by
from .ranker import Ranker, decider_of

# In results.json where the figures are those of the rows that set the thresholds, and not of a test split.
WITHOUT_TEST = "measured_without_test_split"


def write_rows(
    folder: Path,
    results: Results,
    rows: ScoredRows,
    *,
    title: str | None = None,
    baseline: ScoredRows | None = None,
    thumbnails: bool = False,
) -> None:
    """Write the evidence that names single rows."""
    rows.write_csv(folder / PREDICTIONS_FILE)
    if results.ranker:
        rows, baseline = as_decided(results.ranker, rows), baseline and as_decided(results.ranker, baseline)
    title = title or model_name(results)
    write_report(folder / REPORT_FILE, results, rows, title=title, baseline=baseline, thumbnails=thumbnails)


def measure_ranker(ranker: Ranker, rows: ScoredRows, *others: Any, **options: Any) -> Results:
    """`measure` with the thresholds and the wording that the ranker's predictions have."""
    measured = rows_to_deliver_on(rows, options.get("shared_rows", 0), options.get("calibration_rows"))
    options["set_aside"] = _set_aside(ranker, measured)
    options |= {"reverse": ranker.manifest.reverse, "guess_thresholds": ranker.manifest.guess_thresholds}
    options |= {
        name: as_decided(ranker, options[name]) for name in ("baseline", "calibration_rows") if options.get(name)
    }
    seen = seen_by(ranker)
    used = {
        "learnt": int(np.sum(seen.used_as(LEARNT) & ~seen.in_split(NEGATIVES))),
        "thresholds": int(seen.used_as(SET_THRESHOLDS).sum()),
    }
    used["thresholds"] = used["thresholds"] or options.get("shared_rows", 0)  # a table of scores leaves no record
    options["rows_used"] = {use: count for use, count in used.items() if count}
    results = measure(as_decided(ranker, rows), unless_void(ranker.calibration), *others, **options)
    return replace(results, ranker=ranker, decide_per=ranker.manifest.decide_per)


def _set_aside(ranker: Ranker, rows: ScoredRows) -> np.ndarray | None:
    """Whether `predict` sends each row, or each subject that it grades, to review whatever the scores.

    None for stored scores of a model, which do not tell.
    """
    scorer: Any = ranker.scorer
    if rows.inputs is None and scorer.modality != "scores":
        return None
    is_set_aside = np.zeros(len(rows.labels), dtype=bool)
    if ranker.manifest.reference and rows.statistics is not None:
        is_set_aside |= ranker.manifest.reference.is_unusual(rows.statistics)
    if scorer.modality == "text" and hasattr(scorer, "is_truncated"):  # which a user's own scorer may lack
        texts, _ = name_inputs(rows.inputs, scorer)
        is_set_aside |= np.array([scorer.is_truncated(scorer.prepare(text)) for _, text in texts])
    if ranker.manifest.decide_per == "row":
        return is_set_aside
    _, subjects, sizes = np.unique(rows.subjects or rows.ids, return_inverse=True, return_counts=True)
    decider = decider_of(ranker)
    is_covered = np.array([decider.covers_subject(size) for size in sizes.tolist()])
    return ~is_covered | (np.bincount(subjects, is_set_aside) > 0)


def measure_on_calibration_rows(ranker: Ranker, rows: ScoredRows, prevalence: Any = None) -> Results:
    """The evidence of a ranker that has no test rows."""
    results = measure_ranker(ranker, rows, shared_rows=len(rows.labels), prevalence=prevalence, calibration_rows=rows)
    return replace(results, extra={WITHOUT_TEST: True})
