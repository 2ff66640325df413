"""Rows that are not independent, or not new to the model, never count as evidence."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from PIL import Image
from pydicom import Dataset as Scan
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid
from support.rankers import read_csv
from support.runs import quick_reports, train, write_blocks
from support.tiny import save_base_model, text_rows, tiny_model
from support.training import config

from hf_cbamr import CBAMRTrainer, Ranker, calibrate, load_data, workflows
from hf_cbamr.metrics import FewNegativesWarning
from hf_cbamr.provenance.rows import Rows
from hf_cbamr.provenance.seen import LEARNT, SeenRows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)
    monkeypatch.setattr("hf_cbamr.ranker.evidence.write_report", lambda *_, **__: None)


def negatives_in(table, folder, **options):
    table.to_csv(folder / "scores.csv", index=False)
    results = workflows.calibrate(folder / "scores.csv", fpr=0.3, output_dir=folder / "out", overwrite=True, **options)
    return results.calibration.negatives[0]


@pytest.mark.parametrize("column", ["patient_id", "Patient ID", "PatientID", "subject", "participant", "MRN", "id"])
def test_a_column_that_names_the_subject_counts_unless_switched_off(column, tmp_path):
    people = np.arange(120) // 4
    table = pd.DataFrame({column: [f"P{n}" for n in people], "label": people % 2, "score": np.arange(120)})
    assert (negatives_in(table, tmp_path), negatives_in(table, tmp_path, subject_column="none")) == (15, 60)
    table = table.drop(columns="score").assign(text=[f"visit {row}" for row in range(120)])
    counts = [len(set(load_data(table, split=False, subject_column=s)["test"]["subject"])) for s in (None, "none")]
    assert counts == [30, 120]


def test_a_trainer_finds_the_subjects_too(tmp_path):
    rows = Dataset.from_dict(text_rows(150) | {"patient_id": [row // 6 for row in range(150)]})
    model, tokenizer = tiny_model("text", tmp_path)
    trainer = CBAMRTrainer(model, config(tmp_path, max_steps=1), None, rows.select(range(15)), None, tokenizer)
    trainer.train()
    assert trainer.to_ranker(rows.select(range(15, 150))).calibration.negatives.tolist() == [22, 22]


@pytest.mark.parametrize(("patient_of", "expected"), [(lambda row: f"P{row // 3}", 4), (lambda row: "Anonymous", 12)])
def test_dicoms_patient_is_the_subject(patient_of, expected, tmp_path):
    for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)):
        scan = Scan()
        scan.file_meta = FileMetaDataset()
        scan.file_meta.TransferSyntaxUID, scan.SOPClassUID = ExplicitVRLittleEndian, SecondaryCaptureImageStorage
        scan.set_pixel_data(pixels, "MONOCHROME2", 8)
        scan.PatientID, scan.SOPInstanceUID = patient_of(row), generate_uid()
        (tmp_path / str(row % 2)).mkdir(exist_ok=True)
        scan.save_as(tmp_path / f"{row % 2}/{row}.dcm", enforce_file_format=True)
    for name, count in ((None, expected), ("none", 12)):
        assert len(set(load_data(tmp_path, split=False, subject_column=name)["test"]["subject"])) == count


def test_a_ranker_remembers_its_subject_column(tmp_path):
    rows = pd.DataFrame(text_rows(480) | {"writer": [f"W{row // 6}" for row in range(480)]})
    train(rows[:240], tmp_path / "run", model=save_base_model("text", tmp_path / "text"), subject_column="writer")
    options = {"output_dir": tmp_path / "again", "overwrite": True}
    assert workflows.calibrate(tmp_path / "run", rows[240:], **options).calibration.negatives[0] == 40
    assert workflows.evaluate(tmp_path / "run", rows[240:], output_dir=tmp_path / "e").ranking.subjects == 40
    with pytest.raises(ValueError, match="counts subjects by the column 'writer'"):
        workflows.calibrate(tmp_path / "again", rows[240:].drop(columns="writer"), **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: list(torch.tensor(ids)),
        lambda ids: list(torch.tensor(ids)[:, None]),
        lambda ids: [np.array(one) for one in ids],
        lambda ids: [("site", torch.tensor(one)) for one in ids],
        lambda ids: Dataset.from_dict({"v": ids}).with_format("torch")["v"],
    ],
)
def test_ids_count_by_value_in_any_container(form):
    assert calibrate(np.zeros(200), np.arange(200), 0.3, subjects=form(np.arange(200) // 10)).negatives[0] == 20


def test_rows_that_may_have_trained_need_to_be_vouched_for(tmp_path):
    train(photos := write_blocks(tmp_path / "photos"), run := tmp_path / "run")
    shutil.copytree(run, tmp_path / "hub", ignore=shutil.ignore_patterns("_seen_rows.npz", "splits.csv"))
    for path in shutil.copytree(photos, tmp_path / "edited").glob("*/*.png"):
        Image.open(path).rotate(90).save(path.with_suffix(".jpg")), path.unlink()
    for ranker, rows in ((tmp_path / "hub", photos), (run, tmp_path / "edited")):
        for command in (workflows.calibrate, workflows.evaluate):
            with pytest.raises(ValueError, match="--rows_are_new"):
                command(ranker, rows, output_dir=tmp_path / "out")
        with pytest.raises(ValueError, match="--rows_are_new"):
            train(rows, tmp_path / "out", model=str(ranker))
    new = write_blocks(tmp_path / "new", seed=1)
    workflows.calibrate(tmp_path / "hub", new, overwrite=True, rows_are_new=True)
    with pytest.raises(ValueError, match="--rows_are_new"):  # vouching for some rows says nothing of others
        workflows.calibrate(tmp_path / "hub", photos, overwrite=True)


@pytest.mark.parametrize(("ids", "expected"), [("t.csv:{}", False), ("{}", False), ("review-{}", True)])
def test_row_numbers_are_no_names(ids, expected):
    old, new = (Dataset.from_dict({"text": [text], "label": [0], "id": [ids.format(7)]}) for text in "ab")
    names = SeenRows.of(old, "train", LEARNT).learnt_names
    assert names.suspects(Rows.of(new), np.array([True])).tolist() == [expected]


def test_given_test_rows_that_trained_are_in_no_figure(tmp_path):
    write_blocks(tmp_path / "data/train"), write_blocks(tmp_path / "data/test", (5, 5), seed=1)
    for path in (tmp_path / "data/train").glob("*/*.png"):
        shutil.copy(path, tmp_path / "data/test" / path.parent.name / f"copy_{path.name}")
    train(tmp_path / "data", tmp_path / "run", calibration_size=0)
    trained = {row["subject"] for row in read_csv(tmp_path / "run/splits.csv") if row["split"] == "train"}
    assert not trained & {row["subject"] for row in read_csv(tmp_path / "run/test_predictions.csv")}


@pytest.mark.parametrize("seed", range(20))
def test_the_rates_that_are_offered_or_taken_are_certified_and_near_the_lowest(seed):
    rng = np.random.default_rng(seed)
    counts = np.exp(rng.uniform(2, 5, rng.integers(2, 6))).astype(int)
    labels = np.repeat(np.arange(len(counts)), counts)
    with pytest.raises(ValueError, match="allow_uncertified") as stop:
        calibrate(labels, labels, 0.01)
    with pytest.warns(FewNegativesWarning, match="no rate was named"):
        taken = calibrate(labels, labels)
    offered = json.loads(str(stop.value).split("fpr=")[1].split(". Add")[0])
    assert (
        taken.certified.all()
        and calibrate(labels, labels, offered).certified_fpr.tolist() == taken.certified_fpr.tolist()
    )
    assert taken.certified_fpr[0] < 1.1 * (1 - (0.005 / len(counts)) ** (1 / counts[0]))


def test_a_changed_model_gives_no_grades_on_any_route(run, photos, tmp_path):
    ranker = Ranker.from_pretrained(run)
    with torch.no_grad():
        next(ranker.model.parameters()).mul_(2)
    ranker.save_pretrained(tmp_path / "changed")
    for one in (ranker, Ranker.from_pretrained(tmp_path / "changed")):
        [result] = one.predict(photos[0])
        assert result["scores"] and result["grade"] is result["flags"] is result["at_most"] is None
    with pytest.raises(ValueError, match="Calibrate again"):
        ranker.calibration.grades([[0, 0]])
    with pytest.raises(ValueError, match="Calibrate again"):
        workflows.predict(tmp_path / "changed", photos[0])
    with pytest.raises(ValueError, match="Calibrate again"):
        workflows.export(tmp_path / "changed", output_dir=tmp_path / "onnx")


def test_a_trainer_refuses_rows_of_the_other_direction_also_after_pandas(tmp_path):
    def rows(start, reverse):
        table = pd.DataFrame(text_rows(start + 60))[start:].replace({"label": dict(enumerate("abc"))})
        loaded = load_data(table, labels=list("abc"), reverse=reverse, split=False)["test"]
        return Dataset.from_pandas(loaded.to_pandas())

    model, tokenizer = tiny_model("text", tmp_path)
    trainer = CBAMRTrainer(model, config(tmp_path, max_steps=1, target_fpr=0.3), None, rows(0, True), None, tokenizer)
    trainer.train()
    ranker = trainer.to_ranker(rows(60, True))
    assert ranker.labels == list("cba") and ranker.manifest.reverse
    with pytest.raises(ValueError, match="same labels and reverse"):
        trainer.to_ranker(rows(60, False))
