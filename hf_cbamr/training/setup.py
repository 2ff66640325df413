"""Get a trainer's model and processor ready for its data."""

import os
from collections.abc import Mapping
from typing import Any

import datasets
from torch import Tensor
from transformers import set_seed

from ..data.raw_rows import as_raw_rows, raw_columns
from ..losses import output_names, resolve_head
from ..models.loading import load_model
from ..models.lora import add_adapters, base_of, refuse_unmergeable
from ..models.plain import find_processor
from ..models.preprocessing import modality_of
from ..models.processors import fit_processor, prepare_tokenizer
from .config import CBAMRConfig
from .history import learnt_at
from .inspection import few_rows

_STREAMED_ROWS = 64


def prepare_model(model: Any, peft_config: Any, dataset: Any, args: CBAMRConfig, labels: list[str]) -> tuple[Any, Any]:
    """The model, loaded if it is a name and with any adapters; and its processor, if it was loaded."""
    processor = None
    if isinstance(model, str | os.PathLike):
        name, row = os.fspath(model), _first_row(dataset)
        modality = "text" if "input_ids" in row or "text" in raw_columns(row).values() else "image"
        set_seed(args.seed)
        names = output_names(args.loss, labels, resolve_head(args.loss, args.head))
        model, processor = load_model(name, modality=modality, output_names=names)
        model.seen_rows = learnt_at(name)
    if peft_config is not None:
        if model is None:
            raise ValueError("peft_config needs a model. With model_init, add the adapters there.")
        model = add_adapters(model, peft_config)
    refuse_unmergeable(model)
    return model, processor


def prepare_processor(
    processor: Any, model: Any, dataset: Any, args: CBAMRConfig, label_columns: list[str] | None, *, may_uncrop: bool
) -> Any:
    """`processor`, or else the model's own, fitted to the rows. None if there is neither."""
    if processor is None and (processor := find_processor(base_of(model))) is None:
        return None
    modality, row = modality_of(processor), _first_row(dataset)
    if modality == "text" and hasattr(model, "config"):
        prepare_tokenizer(processor, model.config)
    # Where the user makes an image's tensor, the model's own preprocessing is the likeliest to match.
    if modality == "image" and any(
        isinstance(row.get(name), Tensor | list) for name in ("pixel_values", "image", "img")
    ):
        return fit_processor(processor, None, args.pixel_window, whole_image=False)
    rows = dataset if isinstance(dataset, datasets.Dataset) else few_rows(dataset, _STREAMED_ROWS)
    raw = as_raw_rows(rows, modality, label_columns)
    return fit_processor(processor, raw, args.pixel_window, whole_image=may_uncrop and raw is not None)


def _first_row(dataset: Any) -> Mapping[str, Any]:
    row = few_rows(dataset, 1)[0]
    return row if isinstance(row, Mapping) else {"image": row[0]}
