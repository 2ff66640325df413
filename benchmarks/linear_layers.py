"""Transformers in float32, with their linear layers through oneDNN and through torch's default, on random weights."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from _timing import print_table, time_in_turn

from hf_cbamr.models.onednn import _ThroughOneDNN

_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SMALL = {"hidden_size": 384, "num_attention_heads": 6}


def run(model: Any, inputs: torch.Tensor, trains: bool, route: Any) -> None:
    with torch.set_grad_enabled(trains), route():
        outputs = model(inputs).last_hidden_state
    if trains:
        outputs.square().mean().backward()


def main() -> None:
    images, texts = torch.randn(16, 3, 168, 168), torch.randint(2, 100, (16, 32))
    cases = {
        "DINOv2-small, 168 pixels": (transformers.Dinov2Config(image_size=168, **_SMALL), images),
        "RoBERTa-base, 32 tokens": (transformers.RobertaConfig(**_NO_DROPOUT), texts),
    }
    rows = []
    for name, (config, inputs) in cases.items():
        model, ratios = transformers.AutoModel.from_config(config), []
        for trains in (False, True):
            routes = {"torch": nullcontext, "oneDNN": _ThroughOneDNN}
            seconds = time_in_turn({key: partial(run, model, inputs, trains, one) for key, one in routes.items()}, 3)
            ratios.append(f"{seconds['torch'] / seconds['oneDNN']:.2f}")
        rows.append([name, *ratios])
    print_table(["Times as fast, in batches of 16", "Scoring", "Training"], rows)


if __name__ == "__main__":
    main()
