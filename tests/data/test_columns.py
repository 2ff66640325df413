import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from support.pictures import labels_of, rows_of, write_picture

from hf_cbamr import load_data, workflows
from hf_cbamr.cli.flags import given_options, parser_for
from hf_cbamr.data.options import DataOptions
from hf_cbamr.modalities.images import open_image


def reviews(count=30, start=0):
    numbers = range(start, start + count)
    return pd.DataFrame({"text": [f"review {i}" for i in numbers], "label": [(1, 2, 10)[i % 3] for i in numbers]})


def by_text(splits):
    return {text: rest for text, *rest in rows_of(splits, "text", "label", "split").values()}


def paths_in(splits):
    return [image["path"] for image in splits["test"].cast_column("image", Image(decode=False))["image"]]


def from_flags(*argv, **overrides):
    options = given_options(parser_for(workflows.evaluate).parse_args(["model", *map(str, argv)]))
    data = DataOptions.take(options.pop("dataset", None), options)
    return (
        replace(data, labels=overrides.pop("labels"), reverse=False).load(**overrides)
        if "labels" in overrides
        else data.load(**overrides)
    )


@pytest.fixture
def visits(tmp_path):
    lines = ["Clinic export", "", "File Name;Age;Patient;Sex;Notes"]
    for index in range(60):
        write_picture(tmp_path / "scans" / f"{index}.png")
        patient, sex = f"{'Pp'[index % 2]}{index // 2}", ("female", "Female", "male", "", "female", "male")[index % 6]
        lines.append(f"scans\\{index}.png;{index},5;{patient};{sex};seen")
    (tmp_path / "visits.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return tmp_path / "visits.csv"


def test_flags_name_the_columns_and_bin_the_ages(visits):
    flags = ["--label_column", "age", "--subject_column", "patient", "--group_columns", "sex", "--bins", "20,40"]
    splits = from_flags("--dataset", visits, *flags)
    assert splits["train"].column_names == ["image", "label", "id", "subject", "sex", "cbamr_origin"]
    rows = rows_of(splits, "label", "subject", "sex")
    assert rows["scans/19.png"] == ("<20", "P9", "female")
    assert rows["scans/21.png"] == ("20 to <40", "P10", None)
    assert len(set(rows_of(splits, "subject", "split").values())) == 30
    assert rows_of(from_flags("--dataset", visits, *flags, "--split_seed", 1), "split") != rows_of(splits, "split")


@pytest.mark.parametrize("repeated", [[], ["--bins", 20, 40, "--reverse"]])
def test_a_rankers_labels_read_new_data_with_or_without_the_training_flags(visits, repeated):
    flags = ["--dataset", visits, "--label_column", "age", "--subject_column", "patient"]
    trained = from_flags(*flags, "--bins", 20, 40, "--reverse")
    new = from_flags(*flags, *repeated, labels=labels_of(trained), split=False)
    assert labels_of(new) == ["40+", "20 to <40", "<20"]
    assert list(new["test"]["label"]) == [2] * 20 + [1] * 20 + [0] * 20


def test_a_likely_subject_column_is_the_subject(visits):
    found, named = (load_data(visits, label_column="age", bins=[30], subject_column=name) for name in (None, "Patient"))
    assert rows_of(found, "subject") == rows_of(named, "subject")


def test_every_kind_of_source_gives_the_same_splits_in_any_row_order(tmp_path):
    frame = reviews()
    expected = by_text(load_data(frame))
    assert expected["review 2"][0] == "10"
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    dataset = Dataset.from_pandas(frame).shuffle(seed=1)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (*tmp_path.iterdir(), dataset.with_transform(lambda _: 1 / 0), DatasetDict(all=dataset)):
        assert by_text(load_data(source)) == expected


def test_splits_come_from_file_names_a_column_or_a_dataset_dict(tmp_path):
    parts = {"train": reviews(30), "dev": reviews(6, 30), "test": reviews(9, 40)}
    for name, frame in parts.items():
        frame.to_csv(tmp_path / f"reviews_{name}.csv", index=False)
    whole = pd.concat(frame.assign(Split=name.upper()) for name, frame in parts.items())
    for source in (tmp_path, whole, {name: Dataset.from_pandas(frame) for name, frame in parts.items()}):
        splits = load_data(source)
        assert [list(dataset["text"]) for dataset in splits.values()] == [list(part["text"]) for part in parts.values()]


def test_a_test_split_without_labels_is_left_out_with_a_warning():
    kind = ClassLabel(names=["none", "mild"])
    train = Dataset.from_pandas(reviews().assign(label=[0, 1] * 15)).cast_column("label", kind)
    test = Dataset.from_pandas(reviews(5, 50).assign(label=-1)).cast_column("label", kind)
    with pytest.warns(UserWarning, match="test has no labels"):
        splits = load_data(DatasetDict(train=train, test=test))
    assert labels_of(splits) == ["none", "mild"] and sum(splits.num_rows.values()) == 30


@pytest.mark.parametrize(
    "written", ["Scans/{}é.jpg", "scans\\{}E\u0301.JPG", "C:\\old\\Scans\\{}é.jpg", "{}é.jpg", "{}é"]
)
def test_image_paths_as_other_systems_write_them(tmp_path, written):
    files = [str(write_picture(tmp_path / "Scans" / f"{index}é.jpg")) for index in range(4)]
    pd.DataFrame({"image": map(written.format, range(4)), "grade": [0, 1] * 2}).to_csv(tmp_path / "a.csv", index=False)
    for source in (tmp_path / "a.csv", tmp_path):
        assert paths_in(load_data(source, split=False)) == files


def test_a_missing_image_is_never_replaced_by_a_namesake(tmp_path):
    for name in ("a/1.jpg", "b/2.jpg", "2.jpg"):
        write_picture(tmp_path / name)
    with pytest.raises(ValueError, match=r"a/2\.jpg: No such file"):
        load_data(pd.DataFrame({"path": ["a/1.jpg", "a/2.jpg"], "label": [0, 1]}), data_dir=tmp_path)


def test_metadata_files_in_split_folders(tmp_path):
    for split in ("train", "test"):
        names = [write_picture(tmp_path / split / f"{index}.jpg").name for index in range(8)]
        pd.DataFrame({"file_name": names, "label": [0, 1] * 4}).to_csv(tmp_path / split / "metadata.csv", index=False)
    splits = load_data(tmp_path)
    assert list(splits["test"]["id"]) == [f"test/{index}.jpg" for index in range(8)]
    assert paths_in(splits) == [str(tmp_path / "test" / f"{index}.jpg") for index in range(8)]


def test_a_dataset_of_image_files_gets_ids_without_the_machines_folders(tmp_path):
    files = [str(write_picture(tmp_path / str(index % 2) / f"{index}.jpg")) for index in range(2)]
    splits = load_data(Dataset.from_dict({"scan": files, "label": [0, 1]}).cast_column("scan", Image()), split=False)
    assert (list(splits["test"]["id"]), paths_in(splits)) == (["0/0.jpg", "1/1.jpg"], files)


def test_a_data_frame_may_hold_paths_pictures_mixed_cells_and_an_ordered_category(tmp_path):
    files = [write_picture(tmp_path / f"{index}.png") for index in range(3)]
    grades = pd.Categorical(["high", "low", "low"], ["low", "high"], ordered=True)
    for images in (files, [open_image(file) for file in files]):
        frame = pd.DataFrame({"image": images, "grade": grades, "site": [1.0, "1", None]})
        rows = load_data(frame, group_columns="site", split=False)["test"][:]
        assert (rows["label"], rows["site"]) == ([1, 0, 0], ["1", "1", None])
        assert np.array_equal(rows["image"][2], open_image(files[2]))


def test_a_text_cut_inside_an_emoji_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine", "label": 1}\n{"text": "cut \\ud83d", "label": 2}')
    with pytest.raises(ValueError, match=r"a\.jsonl:2: It holds half"):
        load_data(tmp_path / "a.jsonl")


def test_stored_images_keep_their_labels_and_a_rewritten_parquet_file_is_noticed(tmp_path):
    features = Features(scan=Image(), grade=ClassLabel(names=["none", "mild"]))
    for count in (20, 30):
        scans = [np.full((4, 4), shade, np.uint8) for shade in range(count)]
        columns = {"scan": [{"bytes": b"broken", "path": None}, *scans], "grade": [0, *(i % 2 for i in range(count))]}
        dataset = Dataset.from_dict(columns, features).shuffle(seed=0)
        dataset.to_parquet(tmp_path / "a.parquet")
        os.utime(tmp_path / "a.parquet", (count, count))
        for source in (dataset, tmp_path / "a.parquet"):
            with pytest.warns(UserWarning, match=f"Skipped 1 of {count + 1}"):
                splits = load_data(source, skip_unreadable=True)
            found = [(row["image"].getpixel((0, 0)), row["label"]) for rows in splits.values() for row in rows]
            assert sorted(found) == [(shade, shade % 2) for shade in range(count)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,stars\na,1\nb,2", {}, "no label column.*'stars'.*--label_column"),
        ("text,grade,rating\na,1,2\nb,2,1", {}, "could be 'grade', 'rating'"),
        ("text,label,label\na,1,2\nb,2,1", {}, "two different columns"),
        ("text,path,label\na,a.jpg,1\nb,b.jpg,2", {}, "--input_column"),
        ("text,label\na,1\nb,\nc,2", {}, "no 'label' in line 3"),
        ("text,label\na,1\n,2", {}, r"a\.csv:3: It is empty"),
        ("text,label\na,1\nb,2", {"subject_column": "person"}, "no column 'person'"),
        ("text,label,split\na,1,train\nb,2,fold1", {}, "'fold1'"),
        ("text,label\na,1\nb,2", {"group_columns": ["label"]}, "cannot be called"),
        ("text,label\na,1\nb,2", {"calibration_size": 100}, "a share"),
        ("text,label\na,1\nb,2", {"bins": [2], "labels": ["a", "b"], "reverse": True}, "Leave out --labels"),
    ],
)
def test_mistakes_are_named(tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "a.csv", **options)
