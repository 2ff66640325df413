"""The report's figures. They bypass pyplot, so they need no display and leave its state alone."""

import math
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, PercentFormatter

from ..data.describe import cut_names
from ..metrics.auc import roc_points
from .guarantee import percent
from .scored_rows import ScoredRows

BLUE, ORANGE, GREY, INK = "#2563eb", "#ea580c", "#94a3b8", "#334155"
MAX_PANELS = 12


def shown_cuts(num_cuts: int) -> list[int]:
    """All cuts, or an even spread of them where there are too many to draw."""
    return np.linspace(0, num_cuts - 1, min(num_cuts, MAX_PANELS)).round().astype(int).tolist()


def plot_roc(rows: ScoredRows, flags: np.ndarray, rates: np.ndarray, baseline: ScoredRows | None = None) -> Figure:
    """The ROC curve of each cut on a logarithmic FPR axis, with the budget and the point that its flags reach."""
    figure = _new_figure()
    fpr = np.nanmin(rates, initial=0.1)
    left = min(fpr / 4, max(0.5 / len(rows.labels), fpr / 100))
    for cut, axes in _panels(figure, rows, "False positive rate", "True positive rate"):
        axes.set(xscale="log", xlim=(left, 1), ylim=(-0.02, 1.02))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: percent(rate)))
        axes.xaxis.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        for name, model, color in (("Baseline", baseline, GREY), ("Model", rows, BLUE)):
            if model is not None:
                false_rates, true_rates = roc_points(*model.sides(cut))
                # Steps, because no threshold reaches a point between two others. FPR 0 sits on the left edge.
                axes.step(np.maximum(false_rates, left), true_rates, where="post", color=color, label=name)
        if np.isnan(rates[cut]):
            continue
        axes.axvspan(left, rates[cut], color=BLUE, alpha=0.07, linewidth=0, label="FPR budget")
        reached = max(flags[rows.labels <= cut, cut].mean(), left), flags[rows.labels > cut, cut].mean()
        axes.plot(*reached, "o", color=ORANGE, markeredgecolor="white", markersize=8, clip_on=False, label="Threshold")
    return figure


def plot_scores(rows: ScoredRows, thresholds: np.ndarray) -> Figure:
    """Histograms of each cut's negatives and positives. Counts are logarithmic, since the tail sets the threshold."""
    figure = _new_figure()
    for cut, axes in _panels(figure, rows, "Score", "Rows"):
        low, high = rows.cut_scores[:, cut].min(), rows.cut_scores[:, cut].max()
        spare = 0 if high - low > 1e-9 * max(abs(low), abs(high)) else 0.5  # too close for 40 distinct edges
        edges = np.linspace(low - spare, high + spare, 41)
        negatives, positives = (np.histogram(scores, edges)[0] for scores in rows.sides(cut))
        axes.stairs(positives, edges, fill=True, color=BLUE, alpha=0.4, label="Positives")
        axes.stairs(negatives, edges, fill=True, facecolor=f"{GREY}70", edgecolor=INK, linewidth=1, label="Negatives")
        axes.locator_params(axis="x", nbins=5)
        axes.set_yscale("log")
        axes.set_ylim(0.7, max(axes.get_ylim()[1], 12))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{count:,.0f}"))
        axes.yaxis.minorticks_off()
        if math.isfinite(thresholds[cut]):
            axes.axvline(thresholds[cut], color=ORANGE, label="Threshold")
    return figure


def _new_figure() -> Figure:
    return Figure(layout=ConstrainedLayoutEngine(hspace=0.08))


def _panels(figure: Figure, rows: ScoredRows, xlabel: str, ylabel: str) -> Iterator[tuple[int, Axes]]:
    """Yield a panel for each cut that has both sides, then add one legend for all."""
    names: Sequence[str] = cut_names(rows.label_names)
    cuts = shown_cuts(len(names))
    columns = 2 if len(cuts) == 4 else min(len(cuts), 3)
    lines = math.ceil(len(cuts) / columns)
    figure.set_size_inches(10 if columns > 1 else 6, (2.7 if columns == 3 else 3.4) * lines + 0.4)
    legend: dict[str, Artist] = {}
    for position, cut in enumerate(cuts):
        axes = figure.add_subplot(lines, columns, position + 1)
        axes.set_title(textwrap.fill(f"Cut {cut}: {names[cut]}", 38, max_lines=2), fontsize=10, parse_math=False)
        if not all(map(len, rows.sides(cut))):
            axes.text(0.5, 0.5, "Needs both negatives and positives", ha="center", color=GREY)
            axes.set_axis_off()
            continue
        axes.set_xlabel(xlabel if position >= len(cuts) - columns else "", fontsize=9)
        axes.set_ylabel(ylabel if position % columns == 0 else "", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["bottom", "left"]].set_color(GREY)
        axes.tick_params(labelsize=8, color=GREY)
        axes.grid(color=GREY, alpha=0.2)
        axes.set_axisbelow(True)
        yield cut, axes
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    if legend:
        figure.legend(handles=list(legend.values()), loc="outside upper center", ncols=4, frameon=False, fontsize=9)
