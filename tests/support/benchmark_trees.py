"""Generated pictures, laid out as each benchmark's publisher ships the real ones."""

import shutil
import zipfile
from pathlib import Path

from support.pictures import write_picture

AGES = {0: "0-3", 3: "0-3", 4: "4-12", 12: "4-12", 13: "13-19", 19: "13-19", 20: "20-30", 30: "20-30"}
AGES |= {31: "31-45", 45: "31-45", 46: "46-60", 60: "46-60", 61: "61+", 116: "61+"}


def pack(folder, kind="zip"):
    return Path(shutil.make_archive(folder, kind, folder))


def utkface(folder):
    """Write UTKFace/ and return {id: label}."""
    names = {f"{age}_{gender}_2_2017010{gender}.jpg.chip.jpg": AGES[age] for age in AGES for gender in (0, 1)}
    for name in names:
        write_picture(folder / "UTKFace" / name)
    return names


def utkface_on_kaggle(folder):
    utkface(folder / "utkface_aligned_cropped")
    write_picture(folder / "crop_part1" / "9_0_0_2016.jpg.chip.jpg")
    return utkface(folder)


def age_prediction(folder):
    names = {f"{split}/{age:03d}/{i}.jpg": AGES[age] for age in AGES for split, i in (("train", 1), ("test", 2))}
    for name in names:
        write_picture(folder / "age_prediction_up" / "age_prediction" / name)
    write_picture(folder / "20-50" / "20-50" / "train" / "20" / "9.jpg")
    return names


def dr(folder, scratch):
    """Write the zipped labels and the five parts of train.zip into `folder`, and return {id: grade}."""
    grades = {f"{patient}_{eye}": (patient + (eye == "left")) % 5 for patient in range(30) for eye in ("left", "right")}
    for name in grades:
        write_picture(scratch / "train" / f"{name}.jpeg")
    content = pack(scratch).read_bytes()
    size = len(content) // 5 + 1
    folder.mkdir(exist_ok=True)
    for part in range(5):
        (folder / f"train.zip.00{part + 1}").write_bytes(content[part * size : (part + 1) * size])
    with zipfile.ZipFile(folder / "trainLabels.csv.zip", "w") as archive:
        archive.writestr("trainLabels.csv", "image,level\n" + "".join(f"{k},{v}\n" for k, v in grades.items()))
    return {f"{name}.jpeg": grade for name, grade in grades.items()}
