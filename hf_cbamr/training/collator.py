"""Batch whatever rows a user has: raw images or texts, ready tensors, or (input, label) pairs."""

import inspect
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate
from transformers import TrainerCallback

from ..data.raw_rows import raw_columns
from ..models.lora import base_of
from ..models.preprocessing import Preprocessor
from .decoded import DecodedImages
from .teacher import TEACHER_COLUMN

_LABEL_COLUMNS = ("labels", "label")


def model_input_names(model: nn.Module) -> list[str]:
    """The arguments of `forward` that rows may fill, the main one first."""
    parameters = inspect.signature(base_of(model).forward).parameters.values()
    return [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name not in _LABEL_COLUMNS]


def has_labels(columns: Sequence[str], named: Sequence[str] | None) -> bool:
    return any(column in columns for column in (*(named or ()), *_LABEL_COLUMNS))


def find_label_column(columns: Sequence[str], named: Sequence[str] | None) -> str:
    candidates = [*(named or ()), *_LABEL_COLUMNS]
    for column in candidates:
        if column in columns:
            return column
    raise ValueError(
        f"No label column among {list(columns)}. Rename yours to 'label', or name it: CBAMRConfig(label_names=[...])."
    )


@dataclass
class Collator:
    """Yields the model's inputs, `labels`, and `groups` if there is a group column.

    A row's augmentation depends only on the seed, the epoch and the row's file. It is therefore the same with any
    number of workers or processes, and after resuming in the middle of an epoch.
    """

    input_names: list[str]
    preprocessor: Preprocessor | None
    label_names: Sequence[str] | None = None
    group_column: str | None = None
    group_codes: Mapping[Any, int] = field(default_factory=dict)
    seed: int | None = None
    needs_labels: bool = True
    # In shared memory, so that persistent workers see it change.
    epoch: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long).share_memory_())
    decoded: DecodedImages = field(default_factory=DecodedImages, init=False)

    def __call__(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        if not isinstance(rows[0], Mapping):
            rows = [{"image": row[0], "label": row[1]} for row in rows]
        batch = self._inputs(rows)
        if self.needs_labels or has_labels(list(rows[0]), self.label_names):
            label_column = find_label_column(list(rows[0]), self.label_names)
            batch["labels"] = default_collate([row[label_column] for row in rows])
        if TEACHER_COLUMN in rows[0]:
            batch[TEACHER_COLUMN] = torch.tensor([row[TEACHER_COLUMN] for row in rows])
        if self.group_column:
            groups = [row[self.group_column] for row in rows]
            codes = [self.group_codes.get(group.item() if isinstance(group, Tensor) else group, -1) for group in groups]
            batch["groups"] = torch.tensor(codes)
        return batch

    def _inputs(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        first, main = rows[0], self.input_names[0]
        if main in first:
            ready = [{name: row[name] for name in self.input_names if name in row} for row in rows]
            if self.preprocessor and self.preprocessor.modality == "text":
                return dict(self.preprocessor.processor.pad(ready, return_tensors="pt"))
            return default_collate([{name: torch.as_tensor(value) for name, value in row.items()} for row in ready])
        for name in ("pixel_values", *raw_columns(first, "image")):
            value = first.get(name)
            if name in first and (name == "pixel_values" or (isinstance(value, Tensor) and value.is_floating_point())):
                return {main: torch.stack([torch.as_tensor(row[name]) for row in rows])}

        modality = self.preprocessor.modality if self.preprocessor else None
        raw = list(raw_columns(first, modality))
        if not raw:
            raise ValueError(
                f"The model takes {main!r}, but the rows have {list(first)}. Give them that column, or raw inputs in "
                f"a column called {modality or 'image or text'}."
            )
        if self.preprocessor is None:
            raise ValueError(
                f"The column {raw[0]!r} holds raw inputs, but the model's preprocessing is unknown. Pass its image "
                "processor or tokenizer as processing_class."
            )
        items = [row[raw[0]] if len(raw) == 1 else (row[raw[0]], row[raw[1]]) for row in rows]
        return self._preprocess(self.preprocessor, items, [row.get("id") for row in rows])

    def _preprocess(self, preprocessor: Preprocessor, items: list[Any], ids: list[Any]) -> dict[str, Tensor]:
        if self.seed is None or preprocessor.modality == "text":
            return preprocessor.batch([preprocessor.prepare(item) for item in items])
        if not preprocessor.augments:
            return preprocessor.batch([self.decoded.get(item, preprocessor.prepare) for item in items])
        with _own_randomness():
            prepared = []
            for item, row_id in zip(items, ids, strict=True):
                seed = zlib.crc32(_identify(item, row_id), zlib.crc32(f"{self.seed}:{int(self.epoch)}".encode()))
                random.seed(seed)
                torch.default_generator.manual_seed(seed)
                prepared.append(preprocessor.transform(self.decoded.get(item, preprocessor.decode)))
            return preprocessor.batch(prepared)


def _identify(item: Any, row_id: Any) -> bytes:
    if row_id is not None:
        return repr(row_id).encode()
    if isinstance(item, Mapping):
        return item.get("bytes") or repr(item["path"]).encode()
    return item.tobytes() if hasattr(item, "tobytes") else repr(item).encode()


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Leave the generators as they were, so that dropout does not depend on which rows were loaded."""
    python_state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)


class EpochClock(TrainerCallback):
    """Tells a `Collator` the epoch."""

    def __init__(self, collator: Collator) -> None:
        self.collator = collator

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.collator.epoch.fill_(int(state.epoch or 0))
