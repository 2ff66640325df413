import shutil
import warnings

import pytest
from datasets import ClassLabel, Image
from support.pictures import labels_of, rows_of, write_classes, write_picture

from hf_cbamr import load_data
from hf_cbamr.data.cache import cache_dir
from hf_cbamr.modalities import modality

GRADES = ["none", "mild", "severe"]


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", GRADES)


def test_class_folders_give_paths_and_ranked_labels(photos):
    with warnings.catch_warnings(action="error", category=UserWarning):
        splits = load_data(photos, labels=GRADES)
    assert splits.num_rows == {"train": 15, "validation": 3, "test": 3}
    assert splits["test"].column_names == ["image", "label", "id", "subject", "cbamr_origin"]
    assert splits["test"].features["label"] == ClassLabel(names=GRADES)
    assert rows_of(splits, "label") == {f"{grade}/{index}.jpg": grade for grade in GRADES for index in range(7)}
    assert splits["test"][0]["image"].size == (8, 8)
    for row in splits["train"].cast_column("image", Image(decode=False)):
        assert row["image"] == {"bytes": None, "path": str(photos / row["id"])}


def test_numeric_folders_sort_as_numbers_and_names_need_an_order(tmp_path, photos):
    assert labels_of(load_data(write_classes(tmp_path / "numbers", ["1", "10", "2"]))) == ["1", "2", "10"]
    with pytest.raises(ValueError, match="'mild', 'none', 'severe' have no evident order"):
        load_data(photos)


def test_reversing_changes_the_ranks_and_nothing_else(photos):
    plain, backward = (load_data(photos, labels=GRADES, reverse=reverse) for reverse in (False, True))
    assert labels_of(backward) == GRADES[::-1]
    assert rows_of(backward, "split", "label") == rows_of(plain, "split", "label")


def test_an_archive_with_a_wrapper_folder_and_clutter_gives_the_same_splits(tmp_path, photos):
    expected = rows_of(load_data(photos, labels=GRADES), "split", "subject")
    for name in (".DS_Store", "mild/._0.jpg", "__MACOSX/mild/0.jpg", "none/Thumbs.db", "README.md"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("clutter")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "photos")
    (photos / "mild" / "loop").symlink_to(photos)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for source in (photos, archive):
            assert rows_of(load_data(source, labels=GRADES), "split", "subject") == expected


def test_added_and_changed_files_are_noticed_and_only_they_are_read(photos, monkeypatch):
    before = rows_of(load_data(photos, labels=GRADES), "subject")
    added = write_picture(photos / "mild" / "day 2" / "Ärger 写真.JPG")
    changed = write_picture(photos / "none" / "0.jpg", size=(16, 16))
    opened = []
    open_image = modality.decode_image
    monkeypatch.setattr(modality, "decode_image", lambda image, min_size: open_image(opened.append(image) or image))
    after = rows_of(load_data(photos, labels=GRADES), "subject")
    assert sorted(opened) == [str(added), str(changed)]
    assert {name for name in after if after[name] != before.get(name)} == {"mild/day 2/Ärger 写真.JPG", "none/0.jpg"}


def test_a_damaged_cache_is_rebuilt(photos):
    before = rows_of(load_data(photos, labels=GRADES), "split")
    for record in (cache_dir() / "checked").iterdir():
        record.write_text('{"cut sh')
    assert rows_of(load_data(photos, labels=GRADES), "split") == before


def test_a_truncated_image_is_named_or_skipped_and_never_replaced(photos):
    path = write_picture(photos / "mild" / "3.jpg", size=(600, 600))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=r"(?s)1 of 21 images.*mild/3\.jpg.*--skip_unreadable"):
        load_data(photos, labels=GRADES)
    with pytest.warns(UserWarning, match="Skipped 1 of 21"):
        subjects = rows_of(load_data(photos, labels=GRADES, skip_unreadable=True), "subject")
    assert len(set(subjects.values())) == len(subjects) == 20 and "mild/3.jpg" not in subjects


@pytest.mark.parametrize("seed", range(4))
def test_identical_files_share_a_split_and_are_reported(photos, seed):
    for index in range(3):
        shutil.copy(photos / "none" / f"{index}.jpg", photos / ("severe" if index else "none") / f"copy{index}.jpg")
    with pytest.warns(UserWarning, match="6 rows fall in 3 groups of identical inputs, 2 of them with conflicting"):
        rows = rows_of(load_data(photos, labels=GRADES, seed=seed), "subject", "split")
    assert len(rows) == 24 and len(set(rows.values())) == 21


def test_split_folders_are_respected_and_their_leaks_reported(tmp_path):
    for split in ("Train", "val"):
        write_classes(tmp_path / split, ["1", "2"])
    shutil.copy(tmp_path / "val/1/0.jpg", tmp_path / "Train/1/leak.jpg")
    with pytest.warns(UserWarning, match="leak: 1 held-out rows.*val/1/0.jpg"):
        rows = rows_of(load_data(tmp_path), "split")
    assert "val/1/0.jpg" not in rows
    assert {(name.partition("/")[0], split) for name, split in rows.items()} == {
        ("Train", "train"),
        ("Train", "test"),
        ("val", "validation"),
    }


@pytest.mark.parametrize("inner", ["", "visit"])
def test_new_data_for_a_ranker_may_hold_one_class(tmp_path, inner):
    write_picture(tmp_path / "none" / inner / "a.jpg")
    splits = load_data(tmp_path, labels=GRADES[::-1], split=False)
    assert list(splits) == ["test"] and list(splits["test"]["label"]) == [2]


def test_nothing_is_left_out_in_silence(photos):
    (photos / "mild" / "notes.docx").write_text("")
    with pytest.warns(UserWarning, match=r"notes\.docx"):
        load_data(photos, labels=GRADES)
    with pytest.raises(ValueError, match=r"'severe' \(7 rows\)"):
        load_data(photos, labels=GRADES[:2])
    with pytest.warns(UserWarning, match="split has no rows of 'fatal'"):
        load_data(photos, labels=[*GRADES, "fatal"])
    write_picture(photos / "loose.jpg")
    with pytest.raises(ValueError, match=r"no class folder: loose\.jpg"):
        load_data(photos, labels=GRADES)


@pytest.mark.parametrize(("source", "message"), [("utkfaces", "Did you mean"), ("a/b.csv", "no table a/b")])
def test_a_mistyped_source(source, message):
    with pytest.raises(FileNotFoundError, match=message):
        load_data(source)
