import re

import pytest
from huggingface_hub import ModelCard
from support.rankers import random_rows, read_csv, read_results

from hf_cbamr import Ranker, tpr_at_fpr
from hf_cbamr.hub.release import RunInfo, is_finished, write_release


def test_results_follow_from_the_predictions(run, splits):
    rows, results = read_csv(run / "test_predictions.csv"), read_results(run)
    assert is_finished(run) and not is_finished(run / "checkpoint-5")
    assert list(rows[0])[:5] == ["id", "label", "score", "cut_0", "cut_1"]
    assert [row["id"] for row in rows] == list(splits["test"]["id"])
    scores = [[float(row["cut_0"]), float(row["cut_1"])] for row in rows]
    assert results["test_tpr@0.25"] == tpr_at_fpr([int(row["label"]) for row in rows], scores, 0.25).tpr
    assert results["format_version"] == 1 and results["run"]["dataset"] == "photos"


def test_the_card_states_the_evidence(run):
    card, results = ModelCard.load(run / "README.md"), read_results(run)
    metrics = {result.metric_name: result.metric_value for result in card.data.eval_results}
    assert metrics["TPR at FPR 25%"] == pytest.approx(results["test_tpr@0.25"], abs=1e-4)
    assert (card.data.base_model, card.data.pipeline_tag) == ("timm/test_resnet", "image-classification")
    for words in ("none, mild, severe", "95% confidence", "same population", "For tests.", "hf-cbamr train --dataset"):
        assert words in card.text


@pytest.mark.parametrize("kind", ["ranker", "text_ranker"])
def test_the_cards_snippet_runs(kind, request, tmp_path, monkeypatch):
    request.getfixturevalue(kind).save_pretrained(tmp_path / "export")
    monkeypatch.chdir(tmp_path / "export")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", ModelCard.load("README.md").text, re.S)[1], namespace)
    assert namespace["result"]["grade_label"] == "none"


def test_nothing_secret_or_active_reaches_the_card(ranker, tmp_path):
    labels = ["<script>x</script>", "a|b", "[c](d)"]
    rows = random_rows(60, label_names=labels, groups={"site": ["<b>é", None] * 30})
    command = "train --hub_token secret1 --hub_tok=secret2 --tokenizer kept"
    info = RunInfo(command, "data", "resnet", False, settings={"hub_token": "secret3"}, extra_results={"seconds": 1.5})
    ranker = Ranker(ranker.model, ranker.processor, labels=labels)
    results = write_release(tmp_path / "run", ranker, test=rows, run=info)
    assert results == read_results(tmp_path / "run") and results["seconds"] == 1.5
    for name in ("README.md", "results.json", "report.html"):
        text = (tmp_path / "run" / name).read_text(encoding="utf-8")
        assert "secret" not in text and "--tokenizer kept" in text
    card = ModelCard.load(tmp_path / "run" / "README.md").text
    assert not re.search(r"<script|<b>|a\|b|\[c\]", card)
    assert "Rates by site" in card and "from random weights" in card and "Not calibrated" in card
