import hashlib
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import benchmark_trees as trees
from support.pictures import labels_of, rows_of, write_picture

from hf_cbamr import load_benchmark, load_data
from hf_cbamr.data.benchmarks import BENCHMARKS
from hf_cbamr.data.options import DataOptions
from hf_cbamr.data.splits import assign_folds


def test_utkface_is_the_same_from_a_folder_an_archive_and_kaggles_copy(tmp_path, monkeypatch):
    labels = trees.utkface(tmp_path / "plain")
    trees.utkface_on_kaggle(tmp_path / "kaggle")
    (tmp_path / "utkface").mkdir()
    archive = trees.pack(tmp_path / "plain", "gztar").rename(tmp_path / "utkface" / "UTKFace.tar.gz")
    monkeypatch.setenv("HF_CBAMR_DATA", str(tmp_path))
    expected = load_benchmark("utkface")
    assert rows_of(expected, "label") == labels
    for place in (
        tmp_path,
        archive,
        tmp_path / "plain" / "UTKFace",
        tmp_path / "kaggle",
        trees.pack(tmp_path / "kaggle"),
    ):
        assert rows_of(load_benchmark("utkface", place), "split") == rows_of(expected, "split")
    assert os.listdir(archive.parent) == [archive.name]


def test_utkface_names_with_slips_keep_their_age(tmp_path):
    expected = {
        "61_3_20170109150557335.jpg": ("61+", None, None),
        "61_1_20170109142408075.jpg": ("61+", None, None),
        "39_1_20170116174525125.jpg": ("31-45", None, None),
        "53__0_20170116184028385.jpg": ("46-60", None, None),
        "24_0_1_20170116220224657 .jpg": ("20-30", "male", "black"),
        "55_1_3_20170116232725357jpg.chip.jpg": ("46-60", "female", "indian"),
    }
    for name in expected:
        write_picture(tmp_path / name)
    assert rows_of(DataOptions("utkface", tmp_path).load(split=False), "label", "gender", "race") == expected


def test_a_rankers_reversed_labels_and_new_bins_apply_to_a_benchmark(tmp_path):
    trees.utkface(tmp_path)
    trained = load_benchmark("utkface", tmp_path, reverse=True)
    again = DataOptions("utkface", tmp_path, labels_of(trained)).load()
    assert labels_of(again)[0] == "61+" and rows_of(again, "split", "label") == rows_of(trained, "split", "label")
    assert Counter(rows_of(DataOptions("utkface", tmp_path, bins=[18]).load(), "label").values()) == {
        "<18": 10,
        "18+": 18,
    }


def test_dr_from_its_five_parts_keeps_each_patient_in_one_split(tmp_path):
    grades = trees.dr(tmp_path / "dr", tmp_path / "scratch")
    for unwanted in ("test.zip.001", "sample.zip"):
        (tmp_path / "dr" / unwanted).write_text("never opened")
    write_picture(tmp_path / "dr" / "sample" / "0_left.jpeg")
    everything = trees.pack(tmp_path / "dr").rename(tmp_path / "diabetic-retinopathy-detection.zip")
    for place in (tmp_path / "dr", tmp_path / "dr" / "train.zip.001", everything):
        splits = load_benchmark("dr", place)
        assert rows_of(splits, "label") == {name: labels_of(splits)[grade] for name, grade in grades.items()}
        assert len({(name.partition("_")[0], split) for name, split in rows_of(splits, "split").items()}) == 30


def test_dr_names_a_missing_image(tmp_path):
    trees.dr(tmp_path / "dr", tmp_path / "dr" / "unpacked")
    (tmp_path / "dr" / "unpacked" / "train" / "7_left.jpeg").unlink()
    with pytest.raises(ValueError, match=r"unpacked/train/7_left\.jpeg"):
        load_benchmark("dr", tmp_path / "dr")


def test_age_prediction_pools_its_two_folders_and_leaves_out_the_second_tree(tmp_path):
    labels = trees.age_prediction(tmp_path / "archive")
    for place in (tmp_path / "archive", trees.pack(tmp_path / "archive")):
        assert rows_of(load_benchmark("age_prediction", place), "label") == labels


def test_nsfw_reads_three_classes_from_either_layout_but_not_both(tmp_path):
    for name in ("drawings", "hentai", "neutral", "porn", "sexy"):
        for index in range(4):
            write_picture(tmp_path / "raw_data" / name / "IMAGES" / f"{index}.jpg", key=(name, index))
            write_picture(tmp_path / "data" / ("train" if index else "test") / name / f"{index}.jpg", key=(name, index))
    (tmp_path / "data" / "train" / "sexy" / "dead.jpg").write_text("<html>")
    with pytest.warns(UserWarning, match="Skipped 1 of 13"):
        both = load_benchmark("nsfw", tmp_path, skip_unreadable=True)
    raw = load_benchmark("nsfw", tmp_path / "raw_data")
    assert labels_of(raw) == ["neutral", "sexy", "porn"]
    assert sorted(rows_of(both, "subject", "label", "split").values()) == sorted(
        rows_of(raw, "subject", "label", "split").values()
    )


def test_retinamnist_keeps_its_official_splits_and_pixels(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {f"{key}_images": rng.integers(0, 256, (5, 28, 28, 3), dtype=np.uint8) for key in ("train", "val", "test")}
    arrays |= {f"{key}_labels": rng.permutation(5)[:, None] for key in ("train", "val", "test")}
    np.savez(tmp_path / "retinamnist.npz", **arrays)
    validation = load_benchmark("retinamnist", tmp_path)["validation"]
    assert np.array_equal([np.array(image) for image in validation["image"]], arrays["val_images"])
    assert list(validation["label"]) == arrays["val_labels"].ravel().tolist()


@pytest.mark.slow
def test_elpv_comes_from_its_package():
    pytest.importorskip("elpv_dataset")
    counts = Counter(rows_of(load_benchmark("elpv"), "label").values())
    assert counts == {"0%": 1508, "33%": 295, "67%": 106, "100%": 715}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_wrong_folder_says_what_to_fetch(tmp_path, name):
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(FileNotFoundError, match=r"it holds notes\.txt\. Get .*--data_dir"):
        load_benchmark(name, tmp_path)


@pytest.mark.real_data
def test_real_utkface_has_the_splits_that_published_figures_use():
    with pytest.warns(UserWarning, match="765 rows fall in 375 groups of identical inputs, 93 of"):
        splits = load_benchmark("utkface", calibration_size=0.1, link_copies=False)
    counts = Counter(rows_of(splits, "label").values())
    assert [counts[name] for name in labels_of(splits)] == [1894, 1519, 1180, 8068, 5434, 3216, 2397]
    contents = ["|".join(dataset[:]["id"]).encode() for dataset in splits.select_columns("id").values()]
    contents.append(assign_folds(splits["train"], 5, 42).tobytes())
    digests = [hashlib.sha256(content).hexdigest()[:12] for content in contents]
    assert digests == ["bde845da3b35", "9156c04a50f1", "521f7d5aafab", "d779294d54d2", "66a7972f7b2a"]


@pytest.mark.real_data
def test_real_dr_labels_with_generated_images(tmp_path):
    table = Path(shutil.copy(Path(os.environ["HF_CBAMR_DATA"], "dr", "trainLabels.csv"), tmp_path))
    content = write_picture(tmp_path / "train" / "10_left.jpeg").read_bytes()
    for line in table.read_text().splitlines()[1:]:  # Bytes after a JPEG's end make each file distinct.
        (tmp_path / "train" / f"{line.partition(',')[0]}.jpeg").write_bytes(content + line.encode())
    splits = load_benchmark("dr", tmp_path)
    rows = rows_of(splits, "subject", "split")
    assert (len(rows), len(set(rows.values()))) == (35126, 17563)
    shares = np.bincount(splits["test"]["label"]) / [25810, 2443, 5292, 873, 708]
    assert shares == pytest.approx(0.15, abs=0.02)  # Not exact: some patients have two grades.


@pytest.mark.real_data
def test_real_official_splits():
    assert load_benchmark("retinamnist").num_rows == {"train": 1080, "validation": 120, "test": 400}
    with pytest.warns(UserWarning, match="leak: 4 held-out rows"):
        sst5 = load_data(Path(os.environ["HF_CBAMR_DATA"], "sst5"))
    assert sst5.num_rows == {"train": 8544, "validation": 1099, "test": 2208}
