"""Measure a ranker, and write the evidence that lies beside its export."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.staging import PREDICTIONS_FILE, REPORT_FILE
from ..data.splits import NEGATIVES
from ..evidence.card import model_name
from ..evidence.measure import measure
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..metrics.calibration import unless_void
from ..provenance.seen import LEARNT, SET_THRESHOLDS
from .calibrating import as_decided
from .exported import seen_by
from .ranker import Ranker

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


def measure_on_calibration_rows(ranker: Ranker, rows: ScoredRows, prevalence: Any = None) -> Results:
    """The evidence of a ranker that has no test rows."""
    results = measure_ranker(ranker, rows, shared_rows=len(rows.labels), prevalence=prevalence, calibration_rows=rows)
    return replace(results, extra={WITHOUT_TEST: True})
