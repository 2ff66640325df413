"""Later commands keep what the user asked for, and never what the package fell back to."""

import itertools

import numpy as np
import pandas as pd
import pytest

from hf_cbamr import Ranker, workflows
from hf_cbamr.metrics import Calibration

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = ["none", "mild", "severe"]
AMPLE = (900, 300, 300)


def table(sizes):
    ranks = np.repeat(range(3), sizes)
    scores = np.random.default_rng(len(ranks)).normal(4 * ranks)
    return pd.DataFrame({"label": np.array(LABELS)[ranks], "score": scores, "site": np.resize(["a", "b"], len(ranks))})


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    """Calibrates on a table of these class sizes, from the saved result of the call before."""
    monkeypatch.setattr("hf_cbamr.workflows.calibration.write_rows", lambda *_, **__: None)
    folders, numbers = [], itertools.count()

    def step(sizes, **options):
        folder = tmp_path / str(next(numbers))
        if folders:
            workflows.calibrate(folders[-1], table(sizes), output_dir=folder, **options)
        else:
            workflows.calibrate(table(sizes), labels=LABELS, output_dir=folder, **options)
        folders.append(folder)
        return Ranker.from_pretrained(folder)

    return step


def test_a_rate_that_rose_for_lack_of_rows_comes_back(calibrate):
    assert min(calibrate((10, 10, 10)).calibration.fpr) > 0.1
    assert calibrate(AMPLE).calibration.fpr == 0.01
    assert min(calibrate((50, 50, 10)).calibration.fpr) > 0.01


@pytest.mark.parametrize("first", [{"sizes": AMPLE}, {"sizes": (20, 20, 20), "allow_uncertified": True}])
def test_a_named_rate_never_rises(calibrate, first):
    calibrate(fpr=0.01, **first)
    with pytest.raises(ValueError, match="too few independent"):
        calibrate((50, 50, 10))


@pytest.mark.parametrize("fpr", [None, 0.05, [0.05, 0.02]])
def test_a_cut_that_was_given_up_comes_back_with_its_rate(calibrate, fpr):
    first = calibrate(AMPLE, fpr=fpr).calibration
    assert calibrate((600, 0, 0)).calibration.certified.tolist() == [True, False]
    assert calibrate(AMPLE).calibration.to_dict() == first.to_dict()


def test_what_the_user_switched_off_or_on_stays_so(calibrate):
    calibrate(AMPLE, cuts="severe", fnr=0.1, confidence=0.99, grading="chained")
    calibrate((20, 20, 60))
    kept = calibrate(AMPLE).calibration
    assert (kept.fpr, kept.misses.fpr, kept.confidence, kept.grading) == ((None, 0.01), (0.1, None), 0.99, "chained")
    assert calibrate(AMPLE, fpr=0.03, fnr=0).calibration.fpr == (None, 0.03)


def test_the_certified_groups_are_not_swapped_for_another_column(calibrate):
    calibrate(AMPLE, fpr=0.05, group_columns="site", certify_each="site")
    with pytest.raises(ValueError, match="certified in each site"):
        calibrate(AMPLE, group_columns="score")
    assert calibrate(AMPLE).manifest.group_column == "site"


@pytest.mark.parametrize(("reverse", "sizes"), [(False, (0, 600, 300)), (True, (0, 0, 600)), (True, (300, 600, 0))])
def test_no_case_passes_for_lack_of_a_cut(calibrate, reverse, sizes):
    calibrate(AMPLE, reverse=reverse)
    ranker = calibrate(sizes)
    predictions = ranker.predict(table((100, 100, 100)))
    assert {(one["action"], one["review"]) for one in predictions} == {("review", True), ("flag", False)}
    assert "would pass go to review" in repr(ranker)
    assert Calibration.from_dict(ranker.calibration.to_dict()).asked == (0.01, False)
    assert calibrate(AMPLE).predict(pd.DataFrame({"score": [-1.0]}))[0]["action"] == "pass"


def test_a_cut_that_the_user_left_out_withholds_no_pass(calibrate):
    assert calibrate((0, 600, 300), cuts="severe").predict(pd.DataFrame({"score": [4.0]}))[0]["action"] == "pass"
