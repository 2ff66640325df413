"""What format 4 stored opens in every later release. Never edit the files in format_4/."""

import numpy as np
import pandas as pd
import pytest
from support.stored import FORMAT_3

from hf_cbamr import Ranker, workflows

# Calibrated without a named rate, on 100 rows each of mild and severe, and none of the lowest class.
SCORES = FORMAT_3.with_name("format_4") / "scores"


def test_a_cut_that_was_given_up_still_withholds_passes():
    results = Ranker.from_pretrained(SCORES).predict(pd.DataFrame({"score": [99.0, 99.5]}))
    assert [(one["action"], one["grade_label"]) for one in results] == [("review", "none"), ("flag", "severe")]


@pytest.mark.parametrize("folder", [SCORES, FORMAT_3 / "scores"])
def test_the_next_calibration_has_the_users_budget(folder, tmp_path):
    labels = Ranker.from_pretrained(folder).labels
    table = pd.DataFrame({"label": np.repeat(labels, 500), "score": np.arange(500 * len(labels))})
    calibration = workflows.calibrate(folder, table, output_dir=tmp_path / "new").calibration
    assert calibration.fpr == 0.01 and calibration.certified.all()
