"""Diabetic Retinopathy Detection (Kaggle, 2015): ``<patient>_{left,right}.jpeg``, graded 0 to 4."""

import os
from pathlib import Path

from ..files import is_image
from ..readers.archives import extract
from ..readers.tables import read_table
from ..rows import Listing, Row
from .base import Benchmark, Files

_LABELS = ("no DR", "mild", "moderate", "severe", "proliferative")
_GRADES = {str(grade): label for grade, label in enumerate(_LABELS)}


def _read(files: Files) -> Listing | None:
    by_name = {name.rpartition("/")[2]: path for name, path in files.items()}
    if "trainLabels.csv" in by_name:
        table_path = Path(by_name["trainLabels.csv"])
    elif "trainLabels.csv.zip" in by_name:
        table_path = extract(by_name["trainLabels.csv.zip"]) / "trainLabels.csv"
    else:
        return None
    table = read_table(table_path, expected=("image", "level"))
    if not {"image", "level"} <= set(table.columns):
        raise ValueError(f"{table_path} should have the columns image and level; it has {', '.join(table.columns)}.")

    # Kaggle's sample/ repeats a few training images, and must not pass for all of them.
    images = {name.rpartition(".")[0]: path for name, path in by_name.items() if is_image(name)}
    homes = {os.path.dirname(images[name]) for name in table["image"] if name in images}
    homes = {home for home in homes if os.path.basename(home) != "sample"}
    if not homes:
        return None
    home = min(homes)
    rows = []
    for name, level in zip(table["image"], table["level"], strict=True):
        # A missing image keeps its row, to be reported as unreadable.
        path = images.get(name, f"{home}/{name}.jpeg")
        patient = name.partition("_")[0]
        rows.append(Row(f"{name}.jpeg", path, _GRADES.get(level, level), subject=patient))
    return Listing(rows)


DR = Benchmark(
    title="Diabetic Retinopathy Detection",
    labels=_LABELS,
    cache_size=512,
    terms="The images (EyePACS) are under the rules of Kaggle's competition diabetic-retinopathy-detection.",
    homepage="https://www.kaggle.com/c/diabetic-retinopathy-detection",
    citation="EyePACS and the California Healthcare Foundation. Diabetic Retinopathy Detection. Kaggle, 2015.",
    read=_read,
    fetch=(
        "train.zip.001 to .005 and trainLabels.csv.zip from https://www.kaggle.com/c/diabetic-retinopathy-detection "
        "(sign in and accept its rules)"
    ),
    archives=r"^train\.|diabetic|archive",
    kaggle_competition=(
        "diabetic-retinopathy-detection",
        ("trainLabels.csv.zip", *(f"train.zip.00{part}" for part in range(1, 6))),
    ),
)
