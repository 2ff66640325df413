"""Write a torch scorer as an ONNX file with its preprocessing."""

import contextlib
import copy
import io
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..artifacts.staging import write_json
from ..losses import read_out
from ..models.plain import lay_out
from ..models.preprocessing import (
    GREY_INPUT,
    Preprocessor,
    added_settings,
    data_config_of,
    is_timm_processor,
    only_normalizes,
)
from .onnx_scorer import FORMAT_VERSION, ONNX_FILE, STEPS_FILE, TOKENIZER_FILE
from .torch_scorer import CutScorer

_RESAMPLING = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_PROBES = 24


class _Graph(torch.nn.Module):
    def __init__(self, scorer: CutScorer, names: list[str]) -> None:
        super().__init__()
        self.model = copy.deepcopy(scorer.model).cpu().eval()
        self.names = names
        self.loss = scorer.loss
        self.head = scorer.head
        self.num_classes = scorer.width + 1
        self.mirror = scorer.mirror
        lay_out(self.model, torch.contiguous_format)

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        logits = self.model(**dict(zip(self.names, tensors, strict=True))).logits
        if self.mirror:
            logits = (logits + self.model(tensors[0].flip(-1)).logits) / 2
        return read_out(self.loss, logits, self.num_classes, self.head)


def write_onnx(scorer: CutScorer, folder: Path) -> None:
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise ValueError("Exporting needs `pip install onnx onnxscript onnxruntime`.") from None
    example = Preprocessor(scorer.processor).example(torch.device("cpu"))
    write_json(folder / STEPS_FILE, describe_preprocessing(scorer, list(example)))
    if scorer.modality == "text":
        scorer.processor.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
    axes = dict.fromkeys((0, 1) if scorer.modality == "text" else (0,), torch.export.Dim.DYNAMIC)
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    # torch's fused attention leaves its output in a layout that the exporter cannot follow, as in Swin.
    plain_attention = sdpa_kernel(SDPBackend.MATH)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()), plain_attention:
        options: dict[str, Any] = {"input_names": list(example), "output_names": ["cut_scores"], "verbose": False}
        try:
            program: Any = torch.onnx.export(
                _Graph(scorer, list(example)).eval(),
                (list(example.values()),),
                dynamic_shapes=([axes] * len(example),),
                **options,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(f"torch cannot export this model to ONNX: {error.__cause__ or error}") from error
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        program.save(folder / ONNX_FILE, external_data=False)


def describe_preprocessing(scorer: CutScorer, inputs: list[str]) -> dict[str, Any]:
    processor = scorer.processor
    added = added_settings(processor)
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION, "modality": scorer.modality, "width": scorer.width}
    if scorer.modality == "text":
        padding = {
            "direction": processor.padding_side,
            "pad_id": processor.pad_token_id,
            "pad_token": processor.pad_token,
        }
        truncation = {"max_length": min(processor.model_max_length, 2**24), "direction": processor.truncation_side}
        return settings | {
            "inputs": inputs,
            "padding": padding,
            "truncation": truncation,
            "text_pairs": "text_pairs" in added,
        }

    config = data_config_of(processor)
    crop = list(config["input_size"][:0:-1])
    if is_timm_processor(processor):
        resize: Any = [math.floor(side / config["crop_pct"]) for side in crop]
        is_known = config["crop_mode"] == "squash" or (config["crop_mode"] == "center" and crop[0] == crop[1])
        resize = resize if config["crop_mode"] == "squash" else resize[0]
        settings |= {"library": "pillow", "resample": _RESAMPLING.get(config["interpolation"])}
    else:
        size = dict(processor.size)
        resize = size.get("shortest_edge") or [size["width"], size["height"]]
        if hasattr(processor, "crop_pct"):  # ConvNeXt's
            resize = int(resize / processor.crop_pct) if resize < 384 else [resize] * 2
        is_known = processor.resample in _RESAMPLING.values() and only_normalizes(processor) and GREY_INPUT not in added
        settings |= {"library": "torch", "resample": int(processor.resample)}
    if not is_known or settings["resample"] is None:
        raise ValueError(
            "This ranker's way of preparing images has no counterpart outside torch, so it cannot be exported."
        )
    settings |= {"resize": resize, "crop": crop, "mean": list(config["mean"]), "std": list(config["std"])}
    return settings | {
        "pixel_window": added.get("pixel_window"),
        "min_size": max(crop) if scorer.reduced_jpegs else None,
    }


def probe_inputs(scorer: CutScorer) -> list[Any]:
    """Made-up inputs of many shapes, on which an export is compared with its original."""
    rng = np.random.default_rng(0)
    if scorer.modality == "image":
        coarse = (rng.integers(256, size=(*rng.integers(2, 24, 2), 3), dtype=np.uint8) for _ in range(_PROBES))
        return [Image.fromarray(pixels).resize(rng.integers(20, 400, 2).tolist()) for pixels in coarse]
    tokens = (rng.integers(len(scorer.processor), size=rng.integers(1, 80)) for _ in range(_PROBES))
    texts = [f"a {scorer.processor.decode(ids, skip_special_tokens=True)}" for ids in tokens]
    return list(zip(texts, texts[::-1], strict=True)) if scorer.takes_pairs else texts
