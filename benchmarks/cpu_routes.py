"""Models in float32, by this CPU's faster route and by torch's own, on random weights."""

from functools import partial
from typing import Any

import timm
import torch
from _timing import print_table, time_in_turn

from hf_cbamr.models.cpu_routes import fast_routes


def run(model: Any, inputs: torch.Tensor, trains: bool, reroutes: bool) -> None:
    with torch.set_grad_enabled(trains), fast_routes(model, {"inputs": inputs} if reroutes else {}):
        outputs = model.train(trains)(inputs)
    if trains:
        outputs.square().mean().backward()
        model.zero_grad()


def main() -> None:
    cases = {}
    for name, size, batch in (("resnet18", 64, 64), ("resnet18", 128, 16), ("rexnet_100", 64, 32)):
        model = timm.create_model(name)
        images = torch.randn(batch, 3, size, size)
        cases[f"{name}, {size} pixels"] = tuple(one.to(memory_format=torch.channels_last) for one in (model, images))
    rows = []
    for name, (model, inputs) in cases.items():
        rows.append([name, len(inputs)])
        for trains in (False, True):
            ways = {way: partial(run, model, inputs, trains, way == "routes") for way in ("torch", "routes")}
            seconds = time_in_turn(ways, 3)
            rows[-1].append(f"{seconds['torch'] / seconds['routes']:.2f}")
    print_table(["Times as fast", "Batch", "Scoring", "Training"], rows)


if __name__ == "__main__":
    main()
