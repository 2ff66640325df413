import shutil

import pytest
from support.identities import write_identities

from hf_cbamr.pairs import load_identities
from hf_cbamr.pairs.identities import locate


def people(splits):
    return {split: {name.split("/")[0] for name in rows["id"]} for split, rows in splits.items()}


def test_nobody_is_in_two_splits_and_calibration_comes_out_of_train(tmp_path):
    write_identities(tmp_path, 20, 2)
    splits = load_identities(tmp_path)
    plain, calibrated = people(splits), people(load_identities(tmp_path, calibration_size=0.25))
    assert {split: len(names) for split, names in plain.items()} == {"train": 10, "validation": 4, "test": 6}
    assert len(set.union(*plain.values())) == 20
    assert (plain["test"], plain["validation"]) == (calibrated["test"], calibrated["validation"])
    assert plain["train"] - calibrated["train"] == calibrated["calibration"]
    assert people(load_identities(tmp_path, seed=1)) != plain
    row = splits["test"][0]
    assert row["id"].startswith(splits["test"].features["label"].int2str(row["label"]) + "/")


def test_identities_that_share_a_picture_are_one_person_and_the_copy_is_left_out(tmp_path):
    write_identities(tmp_path, 9, 2)
    shutil.copy(tmp_path / "p0/0.png", tmp_path / "p1/copy.png")
    with pytest.warns(UserWarning, match="1 exact copies.*p1/copy.png"), pytest.warns(match="Merged p1 into p0"):
        splits = load_identities(tmp_path)
    assert sum(splits.num_rows.values()) == 18 and splits["train"].features["label"].num_classes == 8


@pytest.mark.parametrize(
    ("count", "per_identity", "options", "message"),
    [
        (1, 3, {}, "only one identity"),
        (5, 2, {}, "5 identities"),
        (8, 1, {}, "no positive pair"),
        (8, 2, {"test_size": 0.9}, "sum below 1"),
    ],
)
def test_too_little_data_is_refused(tmp_path, count, per_identity, options, message):
    with pytest.raises(ValueError, match=message):
        load_identities(write_identities(tmp_path, count, per_identity), **options)


def test_missing_orl_says_where_to_put_it(monkeypatch):
    monkeypatch.delenv("HF_CBAMR_DATA", raising=False)
    with pytest.raises(FileNotFoundError, match="--data_dir"):
        locate("orl", None)


@pytest.mark.real_data
def test_orl_has_forty_people():
    assert load_identities(locate("orl", None)).num_rows == {"train": 200, "validation": 80, "test": 120}
