"""A source gives the same rows to `predict` as to the commands that read labels."""

import shutil

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict, Image
from support.rankers import read_csv

from hf_cbamr import Ranker, workflows
from hf_cbamr.data.options import DataOptions


def score_table(count=300, seed=0):
    labels = np.arange(count) % 2
    return pd.DataFrame({"label": labels, "score": np.random.default_rng(seed).normal(2 * labels).round(3)})


@pytest.fixture(scope="module")
def thresholds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thresholds")
    workflows.calibrate(score_table(), fpr=0.1, output_dir=folder)
    return folder


@pytest.mark.parametrize("rows_per_piece", [1, 2, 100])
def test_predict_leaves_out_totals_and_repeated_headers(thresholds, tmp_path, monkeypatch, rows_per_piece):
    monkeypatch.setattr("hf_cbamr.data.readers.delimited.chunk_rows", lambda columns: rows_per_piece)
    (tmp_path / "sum.csv").write_text("id,score\na,0.5\nb,1.25\nid,score\nc,2\nTotal,3.75\n")
    (tmp_path / "name.csv").write_text("id,score\nd,0.5\nTotal,2\n")
    with pytest.warns(UserWarning, match="left out a"):
        workflows.predict(thresholds, tmp_path / "sum.csv", tmp_path / "name.csv", output=tmp_path / "out.csv")
    assert [row["id"] for row in read_csv(tmp_path / "out.csv")] == ["a", "b", "c", "d", "Total"]


def test_a_saved_dataset_of_scores_serves_every_command(thresholds, tmp_path):
    saved, table = tmp_path / "saved", score_table()
    Dataset.from_pandas(table).save_to_disk(saved)
    results = workflows.calibrate(saved, fpr=0.1, output_dir=tmp_path / "ranker")
    assert results.calibration.thresholds == Ranker.from_pretrained(thresholds).calibration.thresholds
    assert workflows.evaluate(saved, output_dir=tmp_path / "report", num_resamples=2).ranking.rows == len(table)
    assert workflows.predict(thresholds, saved, output=tmp_path / "out.csv").inputs == len(table)
    assert [one["scores"][0] for one in results.ranker.predict(saved)] == table["score"].tolist()
    assert workflows.monitor(thresholds, saved, output_dir=tmp_path / "watch")["rows"] == len(table)
    assert workflows.select(saved, labels=["0", "1"], fpr=0.2, output_dir=tmp_path / "labels").to_label


@pytest.mark.parametrize("form", ["one split", "two splits", "archive"])
def test_a_saved_dataset_of_images_scores_as_its_files_do(ranker, photos, tmp_path, form):
    saved, dataset = tmp_path / "saved", Dataset.from_dict({"image": photos}).cast_column("image", Image())
    if form == "two splits":
        dataset = DatasetDict(train=dataset.select(range(3)), test=dataset.select(range(3, len(photos))))
    dataset.save_to_disk(saved)
    if form == "archive":
        saved = shutil.make_archive(saved, "zip", tmp_path, "saved")
    else:
        assert ranker.score(saved) == pytest.approx(ranker.score(photos), abs=1e-5)
    workflows.predict(ranker, saved, output=tmp_path / "out.csv")
    scores = [float(row["cut_0"]) for row in read_csv(tmp_path / "out.csv")]
    assert scores == pytest.approx(ranker.score(photos)[:, 0], abs=1e-5)


def test_a_measurement_makes_no_group_of_each_value(tmp_path):
    table = score_table().assign(age=20 + np.arange(300) % 60, siteId=np.arange(300) % 15, text=[*map(str, range(300))])
    with pytest.raises(ValueError, match=r"'age' holds many different numbers.*40-49"):
        workflows.calibrate(table, group_columns="age", certify_each="age", output_dir=tmp_path / "refused")
    with pytest.raises(ValueError, match="'age' holds many different numbers"):
        DataOptions(table, group_columns="age").read()
    assert DataOptions(table, group_columns="siteId").read().listing.group_names == ("siteId",)
    by_name = score_table().assign(group_age=table["age"], group_decade=table["age"] // 10)
    with pytest.warns(UserWarning, match="'group_age' holds many"):
        results = workflows.evaluate(by_name, output_dir=tmp_path / "report", num_resamples=2)
    assert list(results.outcome.fairness) == ["decade"]
