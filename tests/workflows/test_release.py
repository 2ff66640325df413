import re

import pytest
from huggingface_hub import ModelCard
from support.rankers import random_rows, read_csv, read_results, write_run

from hf_cbamr import Ranker, tpr_at_fpr
from hf_cbamr.evidence.results import RunInfo


def test_results_follow_from_the_predictions(run, splits):
    rows, results = read_csv(run / "test_predictions.csv"), read_results(run)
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


def test_nothing_active_reaches_the_card(ranker, tmp_path):
    labels = ["<script>x</script>", "a|b", "[c](d)"]
    rows = random_rows(60, label_names=labels, groups={"site": ["<b>é", None] * 30})
    write_run(
        tmp_path / "run", Ranker(ranker.model, ranker.processor, labels=labels), rows, RunInfo("c", "d", "m", False)
    )
    card = ModelCard.load(tmp_path / "run" / "README.md").text
    assert not re.search(r"<script|<b>|a\|b|\[c\]", card)
    assert "Rates by site" in card and "from random weights" in card and "not calibrated" in card
