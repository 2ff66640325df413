"""Results as a pandas table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..evidence.results import with_bounds
from ..metrics.calibration import cuts_in_use, rates_of

if TYPE_CHECKING:
    from ..evidence.results import Results


def results_frame(results: Results) -> pd.DataFrame:
    calibration, delivery, ranking, rows = results.calibration, results.delivery, results.ranking, {}
    for cut in np.flatnonzero(cuts_in_use(calibration)).tolist() if calibration else range(len(results.labels) - 1):
        row: dict[str, Any] = {"cut": cut}
        if delivery:
            row |= with_bounds("recall", delivery.recall[cut]) | {"cases": int(np.sum(delivery.confusion[cut + 1 :]))}
            for name, intervals in delivery.measures.items():
                row |= zip((name, f"{name}_low", f"{name}_high"), np.array(intervals[cut], dtype=float), strict=True)
        if top := results.top_labels:
            row |= {"flagged": top.flagged[cut], "right": top.right[cut], "wrong": top.wrong[cut]}
        if calibration:
            row |= {"fpr": rates_of(calibration)[cut], "certified": bool(calibration.certified[cut])}
            row["threshold"] = calibration.thresholds[cut]
        if ranking:
            row |= {f"tpr@{fpr:g}": ranking.tpr(fpr, cut).estimate for fpr in ranking.fprs}
        rows[results.labels[cut + 1]] = row
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("grade")
