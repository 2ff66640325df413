"""Folders in which people typed under release 3 open with all their labels. Never edit format_3/labels/."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from support.runs import quick_reports
from support.sheets import label_all, read_sheet, scored_messages
from support.stored import FORMAT_3, restore, write_photos

from hf_cbamr import workflows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STORED = FORMAT_3 / "labels"
EXPECTED = json.loads((STORED / "expected.json").read_text())
POOL, TRUTH = scored_messages()
OPTIONS = {"labels": ["ok", "bad"], "fpr": 0.05, "max_labels": 60}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Three labelled rows were deleted from its sheet, and the last round has been typed but not read."""
    quick_reports(monkeypatch)
    return shutil.copytree(STORED / "certify", tmp_path / "certify")


def test_a_selection_keeps_its_labels_and_ends_as_it_would_have(folder):
    workflows.select(POOL, **OPTIONS, output_dir=folder)
    rows = read_sheet(folder / "to_label.csv")[: EXPECTED["labels"]]
    assert rows["label"].tolist() == rows["text"].map(TRUTH).tolist()
    assert rows["remark"][0] == "look again"
    done = label_all(TRUTH, POOL, by="text", **OPTIONS, output_dir=folder)
    assert done.ranker.calibration.thresholds.tolist() == EXPECTED["thresholds"]


def test_an_erasure_counts_and_a_workbook_that_was_overruled_stays_so(folder):
    rows = read_sheet(folder / "to_label.csv")
    rows[1:2].assign(label="skip").to_excel(folder / "to_label.xlsx", index=False)
    os.utime(folder / "to_label.xlsx", (0, 0))
    rows.loc[0, "label"] = ""
    rows.to_csv(folder / "to_label.csv", index=False)
    for _ in range(2):
        workflows.select(POOL, **OPTIONS, output_dir=folder)
        assert read_sheet(folder / "to_label.csv")["label"][:2].tolist() == ["", rows["label"][1]]


def test_a_run_with_the_wrong_pool_loses_nothing(folder):
    with pytest.raises(ValueError, match="changed since"):
        workflows.select(POOL[1:], **OPTIONS, output_dir=folder)
    assert read_sheet(folder / "to_label.csv")["label"].ne("").sum() == EXPECTED["labels"]
    workflows.select(POOL, **OPTIONS, output_dir=folder)
    rows = read_sheet(folder / "to_label.csv")[: EXPECTED["labels"]]
    assert rows["label"].tolist() == rows["text"].map(TRUTH).tolist()


def test_a_sheet_for_training_goes_on_though_its_pool_has_copies(tmp_path):
    folder = shutil.copytree(STORED / "train", tmp_path / "train")
    before = read_sheet(folder / "to_label.csv")
    pool = POOL[["text"]].iloc[[*range(40), *range(10)]]
    assert len(workflows.select(dataset=pool, rows=5, output_dir=folder).to_label) == 5
    assert read_sheet(folder / "to_label.csv")[before.columns][: len(before)].equals(before)


def test_a_selection_that_counted_copies_once_is_drawn_again_with_its_labels(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    folder = shutil.copytree(STORED / "copies", tmp_path / "copies")
    labels = json.loads((folder / "selection.json").read_text())["labels"]
    run = restore("run", tmp_path / "run", source=FORMAT_3)
    photos = write_photos(tmp_path / "photos", range(230, 256))
    shutil.copytree(tmp_path / "photos/none", tmp_path / "photos/again")
    with pytest.warns(UserWarning, match="drawn again"):
        sheet = workflows.select(run, photos, fpr=0.6, max_labels=20, rows_are_new=True, output_dir=folder).sheet
    assert read_sheet(sheet).query("label != ''").set_index("id")["label"].to_dict() == labels


def test_an_audit_keeps_corrections_and_columns_with_their_texts(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_cbamr.workflows.auditing._frozen_features", lambda *_: np.eye(30))
    folder = shutil.copytree(STORED / "audit", tmp_path / "audit")
    pd.DataFrame({"text": POOL["text"][:30], "label": ["ok", "bad"] * 15})[::-1].to_csv(
        tmp_path / "rows.csv", index=False
    )
    workflows.audit(tmp_path / "rows.csv", labels=["ok", "bad"], output_dir=folder, overwrite=True)
    rows = read_sheet(folder / "audit.csv")
    typed = rows.query("corrected != ''")[["id", "corrected", "by"]].to_numpy().tolist()
    assert len(rows) == 30
    assert sorted(typed) == [["rows.csv:29", "bad", "Ann"], ["rows.csv:31", "bad", "Ann"]]
