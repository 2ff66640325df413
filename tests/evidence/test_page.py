import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from datasets import Dataset
from support.rankers import random_rows

from hf_cbamr import calibrate
from hf_cbamr.evidence.measure import measure
from hf_cbamr.evidence.page import write_report
from hf_cbamr.evidence.plots import plot_roc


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
    assert "Intra-group" in page.text and "Not calibrated" in page.text


def test_the_highest_negatives_are_listed_without_their_content(tmp_path):
    rows = replace(random_rows(60), inputs=Dataset.from_dict({"text": ["private words"] * 60}))
    page = Page(rows, tmp_path)
    by_score = [
        sorted(np.flatnonzero(rows.labels <= cut), key=lambda row: -rows.cut_scores[row, cut]) for cut in (0, 1)
    ]
    assert re.findall(r"row-(\d+)", page.text) == [str(row) for cut in by_score for row in cut[:8]]
    assert "private words" not in page.text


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
