"""The monitor tests every promise of a ranker, whatever the order and the form of its labels."""

import json

import numpy as np
import pandas as pd
import pytest
from support.runs import quick_reports

from hf_cbamr import workflows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    quick_reports(monkeypatch)
    monkeypatch.chdir(tmp_path)


def rows_from(seed, size=3000):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=size)
    names = {"id": [f"{seed}:{row}" for row in range(size)], "label": np.array(["ok", "bad"])[labels]}
    return pd.DataFrame(names | {"score": rng.normal(3 * labels), "site": rng.choice(["A", "B"], size, p=[0.9, 0.1])})


def ranker_for(rows=None, **options):
    rows = rows_from(0) if rows is None else rows
    return workflows.calibrate(rows, labels=["ok", "bad"], fpr=0.05, output_dir="ranker", **options).ranker


def broken(ranker, rows, folder="watch"):
    return [alarm for alarm in workflows.monitor(ranker, rows, output_dir=folder)["alarms"] if "budget" in alarm]


@pytest.mark.slow
def test_a_group_that_is_over_its_budget_is_named():
    ranker, rows = ranker_for(group_columns="site", certify_each="site"), rows_from(1)
    assert broken(ranker, rows, "healthy") == []
    [alarm] = broken(ranker, rows.assign(score=rows["score"] + 1.2 * (rows["site"] == "B")))
    assert "cut 0 in b" in alarm


def test_misses_are_tested_too():
    rows = rows_from(1)
    [alarm] = broken(ranker_for(fnr=0.05), rows.assign(score=rows["score"] - 1.0))
    assert "miss rate" in alarm


@pytest.mark.slow
def test_a_corrected_label_counts_in_place_of_the_first():
    ranker, rows = ranker_for(), rows_from(1)
    assert broken(ranker, rows.assign(label="ok")) and broken(ranker, rows) == []


@pytest.mark.slow
def test_a_log_in_which_few_records_have_a_label(tmp_path):
    records = rows_from(1, 40_000).to_dict("records")
    lines = [{k: v for k, v in row.items() if k != "label" or number > 39_900} for number, row in enumerate(records)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = workflows.monitor(ranker_for(), "log.jsonl", output_dir="watch")
    assert (run["rows"], run["audited"]) == (40_000, 99)


@pytest.mark.parametrize("reverse", [False, True])
def test_labels_are_found_and_read_as_evaluate_does(reverse):
    ranker, rows = ranker_for(reverse=reverse), rows_from(1)
    numbered = rows.assign(label=(rows["label"] == "bad") * 1).rename(columns={"label": "Grade"})
    run = workflows.monitor(ranker, numbered, output_dir="watch")
    assert run["audited"] == 3000 and not any("budget" in alarm for alarm in run["alarms"])


@pytest.mark.slow
def test_a_predictions_grade_is_no_label():
    workflows.predict(ranker := ranker_for(), rows := rows_from(1), output="grades.csv")
    log = pd.read_csv("grades.csv").assign(score=rows["score"])
    assert workflows.monitor(ranker, log, output_dir="watch")["audited"] == 0


def test_unreadable_inputs_are_an_alarm():
    [alarm] = workflows.monitor(ranker_for(), rows_from(1, 50).assign(score="error"), output_dir="watch")["alarms"]
    assert "50 inputs are unreadable" in alarm


@pytest.mark.slow
def test_the_order_of_the_rows_changes_nothing(tmp_path):
    ranker = ranker_for(rows_from(0).assign(patient=np.arange(3000) // 5), rate_per="row")
    rows = rows_from(1).assign(patient=np.arange(3000) // 5)
    for folder, ordered in (("a", rows), ("b", rows.sort_values("score", ascending=False))):
        assert broken(ranker, ordered, folder) == []
    first, second = (json.loads((tmp_path / folder / "monitor.json").read_text())["tests"] for folder in "ab")
    assert first == second
