"""The evidence that a workflow leaves beside an export."""

from pathlib import Path
from typing import Any

from ..artifacts.staging import PREDICTIONS_FILE, REPORT_FILE
from ..evidence.card import model_name
from ..evidence.measure import measure
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows
from ..inference.ranker import Ranker
from ..metrics.calibration import unless_void

# In results.json where the figures are those of the rows that set the thresholds, and not of a test split.
WITHOUT_TEST = "measured_without_test_split"


def write_rows(folder: Path, results: Results, rows: ScoredRows, *, thumbnails: bool = False) -> None:
    """The evidence that names single rows."""
    rows.write_csv(folder / PREDICTIONS_FILE)
    write_report(folder / REPORT_FILE, results, rows, title=model_name(results), thumbnails=thumbnails)


def measure_ranker(ranker: Ranker, rows: ScoredRows, *others: Any, **options: Any) -> Results:
    """`measure` with the thresholds and the wording that the ranker's predictions have."""
    options |= {"reverse": ranker.manifest.reverse, "guess_thresholds": ranker.manifest.guess_thresholds}
    return measure(rows, unless_void(ranker.calibration), *others, **options)
