"""Whatever the ecosystem trains goes all the way to a ranker that scores as the trained model did."""

import numpy as np
import optuna
import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import save_file
from support.tiny import WORDS, save_base_model, text_rows, timm_model, tiny_model
from support.training import config, small_splits, small_trainer
from torchvision.transforms.functional import to_tensor

from hf_cbamr import CBAMRTrainer, Ranker, compute_metrics, cut_scores, tpr_at_fpr

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning", "error:.*preprocessing"),
]


def texts(start=0, count=60):
    return Dataset.from_dict(text_rows(start + count)).select(range(start, start + count))


def reloaded(trainer, rows, folder):
    """Train, calibrate, save and load, and check the scores against the trainer's."""
    trainer.train()
    trainer.to_ranker(rows, allow_uncertified=True).save_pretrained(folder / "ranker")
    ranker = Ranker.from_pretrained(folder / "ranker")
    np.testing.assert_allclose(ranker.score(rows), trainer.predict(rows).predictions, atol=1e-4)
    return ranker


def lora(**options):
    return peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["query", "value"]} | options)


@pytest.mark.parametrize("route", ["peft_config", "get_peft_model", "add_adapter"])
def test_lora_is_merged_into_a_plain_checkpoint(route, tmp_path):
    (model, tokenizer), options = tiny_model("text", tmp_path), {}
    if route == "peft_config":
        model, options = str(tmp_path / "base-text"), {"peft_config": lora()}
    elif route == "get_peft_model":
        model = peft.get_peft_model(model, lora(task_type="SEQ_CLS"))
    else:
        model.add_adapter(lora(task_type="SEQ_CLS"))
    trainer = CBAMRTrainer(model, config(tmp_path / "run"), None, texts(), texts(60), tokenizer, **options)
    trainable = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    assert route == "add_adapter" or any("classifier" in name for name in trainable)
    assert not any("embeddings" in name for name in trainable)
    assert reloaded(trainer, texts(120), tmp_path).calibration.certified.all()
    assert not list(tmp_path.glob("ranker/adapter*")) and trainer.model.peft_config


def test_lora_on_a_timm_model_and_a_refusal_of_learnt_prompts(tmp_path):
    splits, name = small_splits("timm", tmp_path), save_base_model("timm", tmp_path / "base")
    adapters = lora(target_modules=["conv2"])
    reloaded(
        CBAMRTrainer(name, config(tmp_path / "run", max_steps=2), None, splits["train"], peft_config=adapters),
        splits["test"],
        tmp_path,
    )
    prompts = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="cannot be merged"):
        CBAMRTrainer(save_base_model("text", tmp_path / "text"), config(tmp_path), None, texts(), peft_config=prompts)


def test_a_decoder_without_a_padding_token(tmp_path):
    letters = [*"abcdefghijklmnopqrstuvwxyz0123456789Ġ", "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={letter: index for index, letter in enumerate(letters)}, merges=[])
    size = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**size, num_labels=2))
    uneven = texts().map(lambda row, index: {"text": row["text"] + " the" * (index % 5)}, with_indices=True)
    ranker = reloaded(CBAMRTrainer(model, config(tmp_path / "run"), None, uneven, None, tokenizer), texts(60), tmp_path)
    with pytest.warns(UserWarning, match=r"2 text\(s\) were too long"):
        scores = ranker.score(["the " * 30_000, "the " * 10**6, "fine"])
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-6)


@pytest.mark.parametrize("is_tokenised", [False, True])
def test_sentence_pairs(is_tokenised, tmp_path):
    model, tokenizer = tiny_model("text", tmp_path)
    rows = Dataset.from_list(
        [{"text": f"the film {i}", "text_pair": WORDS[2 * (i % 3)], "label": i % 3} for i in range(120)]
    )
    rows = rows.map(lambda row: tokenizer(row["text"], row["text_pair"])) if is_tokenised else rows
    trainer = CBAMRTrainer(model, config(tmp_path / "run"), None, rows.select(range(60)), None, tokenizer)
    ranker = reloaded(trainer, rows.select(range(60, 120)), tmp_path)
    first, second, alone = ranker.predict([("the film", "awful"), {"text": "the film", "text_pair": "great"}, "fine"])
    assert first["scores"] != second["scores"] and "pairs" in alone["error"]


def test_streams_with_plain_integer_labels(tmp_path):
    model, tokenizer = tiny_model("text", tmp_path)
    streams = [texts(start).to_iterable_dataset() for start in (0, 60)]
    trainer = CBAMRTrainer(
        model, config(tmp_path / "run", max_steps=3), None, streams[0], None, tokenizer, labels="abc"
    )
    ranker = reloaded(trainer, streams[1], tmp_path)
    assert ranker.calibration.negatives.tolist() == [20, 40] and "could not be checked" in repr(ranker)


def test_other_preprocessing_and_other_weights_stop_the_export(tmp_path):
    rows = small_splits("timm", tmp_path)["train"]
    own = rows.with_transform(lambda batch: batch | {"pixel_values": [to_tensor(i) for i in batch["image"]]})
    with pytest.raises(ValueError, match="preprocessing is not that of training"):
        CBAMRTrainer(timm_model(), config(tmp_path), None, own).to_ranker()
    model = timm_model()
    model.act1 = torch.nn.Tanh()
    with pytest.raises(ValueError, match="timm would not build this model"):
        CBAMRTrainer(model, config(tmp_path), None, rows).to_ranker()


def test_a_search_finds_the_rate_that_learns(tmp_path):
    tokenizer, rates = tiny_model("text", tmp_path)[1], [1e-9, 1e-2]
    args = config(tmp_path / "run", optim="adamw_torch", num_train_epochs=3, save_strategy="no")
    trainer = CBAMRTrainer(
        None, args, None, texts(), texts(60), tokenizer, model_init=lambda: tiny_model("text", tmp_path)[0]
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", rates)},
        n_trials=2,
        sampler=optuna.samplers.GridSampler({"learning_rate": rates}),
    )
    assert best.hyperparameters["learning_rate"] == 1e-2 and 0.8 < best.objective <= 1


def test_a_last_batch_of_one_is_safe_and_the_model_still_saves(tmp_path):
    model, rows = (
        timm_model(norm_layer="batchnorm"),
        small_splits("timm", tmp_path)["train"].shuffle(0).select(range(17)),
    )
    trainer = CBAMRTrainer(model, config(tmp_path / "run", num_train_epochs=1), None, rows)
    assert trainer.train().global_step == 2 and all(weight.is_contiguous() for weight in model.parameters())
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    trainer.to_ranker().model.save_pretrained(tmp_path / "plain")


def test_kept_workers_evaluate_the_rows_that_they_are_given(tmp_path):
    model, tokenizer = tiny_model("text", tmp_path)
    args = config(tmp_path / "run", dataloader_num_workers=1)
    trainer = CBAMRTrainer(
        model, args, None, texts(), texts(60), tokenizer, compute_metrics=lambda p: {"rows": len(p[1])}
    )
    assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader()
    assert [trainer.evaluate(rows)["eval_rows"] for rows in (None, texts(0, 9), None)] == [60, 9, 60]


def test_a_stock_trainer_gets_the_metric(tmp_path):
    model, tokenizer = tiny_model("text", tmp_path, "abc")
    rows, args = texts().map(lambda row: tokenizer(row["text"])), transformers.TrainingArguments(tmp_path, use_cpu=True)
    output = transformers.Trainer(model, args, processing_class=tokenizer, compute_metrics=compute_metrics).predict(
        rows
    )
    assert output.metrics["test_tpr@0.03"] == tpr_at_fpr(rows["label"][:], cut_scores(output.predictions), 0.03).tpr


def test_a_smaller_batch_after_running_out_of_memory_never_ends_in_one_row(tmp_path):
    trainer = small_trainer("timm", tmp_path, per_device_train_batch_size=8)
    trainer._train_batch_size = size = len(trainer.train_dataset) - 1  # as auto_find_batch_size sets it
    assert [len(batch["labels"]) for batch in trainer.get_train_dataloader()] == [size]
