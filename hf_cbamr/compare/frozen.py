"""Embed every row once, then train only a small network on the embeddings."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import set_seed

from ..data.splits import read_column
from ..data.transforms import Preprocessor
from ..models.head import HeadTap, evaluating
from ..models.loading import load_model
from ..training.collator import Collator, model_input_names
from ..training.config import CBAMRConfig
from ..training.inspection import undecoded
from ..training.presets import RecipeArguments
from ..training.run import modality_of_data

# What a frozen comparison uses in place of the preset's optimiser settings.
FROZEN_SETTINGS = {
    "optim": "adamw_torch_fused",
    "lr_scheduler_type": "cosine",
    "learning_rate": 2e-3,
    "warmup_steps": 0.1,
    "weight_decay": 0.05,
    "max_grad_norm": 1.0,
    "per_device_train_batch_size": 128,
    "per_device_eval_batch_size": 1024,
    "num_train_epochs": 8,
    "dataloader_num_workers": 0,
}
_HIDDEN_WIDTH, _DROPOUT, _EMBEDDING_BATCH = 128, 0.2, 32


class Embeddings(torch.utils.data.Dataset):
    """Rows that come already batched: collating them one by one would cost more than the training step."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.features, self.targets = features, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        rows = torch.as_tensor(indices)
        return {"input": self.features[rows], "labels": self.targets[rows]}


def frozen_head(width: int, num_outputs: int) -> nn.Module:
    layers = nn.Dropout(_DROPOUT), nn.Linear(width, _HIDDEN_WIDTH), nn.GELU(), nn.Linear(_HIDDEN_WIDTH, num_outputs)
    return nn.Sequential(*layers)


def load_embeddings(rows: Dataset, recipe: RecipeArguments, args: CBAMRConfig, folder: Path) -> Tensor:
    """The backbone's embedding of each row, kept in `folder` for the next call."""
    backbone = recipe.model, recipe.pretrained, recipe.image_size, args.bf16
    key = repr((*backbone, read_column(rows, "id"), read_column(rows, "subject")))
    path = folder / f"embeddings-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}.npy")
        np.save(partial, _embed(rows, recipe, args).numpy())
        partial.replace(path)
    return torch.from_numpy(np.load(path))


def _embed(rows: Dataset, recipe: RecipeArguments, args: CBAMRConfig) -> Tensor:
    set_seed(0)
    modality = modality_of_data(rows)
    model, processor = load_model(
        recipe.model,
        modality=modality,
        output_names=["score"],
        image_size=recipe.image_size,
        pretrained=recipe.pretrained,
    )
    collator = Collator(model_input_names(model), Preprocessor(processor))
    embeddings, tap = [], None
    with evaluating(model.to(args.device)), torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
        for batch in tqdm(DataLoader(undecoded(rows), _EMBEDDING_BATCH, collate_fn=collator), desc="Embedding"):
            inputs = {name: value.to(args.device) for name, value in batch.items() if name != "labels"}
            if modality == "text":
                # A text classifier's pooler may be untrained, so the tokens are averaged instead.
                tokens, mask = model.base_model(**inputs)[0], inputs["attention_mask"][..., None]
                embeddings.append(((tokens * mask).sum(1) / mask.sum(1)).cpu())
            else:
                tap = tap or HeadTap(model, inputs)
                embeddings.append(tap(model, inputs)[1].cpu())
    return torch.cat(embeddings).float()
