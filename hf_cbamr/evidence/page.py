"""The report: one HTML page with no scripts and no links to other files."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from ..data.describe import cut_names
from ..fairness import plot_group_roc
from ..metrics.calibration import is_certified, rates_of
from ..metrics.operating_point import mean_over_cuts
from . import tables
from .guarantee import assumptions
from .listing import data_url, preview, render, write_listing
from .plots import MAX_PANELS, plot_roc, plot_scores, shown_cuts
from .results import Results
from .scored_rows import ScoredRows
from .summary import sentences

_NEGATIVES_SHOWN = 8


def write_report(
    path: Path,
    results: Results,
    rows: ScoredRows | None,
    *,
    title: str,
    baseline: ScoredRows | None = None,
    thumbnails: bool = False,
) -> None:
    """Write the page for `results`, which were measured on `rows`. `thumbnails` embeds the images or texts shown."""
    if rows is None:
        return write_listing(path, title, [tables.headline(results), *sentences(results)], is_alarm=False)
    assert results.ranking and results.outcome
    calibration, thresholds, fpr = results.calibration, results.outcome.thresholds, results.outcome.target_fpr
    names = cut_names(rows.label_names)
    flags = calibration.flags(rows.cut_scores) if calibration else rows.cut_scores > thresholds
    rates = rates_of(calibration) if calibration else np.full(len(names), fpr)
    on = np.flatnonzero(~np.isnan(rates)).tolist()
    page = render(
        "page.html.jinja",
        title=title,
        max_panels=MAX_PANELS,
        results=results,
        ceiling=_mean([results.ranking.tpr(rates[cut], cut).estimate for cut in on]),
        recall=results.delivery and _mean([results.delivery.recall[cut].estimate for cut in on]),
        guarantee=tables.headline(results),
        certified=is_certified(calibration) and not tables.cuts_over_budget(results),
        assumptions=assumptions(calibration),
        sentences=sentences(results),
        tables=tables.summary_tables(results),
        roc=_embed_figure(plot_roc(rows, flags, rates, baseline)),
        scores=_embed_figure(plot_scores(rows, thresholds)),
        cuts=[
            {"index": cut, "name": names[cut], "negatives": _highest_negatives(rows, cut, flags[:, cut], thumbnails)}
            for cut in shown_cuts(len(names))
            if cut in on
        ],
        groups=[
            {"column": column, "tables": own, "roc": _group_roc(rows, column)}
            for column, own in tables.group_tables(results).items()
        ],
    )
    path.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")


def _mean(values: list[float]) -> float | None:
    return None if np.isnan(mean := mean_over_cuts(np.array(values))) else float(mean)


def _embed_figure(figure: Figure) -> str:
    content = io.BytesIO()
    # The browser draws the text, so labels show in scripts that matplotlib's own font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hf-cbamr"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(content, format="svg", metadata={"Date": None})
    # XML has no way to write these characters.
    return data_url(io.BytesIO(re.sub(rb"[\0-\x08\x0b\x0c\x0e-\x1f]", b" ", content.getvalue())), "svg+xml")


def _group_roc(rows: ScoredRows, column: str) -> str | None:
    names = cut_names(rows.label_names)
    if len(names) > MAX_PANELS:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y_score has")  # the highest class is absent
        return _embed_figure(plot_group_roc(rows.labels, rows.cut_scores, rows.groups[column], cut_names=names))


def _highest_negatives(rows: ScoredRows, cut: int, flags: np.ndarray, thumbnails: bool) -> list[dict[str, Any]]:
    negatives, scores = np.flatnonzero(rows.labels <= cut), rows.cut_scores[:, cut]
    highest = negatives[np.argsort(-scores[negatives], kind="stable")[:_NEGATIVES_SHOWN]]
    return [
        {
            "id": rows.ids[row],
            "label": rows.label_names[rows.labels[row]],
            "score": scores[row],
            "flagged": flags[row],
            **(preview(rows.inputs, row) if thumbnails and rows.inputs else {}),
        }
        for row in highest.tolist()
    ]
