"""Thresholds without training: for plain classifiers and for tables of scores."""

import json

import numpy as np
import pandas as pd
import pytest
import timm
from support.runs import quick_reports
from support.tiny import LABELS, text_rows, timm_model, tiny_model, write_photos
from transformers import pipeline

from hf_cbamr import Ranker, calibrate, cut_scores, workflows
from hf_cbamr.metrics import Calibration
from hf_cbamr.models.plain import save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


def classifier(folder, names):
    save_model(*tiny_model("text", folder, names), folder / "classifier")
    return folder / "classifier"


@pytest.mark.parametrize(
    ("names", "in_data", "options", "expected"),
    [
        (LABELS, LABELS, {}, LABELS),
        (["NONE", "MILD", "SEVERE"], [0, 1, 2], {}, ["NONE", "MILD", "SEVERE"]),
        (sorted(LABELS), LABELS, {"labels": LABELS}, LABELS),
        (LABELS, [0, 1, 2], {"reverse": True}, LABELS[::-1]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], [1, 3, 5], {}, ["1", "3", "5"]),
    ],
)
def test_a_classifier_becomes_a_ranker_with_its_own_probabilities(names, in_data, options, expected, tmp_path):
    rows, folder = pd.DataFrame(text_rows(120)), classifier(tmp_path, names)
    if names[0] == "LABEL_0":  # The untrained model ranks these rows backwards, which stops a guess by position.
        rows["label"] = 2 - rows["label"]
    rows["label"] = [in_data[rank] for rank in rows["label"]]
    results = workflows.calibrate(folder, rows, fpr=0.2, output_dir=tmp_path / "ranker", **options)
    ranker = Ranker.from_pretrained(tmp_path / "ranker")
    assert ranker.labels == expected and "Certified" in repr(ranker) and "could not be checked" in repr(ranker)
    assert results.ranking.rows == 120 and (tmp_path / "ranker/report.html").exists()
    chances = {
        entry["label"]: entry["score"] for entry in pipeline("text-classification", str(folder))("fine", top_k=None)
    }
    ordered = [chances[name] for name in (expected if expected[0] in chances else names)]
    np.testing.assert_allclose(ranker.score("fine"), cut_scores([ordered]), atol=1e-4)
    lowest = rows["text"][rows["label"] == in_data[-1 if options.get("reverse") else 0]]
    assert np.mean([result["grade"] > 0 for result in ranker.predict(lowest)]) <= 0.2


def test_an_alphabetical_order_or_another_count_of_classes_is_refused(tmp_path):
    rows, folder = pd.DataFrame(text_rows()), classifier(tmp_path, ["calm", "furious", "upset"])
    for options, words in [({}, "no evident order"), ({"labels": ["a", "b"]}, "3 outputs")]:
        with pytest.raises(ValueError, match=words):
            workflows.calibrate(folder, rows, output_dir=tmp_path / "ranker", **options)


@pytest.mark.slow
def test_a_timm_folder(tmp_path):
    timm.models.save_for_hf(
        timm_model(3), tmp_path / "timm", model_config={"label_names": LABELS}, safe_serialization=True
    )
    config = json.loads((tmp_path / "timm/config.json").read_text())
    assert config["label_names"] == LABELS
    workflows.calibrate(tmp_path / "timm", write_photos(tmp_path / "photos"), fpr=0.3, output_dir=tmp_path / "ranker")
    assert Ranker.from_pretrained(tmp_path / "ranker").calibration.certified.all()


def test_a_table_of_scores_or_of_class_probabilities(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=900)
    chances = np.exp(rng.normal(2 * np.eye(3)[labels]))
    chances /= chances.sum(axis=1, keepdims=True)
    table = pd.DataFrame(chances, columns=LABELS).assign(label=labels, score=chances[:, 2])
    table.to_csv(tmp_path / "scores.csv", index=False)
    for options, scores in [({}, chances[:, 2]), ({"labels": LABELS, "score_columns": LABELS}, cut_scores(chances))]:
        workflows.calibrate(tmp_path / "scores.csv", fpr=0.05, output_dir=tmp_path / "out", overwrite=True, **options)
        stored = Calibration.from_dict(json.loads((tmp_path / "out/calibration.json").read_text()))
        assert (stored.grades(scores) == calibrate(labels, scores, 0.05, grading="nested").grades(scores)).all()
    with pytest.raises(ValueError, match="cut_scores"):
        workflows.calibrate(tmp_path / "scores.csv", score_columns=LABELS, output_dir=tmp_path / "other")
