"""Years of daily runs. benchmarks/monitor_year.py runs more of them, for the figures in the docs."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture
def year(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("monitor_year")
    monkeypatch.setattr(module, "AUDITED_A_DAY", 2)
    monkeypatch.setattr(module, "CALIBRATION_SUBJECTS", 500)
    return module


@pytest.mark.parametrize("name", ["Independent rows", "Subjects of 1 to 5 rows", "Decisions per subject"])
def test_few_years_see_an_alarm_from_labels_unless_the_rate_is_broken(name, year):
    traffic = year.TRAFFIC[name]
    rng = np.random.default_rng(0)
    kept = year.threshold_at(year.RATE, traffic, rng)
    alarms = sum(year.has_alarm_from_labels(traffic, kept, rng) for _ in range(60))
    assert stats.binomtest(alarms, 60, 0.05, alternative="greater").pvalue > 0.05
    broken = year.threshold_at(2.5 * year.RATE, traffic, rng)
    assert all(year.has_alarm_from_labels(traffic, broken, rng) for _ in range(5))


def test_rows_that_share_their_subject_seldom_look_like_a_change(year):
    rng = np.random.default_rng(0)
    traffic = year.TRAFFIC["Subjects whose rows are all alike"]
    assert sum(year.alarms_from_inputs(traffic, rng) for _ in range(4)) <= 4
