"""A stock Trainer and one of ours, on the same tiny BERT, rows and plain loss."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from torch import nn
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_cbamr import CBAMRConfig, CBAMRTrainer
from hf_cbamr.pairs.trainer import IdentitySampler, PairTrainer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "bad", "fair", "good", "the"]
TOKENIZER = BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, model_max_length=16)
# The stock values of the defaults that CBAMRConfig changes.
STOCK_DEFAULTS = {
    "eval_strategy": "no",
    "save_strategy": "steps",
    "save_total_limit": None,
    "load_best_model_at_end": False,
    "logging_nan_inf_filter": True,
    "dataloader_persistent_workers": False,
}
COMMON = {"max_steps": 4, "learning_rate": 0.02, "per_device_train_batch_size": 8, "logging_steps": 2}
COMMON |= {"optim": "sgd", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}


def tokenised_rows(count, seed):
    """As the usual recipe leaves them: the text beside its tokens."""
    rng = np.random.default_rng(seed)
    labels = [index % 3 for index in range(count)]
    texts = [" ".join([WORDS[5 + label], *rng.choice(WORDS[5:], rng.integers(1, 6))]) for label in labels]
    tokens = TOKENIZER(texts)
    return Dataset.from_dict({"text": texts, "label": labels, "size": [*map(len, tokens["input_ids"])], **tokens})


TRAIN = tokenised_rows(22, 0)
HELD_OUT = tokenised_rows(12, 1)


def bert(num_labels=3):
    torch.manual_seed(0)
    size = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    size["attn_implementation"] = "eager"  # the option `debug` cannot read the other's masks
    config = BertConfig(vocab_size=9, max_position_embeddings=16, initializer_range=0.5, num_labels=num_labels, **size)
    model = BertForSequenceClassification(config)
    # Its loss is a mean, which a stock Trainer would not divide in accumulation. test_stock_images.py undoes this.
    model.accepts_loss_kwargs = False
    return model


class Contrast(nn.Module):
    """A plain loss on pairs, without state."""

    def forward(self, embeddings, identities):
        is_same = identities[:, None] == identities
        return nn.functional.binary_cross_entropy_with_logits(embeddings @ embeddings.T, is_same.float())


class StockPairTrainer(Trainer):
    """What a user would write without this package."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if self.compute_loss_func:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**{name: values for name, values in inputs.items() if name != "labels"})
        loss = Contrast()(outputs.logits, inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def _get_train_sampler(self, train_dataset=None):
        if self.args.train_sampling_strategy != "random":
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return IdentitySampler(np.array(self.train_dataset["label"]), 4, seed)


class Events(TrainerCallback):
    """Notes each call of a callback, with its step."""

    def __init__(self):
        self.seen = []
        for name in vars(TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, lambda args, state, control, name=name, **_: self.note(name, state))

    def note(self, name, state):
        self.seen.append((name, state.global_step))


@dataclass(frozen=True)
class Task:
    is_pairs: bool = False
    is_streamed: bool = False

    def __str__(self):
        return ("pairs" if self.is_pairs else "ranks") + ("-streamed" if self.is_streamed else "")

    def rows(self, dataset):
        return dataset.to_iterable_dataset() if self.is_streamed else dataset

    def trainer(self, is_ours, folder, fields=None, arguments=None):
        """`fields` are for the training arguments. `arguments(task, model)` gives those of the trainer."""
        fields = STOCK_DEFAULTS | COMMON | (fields or {})
        fields["output_dir"] = str(Path(folder, "ours" if is_ours else "stock", "run"))
        is_ranker = is_ours and not self.is_pairs
        args = CBAMRConfig(loss="ce", **fields) if is_ranker else TrainingArguments(**fields)
        model = bert()
        given = {"model": model, "args": args, "processing_class": TOKENIZER}
        given |= {"train_dataset": self.rows(TRAIN), "eval_dataset": self.rows(HELD_OUT)}
        if arguments:
            given |= arguments(self, model)
        if not is_ours:
            trainer = (StockPairTrainer if self.is_pairs else Trainer)(**given)
        elif self.is_pairs:
            trainer = PairTrainer(**given, loss=Contrast())
        else:
            trainer = CBAMRTrainer(**given)
        trainer.remove_callback(PrinterCallback)
        return trainer


def outcome_of(trainer, checkpoint=None):
    """All that a user can see of a run, but for its times."""
    events = Events()
    trainer.add_callback(events)
    trainer.train(checkpoint)
    return {
        "weights": {name: weight.tolist() for name, weight in trainer.model.state_dict().items()},
        "logs": [timeless(entry) for entry in trainer.state.log_history],
        "events": events.seen,
        "files": {str(path.relative_to(trainer.args.output_dir)) for path in saved_files(trainer)},
        "best": trainer.state.best_model_checkpoint and Path(trainer.state.best_model_checkpoint).name,
    }


def saved_files(trainer):
    return [path for path in Path(trainer.args.output_dir).rglob("*") if path.is_file() and "events" not in path.name]


def timeless(metrics):
    return {
        name: value for name, value in metrics.items() if not any(map(name.__contains__, ("time", "second", "mem")))
    }


def assert_within(stock, ours, tolerance=1e-5):
    """Ours has all that the stock one has. It may have more metrics and more files."""
    if isinstance(stock, dict):
        for name, value in stock.items():
            assert name in ours, name
            assert_within(value, ours[name], tolerance)
    elif isinstance(stock, set):
        assert stock <= ours
        assert {Path(name).parent for name in stock} == {Path(name).parent for name in ours}
    elif isinstance(stock, list | tuple):
        assert len(stock) == len(ours)
        for pair in zip(stock, ours, strict=True):
            assert_within(*pair, tolerance)
    elif isinstance(stock, float | np.ndarray | torch.Tensor):
        np.testing.assert_allclose(ours, stock, atol=tolerance, rtol=tolerance)
    else:
        assert ours == stock
