"""The habits of timm and Hugging Face users give right results."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
from datasets import Dataset
from PIL import Image
from scipy import special
from support.tiny import LABELS, text_rows, timm_model, tiny_model
from support.training import config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_cbamr import (
    CBAMRCriterion,
    CBAMRLoss,
    CBAMRTrainer,
    FrankHallLoss,
    Ranker,
    compute_metrics,
    cut_scores,
    tpr_at_fpr,
)
from hf_cbamr.metrics.read_outs import class_logits

pytestmark = pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")


def trainer_for(folder, metrics=None, **options):
    (model, tokenizer), rows = tiny_model("text", folder), Dataset.from_dict(text_rows(90))
    options = {
        "max_steps": 60,
        "learning_rate": 1e-2,
        "optim": "adamw_torch",
        "loss": "fh",
        "save_strategy": "no",
        "eval_strategy": "no",
    } | options
    return CBAMRTrainer(model, config(folder / "run", **options), None, rows, rows, tokenizer, compute_metrics=metrics)


@pytest.mark.slow
def test_a_users_metrics_get_class_logits_and_never_replace_the_trainers(tmp_path):
    def metrics(prediction):
        logits, labels = prediction
        own = {"accuracy": np.mean(logits.argmax(-1) == labels), "auc": -1.0}
        return partial(compute_metrics, fprs=[0.01, 0.2])(prediction) | own

    (trainer := trainer_for(tmp_path, metrics)).train()
    found = trainer.evaluate()
    assert found["eval_accuracy"] == found["eval_tpr@0.01"] == found["eval_tpr@0.2"] == found["eval_auc"] == 1
    assert [name for name in found if "user" in name] == ["eval_user_auc"]


def test_class_logits_invert_cut_scores():
    logits = np.random.default_rng(0).normal(0, 20, size=(50, 4))
    np.testing.assert_allclose(np.exp(class_logits(cut_scores(logits))), special.softmax(logits, axis=1), atol=1e-9)


def test_a_stock_trainers_cut_scores_are_not_taken_for_classes():
    labels = np.arange(300) % 3
    scores = np.random.default_rng(0).normal(3 * (labels[:, None] > np.arange(2)))
    assert compute_metrics((scores, labels), [0.1])["tpr@0.1"] == tpr_at_fpr(labels, scores, 0.1).tpr


def test_tensorboard_gets_the_metrics_and_the_diagnostics(tmp_path):
    trainer = trainer_for(
        tmp_path,
        loss="cbamr",
        max_steps=2,
        logging_strategy="steps",
        logging_steps=1,
        eval_strategy="steps",
        report_to="tensorboard",
    )
    trainer.train()
    [events] = (tmp_path / "run").rglob("events.*")
    assert {"train/loss", "train/cache_fill", "eval/tpr@0.01"} <= set(
        EventAccumulator(str(events)).Reload().Tags()["scalars"]
    )


def test_the_criterion_is_the_loss_and_validation_leaves_its_cache_alone():
    model, images, labels = timm_model(), torch.randn(12, 3, 32, 32), torch.arange(12) % 3
    criterion, head = CBAMRCriterion(model, 3, 0.1), model.get_classifier()
    plain = CBAMRLoss(3, head.in_features, 0.1, rank_by="score", pointwise_weight=4.0)
    for batch in (images, images.flip(-1)):
        embeddings = model.forward_head(model.forward_features(batch), pre_logits=True)
        expected = plain(head(embeddings), labels, embeddings, head)
        torch.testing.assert_close(criterion(model(batch), labels), expected)
    before, average = copy.deepcopy(criterion.state_dict()), copy.deepcopy(model)
    criterion(model.eval()(images), labels)
    torch.testing.assert_close(criterion.state_dict(), before)
    assert not list(criterion.parameters())
    with pytest.raises(ValueError, match="criterion of its own"):
        criterion(average(images), labels)
    with pytest.raises(ValueError, match="num_classes=2"):
        CBAMRCriterion(timm_model(3), 3)


def test_frank_and_halls_loss_is_a_binary_cross_entropy_per_cut():
    scores, labels = torch.randn(9, 2), torch.arange(9) % 3
    expected = torch.nn.functional.binary_cross_entropy_with_logits(scores, (labels[:, None] > torch.arange(2)).float())
    torch.testing.assert_close(FrankHallLoss(3)(scores, labels), expected)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [None, {"input_size": (3, 48, 48), "mean": (0.1, 0.2, 0.3)}])
def test_a_bare_timm_model_becomes_a_ranker(changes, photos, tmp_path):
    model = timm_model().eval()
    data_config = timm.data.resolve_model_data_config(model) | (changes or {"crop_mode": "squash", "crop_pct": 1.0})
    pixels = torch.stack([timm.data.create_transform(**data_config)(Image.open(path)) for path in photos])
    Ranker(model, changes and data_config, labels=LABELS).save_pretrained(tmp_path)
    np.testing.assert_allclose(Ranker.from_pretrained(tmp_path).score(photos), model(pixels).detach(), atol=1e-4)
