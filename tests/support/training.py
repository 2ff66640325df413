"""Small trainers, and the comparison of two trainers' states."""

from pathlib import Path

import torch
from datasets import Dataset
from transformers import PrinterCallback

from hf_cbamr import CBAMRConfig, CBAMRTrainer, load_data

from .tiny import LABELS, text_rows, tiny_model, write_photos


def config(folder, **options):
    defaults = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
    defaults |= {"per_device_train_batch_size": 8, "cache_size": 12, "target_fpr": 0.2, "disable_tqdm": True}
    return CBAMRConfig(output_dir=str(folder), **defaults | options)


def small_splits(kind, folder):
    if kind == "text":
        return load_data(Dataset.from_dict(text_rows()))
    photos = Path(folder, "photos")
    return load_data(photos if photos.exists() else write_photos(photos), labels=LABELS)


def small_trainer(kind, folder, name="run", train=None, outputs=("a", "b"), **options):
    splits = small_splits(kind, folder)
    model, processor = tiny_model(kind, folder, outputs)
    train = splits["train"] if train is None else train(splits["train"])
    trainer = CBAMRTrainer(model, config(Path(folder, name), **options), None, train, splits["validation"], processor)
    trainer.remove_callback(PrinterCallback)
    return trainer


def with_groups(dataset):
    return dataset.add_column("site", ["ab"[index % 2] for index in range(len(dataset))])


def state_of(trainer):
    return {name: t.clone() for name, t in (trainer.model.state_dict() | trainer.loss_modules.state_dict()).items()}


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(state_of(first), state_of(second), atol=tolerance, rtol=tolerance)
