import os
import subprocess
import sys
from pathlib import Path

import datasets
import evaluate
import numpy as np
import pytest
import torch
import transformers

from hf_cbamr import register_metric, tpr_at_fpr
from hf_cbamr.cli.main import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
LABELS = np.arange(300) % 3
SCORES = LABELS[:, None] + np.random.default_rng(0).normal(size=(300, 2))
# `evaluate` imports transformers and torch if it may, which takes seconds. The metric needs neither.
LOAD = """
import sys
sys.modules["transformers"] = None
import evaluate
del sys.modules["transformers"]
print(evaluate.load("tpr_at_fpr").compute(predictions=[1, 3, 2, 4], references=[0, 0, 1, 1])["tpr_at_fpr"])
"""


@pytest.fixture
def metric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    register_metric()
    return evaluate.load("tpr_at_fpr")


def load_in_new_process(folder, **environment):
    environment = os.environ | {"HF_EVALUATE_OFFLINE": "1", "USE_TORCH": "0"} | environment
    result = subprocess.run([sys.executable, "-c", LOAD], cwd=folder, env=environment, capture_output=True, text=True)
    return result.stdout or result.stderr


def test_loads_from_the_repository_root_without_registering(tmp_path):
    assert load_in_new_process(ROOT, HF_HOME=str(tmp_path)) == "0.5\n"


def test_loads_anywhere_after_registering_once(tmp_path):
    main(["register-metric"])
    assert load_in_new_process(tmp_path) == "0.5\n"


@pytest.mark.parametrize("scores", [SCORES, SCORES[:, 0], SCORES[:, :1]])
def test_batches_give_the_packages_result(metric, scores):
    for rows in np.array_split(np.arange(300), 3):
        metric.add_batch(predictions=torch.tensor(scores[rows]), references=torch.tensor(LABELS[rows]))
    result, point = metric.compute(fpr=0.05, cut_weights=[1, 3]), tpr_at_fpr(LABELS, scores, 0.05, cut_weights=[1, 3])
    assert (result["tpr_at_fpr"], result["thresholds"]) == (point.tpr, point.thresholds.tolist())


def test_combine_and_add(metric):
    combined = evaluate.combine(["tpr_at_fpr", metric])
    for score, label in zip(SCORES[:, 0], LABELS, strict=True):
        combined.add(prediction=score, reference=label)
    assert combined.compute(fpr=0.1)["tpr_at_fpr_1_tpr_at_fpr"] == tpr_at_fpr(LABELS, SCORES[:, 0], 0.1).tpr


def test_close_scores_stay_apart(metric):
    assert metric.compute(predictions=[1, 1, 1 + 1e-12], references=[0, 0, 1], fpr=0.5)["tpr_at_fpr"] == 1


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [([0, 1], [0, 0.7], "fractional"), ([0, np.nan], [0, 1], "NaN"), ([0], [0, 1], "one per row"), ([], [], "empty")],
)
def test_bad_input(metric, predictions, references, message):
    with pytest.raises(ValueError, match=message):
        metric.compute(predictions=predictions, references=references)


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ({"prediction_scores": [0.1, 0.9], "references": [0, 1]}, "predictions"),
        ({"predictions": 0.1, "references": [0]}, "predictions"),
        ({"predictions": [0.1, 0.9]}, "references"),
    ],
)
def test_a_missing_input_is_named(metric, inputs, name):
    with pytest.raises(ValueError, match=f"{name} is missing"):
        metric.compute(**inputs)


def test_options_are_followed_from_load_and_refused_if_unknown(metric):
    rows = {"predictions": SCORES, "references": LABELS[:, None]}
    expected = [tpr_at_fpr(LABELS, SCORES, rate).tpr for rate in (0.1, 0.2)]
    loaded = evaluate.load("tpr_at_fpr", fpr=0.1)
    assert [loaded.compute(**rows, **more)["tpr_at_fpr"] for more in ({}, {"fpr": 0.2})] == expected
    assert metric.compute(**rows, fpr=[0.1, 0.2])["tpr_at_fpr"] == expected
    with pytest.raises(ValueError, match="no option 'max_fpr'"):
        evaluate.load("tpr_at_fpr", max_fpr=0.1)
    loaded.add_batch(**rows)
    with pytest.raises(ValueError, match="no option 'sample_weight'"):
        loaded.compute(sample_weight=LABELS)
    assert loaded.compute()["tpr_at_fpr"] == expected[0]


@pytest.mark.parametrize("label_mapping", [{"above none": 0, "above mild": 1}, None])
def test_an_evaluator_is_told_that_labels_are_no_scores(metric, text_ranker, label_mapping, monkeypatch):
    # The evaluator of evaluate 0.4.6 looks for this class, which transformers 5 has dropped.
    monkeypatch.setitem(vars(sys.modules["transformers"]), "TFPreTrainedModel", type(None))
    monkeypatch.setitem(vars(transformers), "TFPreTrainedModel", type(None))
    rows = datasets.Dataset.from_dict({"text": ["good film", "awful"] * 5, "label": [1, 0] * 5})
    classify = transformers.pipeline("text-classification", text_ranker.model, tokenizer=text_ranker.processor)
    with pytest.raises(ValueError, match="needs scores"):
        evaluate.evaluator("text-classification").compute(classify, rows, metric=metric, label_mapping=label_mapping)
