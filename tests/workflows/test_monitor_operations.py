"""The monitor in daily use: exports that look alike, subjects that return, damaged files and interrupted runs."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support.faults import after_each_full_disk, after_each_kill
from support.runs import quick_reports
from support.traffic import counts, rate_tests, score_ranker, visits, write_log

from hf_cbamr import workflows
from hf_cbamr.metrics.drift import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def rankers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rankers")
    with pytest.MonkeyPatch.context() as patch:
        quick_reports(patch)
        return {
            "rows": score_ranker(folder / "rows", visits(0, 1500)),
            "bands": score_ranker(folder / "bands", visits(0, 1500).round()),
            "subjects": score_ranker(folder / "subjects", visits(0, 400, 2)),
            "per subject": score_ranker(folder / "per subject", visits(0, 400, 2), decide_per="subject"),
        }


def budget_alarms(run):
    return [alarm for alarm in run["alarms"] if "over its budget" in alarm]


def edit_sheet(folder, labels):
    sheet = pd.read_csv(folder / "to_audit.csv", dtype=str).assign(label=labels)
    sheet.to_csv(folder / "to_audit.csv", index=False)
    return sheet


def test_a_rate_of_rows_stays_one_when_the_traffic_names_subjects(rankers, tmp_path):
    rows = visits(1, 1600, prevalence=0).assign(patient=np.arange(1600) // 4)
    assert not budget_alarms(workflows.monitor(rankers["rows"], rows, output_dir=tmp_path / "rows"))
    errors, subjects = counts(tmp_path / "rows")
    assert subjects == 400 and errors / subjects < 0.08
    run = workflows.monitor(rankers["subjects"], rows.assign(score=9.0), output_dir=tmp_path / "subjects")
    assert "400 errors in 400 audited subjects" in run["alarms"][-1]


def test_repeated_ids_in_calibration_promise_a_rate_of_subjects(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    known = visits(0, 400, 2)
    ranker = score_ranker(tmp_path / "ranker", known.assign(id=known["patient"]).drop(columns="patient"))
    rows = visits(1, 30, 2, prevalence=0).assign(score=[-1.0, 9.0] * 30)
    workflows.monitor(ranker, rows, output_dir=tmp_path / "watch")
    assert counts(tmp_path / "watch") == (30, 30)


def test_daily_tables_whose_ids_start_again_are_new_but_only_once(rankers, tmp_path):
    days = [visits(day, 400).round().assign(id=range(400)) for day in (1, 2, 3)]
    moved_on = pd.concat([days[2][200:], visits(4, 100).round().assign(id=range(400, 500))])
    tables = [*days, days[0].sort_values("score"), days[1].sample(60, random_state=0), moved_on]
    runs = [workflows.monitor(rankers["bands"], table, output_dir=tmp_path) for table in tables]
    assert [(run["rows"], run["audited"]) for run in runs] == [(rows, rows) for rows in (400, 400, 400, 0, 0, 100)]
    assert not any(run["alarms"] or "corrected" in str(run["notes"]) for run in runs)


@pytest.mark.parametrize("size", [15, 150])
def test_rounded_scores_without_ids_are_new_each_day(size, rankers, tmp_path):
    days = [visits(day, size)[["score"]].round(2) for day in range(1, 9)]
    runs = [workflows.monitor(rankers["rows"], table, output_dir=tmp_path) for table in days]
    assert [(run["rows"], run["alarms"]) for run in runs] == [(size, [])] * 8


def test_precise_scores_without_ids_are_known_in_a_window_that_moves(rankers, tmp_path):
    rows = visits(1, 90)[["score"]]
    runs = [workflows.monitor(rankers["rows"], part, output_dir=tmp_path) for part in (rows[:60], rows[30:])]
    assert [run["rows"] for run in runs] == [60, 30]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["table", "log"])
def test_a_fixed_fleet_is_tested_again(source, rankers, tmp_path):
    def week(number, shift):
        rows = visits(number, 100, prevalence=0).assign(patient=[f"camera {one}" for one in range(100)])
        rows["score"] += shift
        if source == "table":
            return workflows.monitor(rankers["rows"], rows, output_dir=tmp_path / "watch")
        log = write_log(tmp_path / "log.jsonl", rankers["rows"], rows)
        workflows.monitor(rankers["rows"], log, draw=100, output_dir=tmp_path / "watch")
        edit_sheet(tmp_path / "watch", "0")
        return workflows.monitor(rankers["rows"], log, output_dir=tmp_path / "watch")

    *calm, broken = [week(1, 0), week(2, 0), week(3, 2)]
    assert [(run["audited"], budget_alarms(run)) for run in calm] == [(100, [])] * 2
    assert "in 100 rows of round 3 of the audits" in broken["alarms"][-1]
    assert counts(tmp_path / "watch")[1] == 100


def test_subjects_that_always_err_do_not_add_up_by_returning(rankers, tmp_path):
    scores = np.where(np.arange(50) < 5, 9.0, -1.0)  # 10% of a small fleet, which a true 5% can well give
    for week in range(12):
        rows = visits(week, 50, prevalence=0).assign(patient=range(50), score=scores)
        assert not budget_alarms(workflows.monitor(rankers["rows"], rows, output_dir=tmp_path))


def test_labels_of_a_subject_that_was_graded_before_are_named_as_uncounted(rankers, tmp_path):
    first = visits(1, 20, 2)
    workflows.monitor(rankers["per subject"], first, output_dir=tmp_path)
    run = workflows.monitor(
        rankers["per subject"], visits(2, 20, 2).assign(patient=first["patient"]), output_dir=tmp_path
    )
    assert run["audited"] == 0 and run["notes"][0].startswith("40 labels were not counted")


@pytest.mark.parametrize(("size", "every", "is_alarm"), [(15, 100, False), (1, 1, True), (15, 5, True)])
def test_unreadable_inputs_are_judged_over_several_small_runs(size, every, is_alarm, rankers, tmp_path):
    rows = visits(1, 8 * size).drop(columns="label").astype({"score": str})
    rows.loc[::every, "score"] = "error"
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    alarms = [workflows.monitor(rankers["rows"], part, output_dir=tmp_path)["alarms"] for part in parts]
    assert ("unreadable" in str(alarms)) == is_alarm


def test_a_refused_label_names_its_row_and_leaves_nothing_behind(rankers, tmp_path):
    log = write_log(tmp_path / "log.jsonl", rankers["rows"], visits(1, 10))
    watch = tmp_path / "watch"
    workflows.monitor(rankers["rows"], log, draw=5, output_dir=watch)
    sheet = edit_sheet(watch, ["fien"] + ["0"] * 4)
    with pytest.raises(ValueError, match=sheet["id"][0]):
        workflows.monitor(rankers["rows"], log, output_dir=watch)
    sheet[1:].to_csv(watch / "to_audit.csv", index=False)
    (tmp_path / "topics.csv").write_text("id,label\nr1x1,billing\n")
    with pytest.raises(ValueError, match="topics"):
        workflows.monitor(rankers["rows"], log, audited=tmp_path / "topics.csv", output_dir=watch)
    assert workflows.monitor(rankers["rows"], log, output_dir=watch)["audited"] == 4


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.9999])
def test_a_gzip_that_is_cut_short_is_read_as_far_as_it_goes(kept, rankers, tmp_path):
    packed = gzip.compress(write_log(tmp_path / "whole", rankers["rows"], visits(1, 300)).read_bytes())
    cut = tmp_path / "log.jsonl.1.gz"
    cut.write_bytes(packed[: int(kept * len(packed))])
    run = workflows.monitor(rankers["rows"], cut, output_dir=tmp_path / "watch")
    assert run["rows"] == pytest.approx(300 * kept, abs=30) and "damaged" in run["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("after_each_fault", [after_each_kill, after_each_full_disk])
def test_after_a_fault_at_any_write_the_same_command_goes_on_and_raises_the_alarm(after_each_fault, rankers, tmp_path):
    ranker = rankers["rows"]
    log = write_log(tmp_path / "log.jsonl", ranker, visits(1, 10))
    start = tmp_path / "start"
    workflows.monitor(ranker, log, draw=5, output_dir=start)
    edit_sheet(start, "0")
    write_log(log, ranker, visits(2, 100).assign(score=9.0))
    returned = {}

    def command(folder):
        returned[folder] = workflows.monitor(ranker, log, draw=5, output_dir=folder)

    undisturbed = shutil.copytree(start, tmp_path / "undisturbed")
    command(undisturbed)
    assert "have changed" in returned[undisturbed]["alarms"][0]
    faults = 0
    for folder in after_each_fault(command, start, tmp_path / "faults"):
        faults += 1
        if folder not in returned:  # A failed clean-up does not stop a run.
            command(folder)
        assert returned[folder]["alarms"] == returned[undisturbed]["alarms"]
        assert rate_tests(folder) == rate_tests(undisturbed)
        assert (folder / "to_audit.csv").read_bytes() == (undisturbed / "to_audit.csv").read_bytes()
    assert faults > 10
    assert workflows.monitor(ranker, log, output_dir=undisturbed)["alarms"] == []


@pytest.mark.parametrize(("labels", "left"), [(["", "", "1"] + ["0"] * 7, 7), ([""] * 10, 10)])
def test_a_sheet_that_was_edited_before_there_was_a_store_erases_and_corrects(labels, left, rankers, tmp_path):
    """A sheet without any label has not been their source."""
    log = write_log(tmp_path / "log.jsonl", rankers["rows"], visits(1, 10))
    workflows.monitor(rankers["rows"], log, draw=10, output_dir=tmp_path / "new")
    sheet = edit_sheet(tmp_path / "new", "0")
    workflows.monitor(rankers["rows"], log, output_dir=tmp_path / "new")
    state = json.loads((tmp_path / "new/monitor.json").read_text())
    state |= {"format_version": 2, "waiting": [], "labelled": {key: row[:6] for key, row in state["labelled"].items()}}
    old = tmp_path / "old"
    old.mkdir()
    (old / "monitor.json").write_text(json.dumps(state))
    sheet[["id"]].assign(label=labels).to_csv(old / "to_audit.csv", index=False)
    for _ in range(2):
        workflows.monitor(rankers["rows"], log, output_dir=old)
        assert counts(old)[1] == left


@pytest.mark.parametrize("rows", [20, 800])
def test_equal_calibration_inputs_make_only_a_blank_one_unusual(rows):
    statistics = np.tile([128.3, 3.0, 0.0], (rows, 1))
    reference = Reference.of(statistics, statistics, floors=[(1, 1), (2, -1)])
    later = np.array([[128.3, 3.0, 0.0], [120.0, 2.5, 0.1], [128.3, 0.0, 0.0]])
    assert reference.is_unusual(later).tolist() == [False, False, True]
