"""The ROC curve of one group against another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..metrics.auc import roc_points
from .comparisons import CELLS_AMONG, MIN_ROWS, Comparison, GroupedScores, compared_groups

_MAX_GROUPS = 10  # The length of matplotlib's colour cycle.
_LINE_STYLES: dict[str, Any] = {"negatives": "-", "positives": "--"}


def plot_group_roc(
    y_true: Any, y_score: Any, groups: Any, *, group: Any = None, cut_names: Sequence[str] | None = None
) -> Figure:
    """Plot, for each cut, the share of a group that is flagged against that share of its reference.

    Negatives and positives get a curve each. A score that is fair at every threshold follows the diagonal, and the
    height above it is `roc_gap`. The figure says what it leaves out.

    Args:
        y_true: Class indices in rank order, shape (N,).
        y_score: Scores, shape (N,) or (N, M-1).
        groups: One group per row, or None or NaN where it is unknown.
        group: The one group to draw. By default the ten largest are drawn.
        cut_names: The title of each cut's panel.

    Returns:
        A matplotlib figure with a panel for each cut.

    Examples:
        >>> labels = np.tile([0, 1], 50)
        >>> scores = np.random.default_rng(0).normal(loc=labels)
        >>> figure = plot_group_roc(labels, scores, np.repeat(["a", "b"], 50), cut_names=["healthy | ill"])
        >>> figure.axes[0].get_title()
        'healthy | ill'
    """
    num_classes = None if cut_names is None else len(cut_names) + 1
    data = GroupedScores(y_true, y_score, groups, num_classes)
    if cut_names is None:
        cut_names = [f"Cut {cut}" for cut in range(data.num_cuts)]
    compared = compared_groups(len(data.names)) if group is None else [data.code_of(group)]
    largest_first = sorted(compared, key=lambda code: np.count_nonzero(data.codes == code), reverse=True)
    drawn = sorted(largest_first[:_MAX_GROUPS])
    columns = min(data.num_cuts, 3)
    rows = math.ceil(data.num_cuts / columns)
    figure = Figure(figsize=(3.4 * columns + 2.6, 3.4 * rows + 0.4), layout="constrained")
    for cut, name in enumerate(cut_names):
        axes = figure.add_subplot(rows, columns, cut + 1)
        axes.set_title(name, parse_math=False)
        _draw_cut(axes, [data.compare(cut, code) for code in drawn])

    title = f"The {len(drawn)} largest of {len(compared)} groups" if len(drawn) < len(compared) else None
    _add_legend(figure, [data.compare(0, code) for code in drawn], title)
    return figure


def _add_legend(figure: Figure, comparisons: list[Comparison], title: str | None) -> None:
    handles = [Line2D([], [], color=f"C{index}") for index in range(len(comparisons))]
    handles += [Line2D([], [], color="black", linestyle=style) for style in _LINE_STYLES.values()]
    labels = [f"{comparison.group} against {comparison.reference}" for comparison in comparisons]
    legend = figure.legend(handles, [*labels, *_LINE_STYLES], loc="outside right upper", title=title, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)  # Groups such as "$10-$20" are not formulas.


def _draw_cut(axes: Axes, comparisons: list[Comparison]) -> None:
    axes.plot([0, 1], [0, 1], color="0.75", linewidth=0.8)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Share of the reference flagged", ylabel="Share of the group flagged")
    left_out = 0
    for index, comparison in enumerate(comparisons):
        for among, cells in CELLS_AMONG.items():
            reference, group = (comparison.cells[cell].to_array() for cell in cells)
            if min(len(reference), len(group)) < MIN_ROWS:
                left_out += 1
                continue
            axes.plot(*roc_points(reference, group), color=f"C{index}", linestyle=_LINE_STYLES[among], linewidth=1.2)
    if left_out or not comparisons:
        note = f"{left_out} not drawn: under {MIN_ROWS} rows" if comparisons else "Needs two groups"
        axes.text(0.98, 0.02, note, ha="right", fontsize="small", transform=axes.transAxes)
