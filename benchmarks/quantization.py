"""What `export --quantize` gains in speed and costs in recall, for pretrained backbones with a trained head."""

import argparse
import logging
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from _timing import print_table, time_in_turn

from hf_cbamr import Ranker, workflows
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.splits import read_column

# The model, the data and the side of the images.
CASES = {
    "EfficientNet-B0": ("timm/efficientnet_b0.ra_in1k", "utkface", 160),
    "ResNet-18": ("timm/resnet18.a1_in1k", "utkface", 128),
    "DINOv2-small": ("facebook/dinov2-small", "utkface", 112),
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", "{data}/sst5", None),
}
ROWS = 3000
HIDDEN_ROWS = 1500
TIMED_ROWS = 64
FPR = 0.05


def measure(name: str, folder: Path) -> list[str]:
    model, source, size = CASES[name]
    bins = [20, 35, 50] if size else None
    rows = DataOptions(source.format(data=os.environ["HF_CBAMR_DATA"]), bins=bins).load(split=False)["test"].shuffle(0)
    given = rows.select(range(ROWS))
    hidden = rows.select(range(ROWS, ROWS + HIDDEN_ROWS))
    options = {"model": model, "frozen": True, "target_fpr": FPR} | ({"image_size": size} if size else {})
    if not (folder / "float32/ranker.json").exists():
        workflows.train(given, preset="auto", output_dir=folder / "torch", overwrite=True, **options)
        workflows.export(folder / "torch", output_dir=folder / "float32")
    workflows.export(
        folder / "torch", given, output_dir=folder / "int8", quantize=True, max_recall_loss=1, overwrite=True
    )
    rankers = {kind: Ranker.from_pretrained(folder / kind) for kind in ("float32", "int8")}
    labels = np.array(read_column(hidden, "label"))
    recalls = []
    for ranker in rankers.values():
        grades = ranker.calibration.grades(ranker.score(hidden))
        recalls.append(100 * np.mean([np.mean(grades[labels > cut] > cut) for cut in range(labels.max())]))
    calls = {kind: partial(ranker.predict, hidden.select(range(TIMED_ROWS))) for kind, ranker in rankers.items()}
    seconds = time_in_turn(calls, 3)
    return [name, *(f"{recall:.1f}" for recall in recalls), f"{seconds['float32'] / seconds['int8']:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/quantization"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_cbamr.scorers.quantize").setLevel(logging.INFO)
    table = [measure(name, args.output_dir / name) for name in args.models]
    print_table(["Model", "Recall in float32", "Recall in int8", "Times as fast"], table)


if __name__ == "__main__":
    main()
