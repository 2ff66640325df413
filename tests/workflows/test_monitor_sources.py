"""One folder watches a log, tables and folders, and its sheet stays a view of the labels that count."""

import shutil

import pandas as pd
import pytest
from support.rankers import tiny_ranker
from support.runs import quick_reports
from support.tiny import write_photos
from support.traffic import counts, score_ranker, visits, write_log

from hf_cbamr import workflows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        quick_reports(patch)
        return score_ranker(tmp_path_factory.mktemp("rankers") / "rows", visits(0, 600))


def watch(ranker, source, folder, **options):
    run = workflows.monitor(ranker, source, output_dir=folder / "watch", **options)
    return run["rows"], run["audited"]


def open_sheet(folder):
    return pd.read_csv(folder / "watch/to_audit.csv", dtype=str, keep_default_na=False)


def save_sheet(folder, sheet, rows, label, name="to_audit.csv"):
    sheet.loc[rows, "label"] = label
    sheet.to_csv(folder / "watch" / name, index=False)


@pytest.mark.parametrize("source", ["log", "table"])
def test_each_run_shows_the_labels_that_count_so_that_they_can_be_erased(source, ranker, tmp_path):
    log = write_log(tmp_path / "log.jsonl", ranker, visits(1, 20))
    watch(ranker, log, tmp_path, draw=10)
    later = log if source == "log" else visits(2, 5).drop(columns="label")
    save_sheet(tmp_path, open_sheet(tmp_path), range(10), "0", "to_audit_ann.csv")
    assert watch(ranker, later, tmp_path)[1] == 10
    assert open_sheet(tmp_path)["label"].tolist() == ["0"] * 10
    save_sheet(tmp_path, open_sheet(tmp_path), range(10), "")
    watch(ranker, later, tmp_path)
    assert counts(tmp_path / "watch") == (0, 0)


def test_two_people_who_save_in_turn_keep_all_labels(ranker, tmp_path):
    log = write_log(tmp_path / "log.jsonl", ranker, visits(1, 20))
    watch(ranker, log, tmp_path, draw=10)
    save_sheet(tmp_path, open_sheet(tmp_path), range(3), "0")
    watch(ranker, log, tmp_path)
    for sheet, rows in [(open_sheet(tmp_path), [3, 4]), (open_sheet(tmp_path), [5, 6])]:
        save_sheet(tmp_path, sheet, rows, "0")
        watch(ranker, log, tmp_path)
    assert counts(tmp_path / "watch")[1] == 7


@pytest.mark.parametrize("rows_each", [1, 2])
def test_a_logs_rows_and_labels_count_once_when_they_come_in_a_table(rows_each, ranker, tmp_path):
    rows = visits(1, 40, rows_each, prevalence=0)
    log = write_log(tmp_path / "log.jsonl", ranker, rows[:30])
    rows[["id", "label"]][:10].to_csv(tmp_path / "mine.csv", index=False)
    assert watch(ranker, log, tmp_path, audited=tmp_path / "mine.csv") == (30, 10)
    table = rows[:36].round(2)
    assert [watch(ranker, source, tmp_path) for source in (table, table, log)] == [(6, 26), (0, 0), (0, 0)]
    assert counts(tmp_path / "watch")[1] == 36 / rows_each


def test_a_tables_rows_are_neither_counted_nor_drawn_again_from_a_log(ranker, tmp_path):
    rows = visits(1, 30, prevalence=0)
    watch(ranker, rows[:20], tmp_path)
    assert watch(ranker, write_log(tmp_path / "log.jsonl", ranker, rows), tmp_path, draw=30) == (10, 0)
    assert set(open_sheet(tmp_path)["id"]) == set(rows["id"][20:])


@pytest.mark.parametrize("decimals", [0, 6])
def test_other_inputs_under_a_logs_ids_are_new(decimals, ranker, tmp_path):
    monday, tuesday = [visits(day, 90, prevalence=0).round(decimals).assign(id=range(90)) for day in (1, 2)]
    watch(ranker, write_log(tmp_path / "log.jsonl", ranker, monday.astype({"id": str})), tmp_path)
    assert watch(ranker, tuesday, tmp_path) == (90, 90)


@pytest.mark.slow
@pytest.mark.parametrize("is_folder_first", [True, False])
def test_images_count_once_in_a_folder_and_in_a_table(is_folder_first, tmp_path):
    ranker = tiny_ranker("timm", tmp_path)
    photos = tmp_path / "photos"
    write_photos(photos, per_class=3)
    paths = sorted(photos.glob("*/*"))
    table = tmp_path / "audited.csv"
    pd.DataFrame({"image": paths, "label": [path.parent.name for path in paths]}).to_csv(table, index=False)
    sources = [photos, table] if is_folder_first else [table, photos]
    sources.append(shutil.copytree(photos, tmp_path / "moved"))
    assert [watch(ranker, source, tmp_path) for source in sources] == [(9, 9), (0, 0), (0, 0)]
