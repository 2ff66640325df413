"""The report: one HTML page with no scripts and no links to other files."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from .. import __version__
from ..data.describe import cut_names
from ..data.images import open_image
from ..fairness import plot_group_roc
from . import tables
from .guarantee import ASSUMPTIONS, is_certified, percent
from .plots import MAX_PANELS, plot_roc, plot_scores, shown_cuts
from .results import Results
from .scored_rows import ScoredRows

_NEGATIVES_SHOWN = 8
_THUMBNAIL_SIZE = 160


def write_report(
    path: Path,
    results: Results,
    rows: ScoredRows,
    *,
    title: str,
    baseline: ScoredRows | None = None,
    thumbnails: bool = False,
) -> None:
    """Write the page for `results`, which were measured on `rows`. `thumbnails` embeds the images or texts shown."""
    assert results.ranking and results.outcome
    calibration, thresholds, fpr = results.calibration, results.outcome.thresholds, results.outcome.target_fpr
    names = cut_names(rows.label_names)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["percent"] = percent
    page = environment.get_template("page.html.jinja").render(
        title=title,
        version=__version__,
        results=results,
        ceiling=None if np.isnan(ceiling := results.ranking.tpr(fpr)).any() else ceiling,
        guarantee=tables.headline(results),
        certified=is_certified(calibration) and not tables.cuts_over_budget(results),
        assumptions=ASSUMPTIONS if calibration and calibration.confidence else (),
        tables=tables.summary_tables(results),
        over_budget=tables.OVER_BUDGET,
        roc=_embed_figure(plot_roc(rows, thresholds, fpr, baseline)),
        scores=_embed_figure(plot_scores(rows, thresholds)),
        cuts=[
            {"index": cut, "name": names[cut], "negatives": _highest_negatives(rows, cut, thresholds[cut], thumbnails)}
            for cut in shown_cuts(len(names))
        ],
        groups=[
            {"column": column, "tables": own, "roc": _group_roc(rows, column)}
            for column, own in tables.group_tables(results).items()
        ],
    )
    path.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")


def _data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _embed_figure(figure: Figure) -> str:
    content = io.BytesIO()
    # The browser draws the text, so labels show in scripts that matplotlib's own font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "hf-cbamr"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(content, format="svg", metadata={"Date": None})
    return _data_url(content, "svg+xml")


def _group_roc(rows: ScoredRows, column: str) -> str | None:
    names = cut_names(rows.label_names)
    if len(names) > MAX_PANELS:
        return None
    return _embed_figure(plot_group_roc(rows.labels, rows.cut_scores, rows.groups[column], cut_names=names))


def _highest_negatives(rows: ScoredRows, cut: int, threshold: float, thumbnails: bool) -> list[dict[str, Any]]:
    negatives, scores = np.flatnonzero(rows.labels <= cut), rows.cut_scores[:, cut]
    highest = negatives[np.argsort(-scores[negatives], kind="stable")[:_NEGATIVES_SHOWN]]
    return [
        {
            "id": rows.ids[row],
            "label": rows.label_names[rows.labels[row]],
            "score": scores[row],
            "flagged": scores[row] > threshold,
            **(_preview(rows, row) if thumbnails else {}),
        }
        for row in highest.tolist()
    ]


def _preview(rows: ScoredRows, row: int) -> dict[str, str]:
    if rows.inputs is None:
        return {}
    [record] = rows.inputs.with_format("arrow")[row].to_pylist()
    if "text" in record:
        return {"text": record["text"]}
    image, content = open_image(record["image"], _THUMBNAIL_SIZE), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.save(content, "JPEG", quality=85, comment=b"")
    return {"image": _data_url(content, "jpeg")}
