"""How much longer each command takes on ten times the rows, in each container. The models are tiny."""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import transformers
from _timing import print_table
from PIL import Image

from hf_cbamr import workflows

WORDS = [f"w{index}" for index in range(200)]
SAVERS: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "parquet": lambda rows, path: rows.to_parquet(path),
    "xlsx": lambda rows, path: rows.to_excel(path, index=False),
}


def save_text_model(folder: Path) -> str:
    vocab = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(vocab), **size)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    return str(folder)


def make_data(container: str, count: int, seed: int, folder: Path) -> Any:
    rng = np.random.default_rng([seed, count])
    labels = np.arange(count) % 3
    if container == "image folders":
        for row, label in enumerate(labels):
            home = folder / f"photos-{seed}" / str(label)
            home.mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(home / f"{seed}-{row}.png")
        return folder / f"photos-{seed}"
    texts = [" ".join(words) for words in rng.choice(WORDS, (count, 8))]
    rows = pd.DataFrame({"text": texts, "label": labels, "patient": [f"{seed}-{row // 2}" for row in range(count)]})
    if container == "DataFrame":
        return rows
    path = folder / f"rows-{seed}.{container}"
    SAVERS[container](rows, path)
    return path


def time_commands(container: str, count: int, folder: Path) -> dict[str, float]:
    os.environ["HF_CBAMR_CACHE"] = str(folder / "cache")
    old = make_data(container, count, 0, folder)
    new = make_data(container, count, 1, folder)
    run = folder / "run"
    model: dict[str, Any] = {"model": save_text_model(folder / "base")}
    if container == "image folders":
        model = {"model": "test_resnet", "pretrained": False, "image_size": 32}
    quick = {"preset": "fast", "num_train_epochs": 1, "target_fpr": 0.2, "disable_tqdm": True, "logging_strategy": "no"}
    commands = {
        "train": lambda: workflows.train(old, output_dir=run, **model, **quick),
        "predict": lambda: workflows.predict(run, new, output=folder / "grades.csv"),
        "evaluate": lambda: workflows.evaluate(run, new, output_dir=folder / "evaluation"),
        "calibrate": lambda: workflows.calibrate(run, new, output_dir=folder / "again"),
        "audit": lambda: workflows.audit(new, model=str(run), output_dir=folder / "audit"),
        "monitor": lambda: workflows.monitor(run, new, output_dir=folder / "watch"),
        "monitor, no new rows": lambda: workflows.monitor(run, new, output_dir=folder / "watch"),
    }
    seconds = {}
    for name, command in commands.items():
        start = time.process_time()
        command()
        seconds[name] = time.process_time() - start
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--containers", nargs="+", default=[*SAVERS, "DataFrame", "image folders"])
    args = parser.parse_args()
    table = []
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for container in args.containers:
        with tempfile.TemporaryDirectory() as scratch:
            counts = (200, args.rows, 10 * args.rows)  # the first warms up
            _, few, many = (time_commands(container, n, Path(tempfile.mkdtemp(dir=scratch))) for n in counts)
        table.append([container, *(f"{many[name] / few[name]:.1f} ({many[name]:.1f} s)" for name in few)])
    print_table([f"From {args.rows:,} to {10 * args.rows:,} rows", *few], table)


if __name__ == "__main__":
    main()
