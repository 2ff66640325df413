"""Scores do not depend on what other threads do, and nothing runs code from the Hub unasked."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.rankers import tiny_ranker
from support.runs import quick_reports, tiny_options
from support.tiny import LABELS, save_base_model, text_rows
from support.training import config, small_splits

from hf_cbamr import CBAMRTrainer, Ranker, workflows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_call_that_ends_does_not_restore_low_precision_under_another(tmp_path, photos, request):
    flags, seen = torch.backends.mkldnn.matmul, []
    request.addfinalizer(partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "bf16"
    first, second = (tiny_ranker("timm", tmp_path / name) for name in "ab")
    both_run, first_is_done = threading.Barrier(2, timeout=30), threading.Event()

    def outlast(*_):
        both_run.wait(), first_is_done.wait(30)
        seen.append(flags.fp32_precision)

    first.model.register_forward_hook(lambda *_: [both_run.wait(), None][1])
    second.model.register_forward_hook(outlast)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(ranker.score, photos[:1]) for ranker in (first, second)]
        calls[0].result(), first_is_done.set(), calls[1].result()
    assert (seen, flags.fp32_precision) == (["ieee"], "bf16")


def test_overlapping_calls_never_meet_a_models_dropout(text_ranker):
    texts = text_rows(8)["text"]
    expected = text_ranker.score(texts)
    for layer in text_ranker.model.train().modules():
        layer.p = 0.5
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(text_ranker.score, [texts] * 40):
            np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert text_ranker.model.training


@pytest.fixture
def kernelized(monkeypatch):
    """The models for which transformers has looked for kernels. On CUDA, it would download them."""
    calls, original = [], transformers.modeling_utils.kernelize

    def watch(model, **options):
        calls.extend([] if options.get("kernel_config") else [model])
        original(model, **options)

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", watch)
    return calls


@pytest.mark.slow
def test_no_route_asks_for_kernels(kernelized, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    options = tiny_options(tmp_path, "text") | {"load_best_model_at_end": True}
    stored = json.loads((path := Path(options["model"], "config.json")).read_text())
    path.write_text(json.dumps(stored | {"attn_implementation": "someone/kernel"}))
    workflows.train(small_splits("text", tmp_path), output_dir=tmp_path / "run", **options)
    Ranker.from_pretrained(tmp_path / "run").predict("good")
    assert kernelized == []


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_users_own_model_keeps_its_kernels_only_if_they_were_asked_for(
    is_asked_for, kernelized, tmp_path, monkeypatch
):
    if is_asked_for:
        monkeypatch.setenv("USE_HUB_KERNELS", "1")
    base = save_base_model("text", tmp_path / "base")
    for use in (
        lambda model: CBAMRTrainer(
            model, config(tmp_path, max_steps=1), None, small_splits("text", tmp_path)["train"]
        ).train(),
        lambda model: Ranker(model, labels=LABELS).model.train(),
    ):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
        kernelized.clear()
        use(model)
        assert bool(kernelized) == is_asked_for


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ValueError, match="custom code"):
        CBAMRTrainer(str(tmp_path), config(tmp_path / "run"), None, small_splits("text", tmp_path)["train"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_loaders_workers_report_truncated_texts(tmp_path):
    rows = small_splits("text", tmp_path)["train"].map(lambda row: {"text": row["text"] * 200}).select(range(4))
    args = config(tmp_path / "run", max_steps=1, dataloader_num_workers=1, save_strategy="no")
    with pytest.warns(UserWarning, match="longer than the model takes"):
        CBAMRTrainer(save_base_model("text", tmp_path / "base"), args, None, rows).train()
