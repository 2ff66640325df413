"""Small generated images, no two alike."""

import zlib

import numpy as np
from PIL import Image


def write_picture(path, key=None, size=(8, 8)):
    """Write noise that depends only on `key`, by default the file's name and its folder's."""
    seed = zlib.crc32(str(path.parts[-2:] if key is None else key).encode())
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG" if path.suffix.lower() == ".png" else "JPEG")
    return path


def write_classes(folder, classes, count=7):
    for name in classes:
        for index in range(count):
            write_picture(folder / name / f"{index}.jpg", key=(folder.name, name, index))
    return folder


def rows_of(splits, *columns):
    """{id: the row's values}, where "split" is the name of its split and "label" that of its class."""
    rows = {}
    for split, dataset in splits.items():
        names = dataset.features["label"].names
        for row in dataset.remove_columns([name for name in dataset.column_names if name == "image"]).to_list():
            row |= {"split": split, "label": names[row["label"]]}
            assert row["id"] not in rows
            rows[row["id"]] = row[columns[0]] if len(columns) == 1 else tuple(row[name] for name in columns)
    return rows


def labels_of(splits):
    return splits["test"].features["label"].names
