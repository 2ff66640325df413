import shutil

import numpy as np
import pandas as pd
import pytest
from support.tiny import LABELS, save_base_model, text_rows, write_photos

from hf_cbamr import load_data, workflows
from hf_cbamr.data.corrections import with_corrections
from hf_cbamr.metrics.label_noise import find_outliers, suspect_labels


def test_moved_labels_lead_the_list():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 5
    features = rng.normal(labels[:, None], size=(600, 10))
    labels[:18] = (labels[:18] + 2) % 5
    odds, suggested = suspect_labels(features, labels, rng.integers(5, size=600))
    assert np.isin(np.arange(18), np.argsort(-odds)[:36]).all()
    assert np.mean(suggested[:18] == np.arange(18) % 5) > 0.7


def test_a_wrong_one_of_two_labels_is_suspect():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    features = rng.normal(2 * labels[:, None], size=(400, 10))
    labels[:4] = 1 - labels[:4]
    odds = suspect_labels(features, labels, rng.integers(5, size=400)).odds
    assert odds[:4].min() > 1 > odds[4:].max()


def test_a_far_row_is_an_outlier():
    features = np.random.default_rng(0).normal(3, size=(200, 30))
    features[7] *= -1
    assert np.flatnonzero(find_outliers(features)).tolist() == [7]


def test_an_audit_lists_a_copy_in_the_wrong_class(tmp_path):
    photos = write_photos(tmp_path / "photos")
    shutil.copy(min((tmp_path / "photos/severe").iterdir()), tmp_path / "photos/none/copy.jpg")
    options = {"output_dir": tmp_path / "audit", "model": save_base_model("timm", tmp_path / "base"), "labels": LABELS}
    workflows.audit(photos, **options)
    listed = pd.read_csv(tmp_path / "audit/audit.csv")
    assert len(listed) == 61
    assert listed.loc[0, ["id", "suggested"]].tolist() == ["none/copy.jpg", "severe"]
    assert listed.loc[0, "issue"] == "likely wrong label; copies disagree"
    with pytest.raises(FileExistsError):
        workflows.audit(photos, **options)


def test_corrections_change_training_rows_only(tmp_path):
    splits = load_data(write_photos(tmp_path / "photos"), labels=LABELS)
    wrong = [next(row["id"] for row in splits[name] if row["label"] == 0) for name in ("train", "test")]
    pd.DataFrame({"id": wrong, "corrected": "severe"}).to_csv(tmp_path / "c.csv", index=False)
    with pytest.warns(UserWarning, match="1 corrections are of held-out rows"):
        corrected = with_corrections(splits, tmp_path / "c.csv")
    expected = [2 if row["id"] == wrong[0] else row["label"] for row in splits["train"]]
    assert list(corrected["train"]["label"]) == expected
    assert list(corrected["test"]["label"]) == list(splits["test"]["label"])
    pd.DataFrame({"id": ["absent"], "corrected": "mild"}).to_csv(tmp_path / "c.csv", index=False)
    with pytest.raises(ValueError, match="absent"):
        with_corrections(splits, tmp_path / "c.csv")


def test_corrections_find_their_rows_after_the_table_has_changed(tmp_path):
    rows = pd.DataFrame(text_rows(60))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    workflows.audit(tmp_path / "rows.csv", model=save_base_model("text", tmp_path / "base"), output_dir=tmp_path)
    listed = pd.read_csv(tmp_path / "audit.csv")
    listed.assign(corrected=(listed["label"] + 1) % 3).to_csv(tmp_path / "audit.csv", index=False)
    rows[::-1].to_csv(tmp_path / "rows.csv", index=False)
    train = with_corrections(load_data(tmp_path / "rows.csv"), str(tmp_path / "audit.csv"))["train"]
    assert (
        dict(zip(train["text"], train["label"], strict=True)).items()
        <= dict(zip(rows["text"], (rows["label"] + 1) % 3, strict=True)).items()
    )


def test_outliers_are_found_among_more_rows_than_are_compared():
    rng = np.random.default_rng(0)
    features = rng.normal(np.r_[5.0, np.zeros(15)], 1, (6000, 16))
    features[::1000] = rng.normal(size=(6, 16)) - np.r_[2.0, np.zeros(15)]
    found = find_outliers(features)
    assert found[::1000].all() and found.mean() < 0.01
