"""New thresholds for an export, with all of its evidence redone or dropped."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..metrics import Calibration
from ..metrics.summary import PAPER_FPRS
from ..report.evidence import describe, measure, with_calibration
from ..report.score_table import read_predictions
from ..report.scores import ScoredRows
from .held_out import extend_split_list, has_split_list
from .metadata import read_metadata, read_results
from .release import public_name, write_evidence
from .staging import PREDICTIONS_FILE, RANKER_FILE, SPLIT_LIST_FILE, read_marker, staged_export


def write_recalibrated(
    source: Path, output_dir: Path, calibration: Calibration, rows: ScoredRows, *, dataset: str, overwrite: bool
) -> dict[str, Any]:
    """Write the export in `source` with `calibration`, which was set on `rows`. `output_dir` may be `source`.

    The run's test predictions, if they are there, are measured at the new thresholds. Returns the new results.
    """
    metadata = replace(read_metadata(source), calibration=calibration)
    results = with_calibration(read_results(source) or describe(metadata.labels, None), calibration)
    results["recalibrated_on"] = public_name(dataset)
    copied, test = read_marker(source, RANKER_FILE)["files"], None
    if (source / PREDICTIONS_FILE).is_file():
        copied.append(PREDICTIONS_FILE)
        test = read_predictions(source / PREDICTIONS_FILE, metadata.labels)
        results |= measure(test, calibration, results.get("fprs", PAPER_FPRS))

    with staged_export(output_dir, RANKER_FILE, metadata.to_dict(), overwrite=overwrite) as staging:
        for name in copied:
            shutil.copyfile(source / name, staging / name)
        if has_split_list(source):
            extend_split_list(source / SPLIT_LIST_FILE, staging / SPLIT_LIST_FILE, rows)
        write_evidence(staging, metadata, results, test)
    if not has_split_list(source):  # one that is there belongs to the ranker that was just replaced
        (output_dir / SPLIT_LIST_FILE).unlink(missing_ok=True)
    return results
