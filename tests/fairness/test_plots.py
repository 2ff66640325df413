import io

import numpy as np
import pytest

from hf_cbamr.fairness import plot_group_roc, roc_gap


def test_the_height_above_the_diagonal_is_the_roc_gap():
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(3, size=3000), rng.integers(2, size=3000)
    scores = rng.normal(labels + groups * (labels == 0))
    figure = plot_group_roc(labels, scores, groups, cut_names=["low", "high"])
    assert [axes.get_title() for axes in figure.axes] == ["low", "high"]
    for cut, axes in enumerate(figure.axes):
        for among, line in zip(["negatives", "positives"], axes.lines[1:], strict=True):
            gap = roc_gap(labels, scores, groups, 0.25, among=among, cut=cut)
            assert np.interp(0.25, *line.get_data()) - 0.25 == pytest.approx(gap, abs=0.01)


def test_the_figure_says_what_it_leaves_out_and_takes_any_name():
    rng = np.random.default_rng(0)
    groups = [f"_${index}^^$" for index in range(12) for _ in range(60 if index < 9 else 4)]
    figure = plot_group_roc(np.arange(len(groups)) % 2, rng.random(len(groups)), groups)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert figure.legends[0].get_title().get_text() == "The 10 largest of 12 groups"
    assert figure.legends[0].get_texts()[0].get_text() == "_$0^^$ against the rest"
    assert figure.axes[0].texts[0].get_text() == "2 not drawn: under 20 rows"
    assert plot_group_roc([0, 1], [0, 1], [None, None]).axes[0].texts[0].get_text() == "Needs two groups"
