"""The files that releases wrote, with the weights and pictures that belong to them. Both come from formulas."""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from safetensors.numpy import save_file

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"
FORMAT_2, FORMAT_3 = FORMAT_1.with_name("format_2"), FORMAT_1.with_name("format_3")
# The command of the stored run and of the stored checkpoint, but for the learning rate and the folder.
_TRAIN = """train --dataset photos --labels none mild severe --model base --preset fast --image_size 32 --optim sgd
    --target_fpr 0.4 --augment none --bf16 false --cache_size 4 --per_device_train_batch_size 8 --max_steps 4
    --save_steps 2 --load_best_model_at_end false --disable_tqdm true"""
TRAIN = _TRAIN.split()


def tensor(name, shape):
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, dtype=np.int64)
    steps = np.arange(math.prod(shape))
    waves = np.sin(zlib.crc32(name.encode()) % 1000 + 0.37 * steps + steps**2 % 101).reshape(shape)
    if len(shape) > 1:
        return (2 * waves / math.sqrt(math.prod(shape[1:]))).astype(np.float32)
    return (waves / 4 + name.endswith(("weight", "running_var"))).astype(np.float32)


def expected(name):
    return json.loads((FORMAT_1 / f"{name}.json").read_text())


def write_weights(folder, model="base"):
    weights = {name: tensor(name, shape) for name, shape in expected(model)["shapes"].items()}
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def restore(name, folder, model="base", source=FORMAT_1):
    """A copy of a stored folder, with weights beside each config.json."""
    shutil.copytree(source / name, folder)
    for config in Path(folder).rglob("config.json"):
        write_weights(config.parent, model)
    return Path(folder)


def picture(index):
    row, column, channel = np.indices((45, 60, 3))
    return Image.fromarray(((index + 1) * (row + 2 * column) + 70 * index * channel).astype(np.uint8))


def write_inputs(folder):
    """`photos` and the model `base`. PPM files have the same bytes with any Pillow."""
    write_photos(Path(folder, "photos"), range(105))
    restore("base", Path(folder, "base"))


def write_photos(folder, indices):
    for index in indices:
        path = Path(folder, ("none", "mild", "severe")[index % 3], f"{index}.ppm")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(index).save(path)
    return str(folder)


def graded_texts():
    """Rows with subjects, repeated texts and a rare class."""
    rows = range(240)
    return {
        "text": [f"text {row % 230}" for row in rows],
        "label": [row % 7 % 3 if row % 40 else 3 for row in rows],
        "patient": [f"p{row // 2}" for row in rows],
    }


def split_letters(splits):
    """The first letter of each row's split, in the order of the rows."""
    letters = {"train": "T", "validation": "v", "calibration": "c", "test": "t"}
    rows = [(int(name.split(":")[1]), letters[split]) for split in splits for name in splits[split]["id"]]
    return "".join(letter for _, letter in sorted(rows))


def score_pool():
    """Unlabelled scores, and each row's true class."""
    rows = np.arange(1500)
    table = pd.DataFrame({"id": [f"r{row}" for row in rows], "score": (rows * 7919 % 1501 + 900 * (rows % 20 == 0))})
    return table, dict(zip(table["id"], np.where(rows % 20 == 0, "bad", "ok"), strict=True))
