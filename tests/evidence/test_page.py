import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from datasets import Dataset
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support
from support.rankers import random_rows

from hf_cbamr import calibrate
from hf_cbamr.evidence.measure import measure
from hf_cbamr.report.page import write_report
from hf_cbamr.report.plots import plot_roc


class Page(HTMLParser):
    def __init__(self, rows, path, calibration=None, **options):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        write_report(
            path / "report.html", measure(rows, calibration, num_resamples=10), rows, **{"title": "t", **options}
        )
        self.feed((path / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_is_escaped_and_nothing_is_fetched(tmp_path):
    odd = '<script>alert("$\\x$ 重")</script>'
    rows = random_rows(120, label_names=[odd, "b"], ids=[odd] * 120, groups={odd: [odd, odd, "b"] * 40})
    rows = replace(rows, inputs=Dataset.from_dict({"text": [odd] * 120}))
    page = Page(rows, tmp_path, title=odd, thumbnails=True)
    assert "script" not in page.tags and "q" in page.tags and page.text.count(odd) > 20
    assert [source[:18] for source in page.sources] == ["data:image/svg+xml"] * 3
    assert "Intra-group" in page.text and "not calibrated" in page.text


@pytest.mark.slow
def test_inputs_and_ids_are_shown_only_when_asked_for(tmp_path):
    rows = random_rows(60, label_names="ab")
    rows = replace(rows, inputs=Dataset.from_dict({"text": ["private words"] * 60}))
    calibration = calibrate(rows.labels, rows.cut_scores, 0.3)
    assert not re.search(r"private words|row-\d", Page(rows, tmp_path, calibration).text)
    order = np.argsort(rows.cut_scores[:, 0])
    misses, alarms = order[rows.labels[order] == 1][:6], order[rows.labels[order] == 0][::-1][:6]
    shown = Page(rows, tmp_path, calibration, thumbnails=True).text
    assert re.findall(r"row-(\d+)", shown) == [*map(str, [*misses, *alarms])] and "private words" in shown


@pytest.mark.slow
def test_the_first_screen_has_the_promise_one_recall_and_a_picture(tmp_path):
    rows = random_rows(groups={"site": ["a", "b"] * 300})
    Page(rows, tmp_path, calibrate(rows.labels, rows.cut_scores, 0.05))
    page = (tmp_path / "report.html").read_text()
    order = ["Certified: with 95%", "<table", "<img", "True class against action", "Sensitivity and predictive"]
    order += ["Recall against the budget", "Where the rows went", "by site", "Worst misses", "TPR at fixed FPR"]
    assert sorted(order, key=page.index) == order and page[: page.index("<img")].count("<table") == 1


def test_the_measures_are_scikit_learns_and_their_bounds_the_exact_binomial_ones():
    old, rows = random_rows(seed=1), random_rows()
    results = measure(rows, calibration := calibrate(old.labels, old.cut_scores, 0.1), num_resamples=3)
    frame, grades = results.to_frame(), calibration.grades(rows.cut_scores)
    for cut, (grade, row) in enumerate(frame.iterrows()):
        (npv, ppv), (specificity, recall), _, (_, cases) = precision_recall_fscore_support(
            rows.labels > cut, grades > cut
        )
        assert row[["recall", "specificity", "ppv", "npv"]].tolist() == pytest.approx([recall, specificity, ppv, npv])
        bounds = stats.binomtest(round(recall * cases), cases).proportion_ci()
        assert (row["recall_low"], row["recall_high"]) == pytest.approx(bounds) and grade == rows.label_names[cut + 1]
    assert np.array(results.delivery.actions)[:, 2].tolist() == np.bincount(rows.labels[grades > 0]).tolist()
    assert results.plot()._repr_png_().startswith(b"\x89PNG") and "<script" not in results._repr_html_()


def test_a_share_of_reviews_buys_the_misses_at_the_top_of_the_unflagged_rows():
    rows = random_rows(1000, label_names="ab")
    calibration = calibrate(rows.labels, rows.cut_scores, 0.05)
    unflagged = sorted(
        np.flatnonzero(calibration.grades(rows.cut_scores) == 0), key=lambda row: -rows.cut_scores[row, 0]
    )
    tried = measure(rows, calibration, num_resamples=3).delivery.by_review
    expected = [rows.labels[unflagged[int(1000 * one["review"]) :]].sum() / 500 for one in tried]
    assert [one["missed"][0] for one in tried] == pytest.approx(expected) and len(tried) == 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["one class", "equal scores", "no lowest class", "many classes"])
def test_awkward_rows_still_give_a_page(case, tmp_path):
    rows = random_rows(90, label_names=[*map(str, range(30 if case == "many classes" else 3))])
    changes = {
        "one class": {"labels": rows.labels * 0, "groups": {"site": ["a"] * 90}},
        "equal scores": {"cut_scores": rows.cut_scores * 0},
        "no lowest class": {"labels": np.maximum(rows.labels, 1)},
    }
    rows = replace(rows, **changes.get(case, {}))
    page = Page(
        rows,
        tmp_path,
        calibrate(rows.labels, rows.cut_scores, 0.01, num_classes=len(rows.label_names), allow_uncertified=True),
    )
    assert "Not certified" in page.text and not re.search(r"\b(nan|None|inf)\b", page.text)


def test_the_roc_plot_marks_the_point_that_the_threshold_reaches():
    scores = np.array([[1.0], [2], [3], [4], [2.5], [3.5], [5], [6]])
    rows = replace(random_rows(8, label_names="ab"), labels=np.repeat([0, 1], 4), cut_scores=scores)
    [axes] = plot_roc(rows, scores > 3, np.array([0.25])).axes
    assert axes.get_xscale() == "log" and axes.lines[-1].get_xydata().tolist() == [[0.25, 0.75]]
