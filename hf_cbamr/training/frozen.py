"""Train a head alone: the frozen backbone sees each input once, and its features are cached by content."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from filelock import FileLock
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..data.checks import fingerprints_of
from ..data.files import cache_entry
from ..data.splits import read_column
from ..models.adapter import ModelAdapter
from ..models.digests import digest_of_model
from ..models.forward import evaluating
from ..models.preprocessing import Preprocessor
from .collator import Collator, model_input_names
from .inspection import undecoded

_BATCH, _SHARD = 32, 2048


class Features(torch.utils.data.Dataset):
    """Rows that come already batched, for the collator `dict`: joining them singly would cost more than the step."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self.features, self.targets = features, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        rows = torch.as_tensor(indices)
        return {"input": self.features[rows], "labels": self.targets[rows]}


class StandardizedHead(nn.Module):
    """Trains `head` on standardised features, which one learning rate suits for any backbone."""

    mean: Tensor
    scale: Tensor

    def __init__(self, head: nn.Module, training_features: Tensor) -> None:
        super().__init__()
        self.head: Any = head
        self.register_buffer("mean", training_features.mean(0))
        self.register_buffer("scale", training_features.std(0).clamp(min=1e-6))

    def forward(self, input: Tensor) -> Tensor:
        return self.head((input - self.mean) / self.scale)

    @torch.no_grad()
    def fold(self) -> None:
        """Move the standardisation into a linear head, which then fits its backbone again."""
        self.head.weight /= self.scale
        self.head.bias -= self.head.weight @ self.mean


class FrozenBackbone:
    """The features are what the model's own head sees; with `mean_tokens`, a text's averaged tokens."""

    def __init__(self, model: Any, processor: Any, rows: Dataset, *, mean_tokens: bool = False) -> None:
        self.model, preprocessor = model, Preprocessor(processor)
        self._collator = Collator(model_input_names(model), preprocessor)
        self._mean_tokens = mean_tokens and preprocessor.modality == "text"
        self.adapter = ModelAdapter(model, self._inputs(undecoded(rows.select([0]))))
        self.head = self.adapter.require_head("training on frozen features")
        unused = [self.head, *(part for part in model.children() if self._mean_tokens and part is not model.base_model)]
        self._cache = cache_entry("features", f"{digest_of_model(model, processor, unused)}:{self._mean_tokens}")

    def features(self, rows: Dataset) -> Features:
        with FileLock(self._cache.with_suffix(".lock")):  # one process embeds, and the others find it cached
            return self._features(rows)

    def _features(self, rows: Dataset) -> Features:
        digests = [found.digest for found in fingerprints_of(rows)]
        known: dict[str, np.ndarray] = {}
        self._cache.mkdir(exist_ok=True)
        for path in self._cache.glob("*.npz"):
            with np.load(path) as shard:
                known.update(zip(shard["digests"].tolist(), shard["features"], strict=True))
        missing = list({digest: row for row, digest in enumerate(digests) if digest not in known}.values())
        with tqdm(total=len(missing), desc="Embedding", delay=2, leave=False) as bar:
            for start in range(0, len(missing), _SHARD):
                part = missing[start : start + _SHARD]
                names, features = [digests[row] for row in part], self._embed(undecoded(rows.select(part)), bar)
                known.update(zip(names, features, strict=True))
                with (partial := self._cache / f"{names[0]}.partial").open("wb") as file:
                    np.savez(file, digests=names, features=features)
                partial.replace(partial.with_suffix(".npz"))
        return Features(
            torch.from_numpy(np.stack([known[d] for d in digests])), torch.tensor(read_column(rows, "label"))
        )

    def _inputs(self, rows: Dataset) -> dict[str, Tensor]:
        return {name: t.to(self.model.device) for name, t in self._collator(rows.to_list()).items() if name != "labels"}

    def _embed(self, rows: Dataset, bar: tqdm) -> np.ndarray:
        parts: list[Any] = []
        with evaluating(self.model):
            for start in range(0, len(rows), _BATCH):
                inputs = self._inputs(rows.select(range(start, min(start + _BATCH, len(rows)))))
                if self._mean_tokens:
                    tokens, mask = self.model.base_model(**inputs)[0], inputs["attention_mask"][..., None]
                    parts.append((tokens * mask).sum(1) / mask.sum(1))
                else:
                    parts.append(self.adapter(self.model, inputs)[1])
                bar.update(len(parts[-1]))
        return torch.cat(parts).float().cpu().numpy()
