"""The evidence that a workflow leaves beside an export."""

import os
from pathlib import Path

from ..artifacts.staging import PREDICTIONS_FILE, REPORT_FILE
from ..evidence.card import model_name
from ..evidence.page import write_report
from ..evidence.results import Results
from ..evidence.scored_rows import ScoredRows


def public_name(source: str) -> str:
    """Local data and models are published by their last name only."""
    return Path(os.path.abspath(source)).name if os.path.exists(source) else source


def write_rows(folder: Path, results: Results, rows: ScoredRows, *, thumbnails: bool = False) -> None:
    """The evidence that names single rows."""
    rows.write_csv(folder / PREDICTIONS_FILE)
    write_report(folder / REPORT_FILE, results, rows, title=model_name(results), thumbnails=thumbnails)
