"""Files as people really keep them are read as clean ones would be, or refused with the cause."""

import datetime
import json
import shutil
from pathlib import Path
from urllib.parse import quote

import numpy as np
import openpyxl
import pandas as pd
import pydicom
import pytest
from datasets import Dataset, DatasetDict
from PIL import Image
from pydicom.data import get_testdata_file
from support.pictures import rows_of, write_classes, write_picture
from support.tiny import text_rows

from hf_cbamr import load_data
from hf_cbamr.data.readers import delimited, json_records, tables, text
from hf_cbamr.modalities.images import open_image
from hf_cbamr.pairs import load_identities

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_sheets(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    "place", ["{split}/{label}", "{label}/{split}", "data/{split}_images/{label}", "seg_{split}/{label}"]
)
@pytest.mark.parametrize("has_metadata", [False, True])
def test_a_publishers_splits_survive(place, has_metadata, tmp_path):
    expected = {}
    for index in range(48):
        split, label = "test" if index < 8 else "train", str(index % 2)
        expected[name := f"{place.format(split=split, label=label)}/{index}.png"] = split, label
        write_picture(tmp_path / name)
    if has_metadata:
        rows = [{"file_name": name, "label": label} for name, (_, label) in expected.items()]
        pd.DataFrame(rows).to_csv(tmp_path / "metadata.csv", index=False)
    found = rows_of(load_data(tmp_path), "split", "label")
    tested = {Path(name).name: label for name, (split, label) in found.items() if split == "test"}
    assert len(found) == 48 and tested == {f"{index}.png": str(index % 2) for index in range(8)}


def test_a_folder_that_only_starts_like_a_split_is_a_class(tmp_path):
    classes = ["test_tubes", "train_wheels"]
    write_classes(tmp_path, [f"{name}/visit" for name in classes])
    assert set(rows_of(load_data(tmp_path, labels=classes), "label").values()) == set(classes)


def test_no_labelled_table_or_split_is_left_out(tmp_path):
    rows = pd.DataFrame(text_rows(90))
    parts = {
        "train": rows[:50],
        "validation_matched": rows[50:60],
        "validation_mismatched": rows[60:70],
        "extra": rows[70:],
    }
    for name, part in parts.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    as_dict = DatasetDict({name: Dataset.from_pandas(part, preserve_index=False) for name, part in parts.items()})
    for source in (tmp_path, as_dict):
        with pytest.raises(ValueError, match=r"extra(\.csv)? has labelled rows"):
            load_data(source)
    rows[70:].drop(columns="label").to_csv(tmp_path / "extra.csv", index=False)
    assert load_data(tmp_path).num_rows["validation"] == 20


def test_every_sheet_is_read_and_a_merged_cell_applies_to_its_rows(tmp_path):
    rows = [[f"p{row // 2}" if row % 2 == 0 else None, f"note {row}", row % 2] for row in range(40)]
    header = ["patient", "text", "label"]
    book = save_sheets(path := tmp_path / "a.xlsx", May=[header, *rows[:20]], June=[header, *rows[20:]])
    for sheet in book:
        for top in range(2, 22, 2):
            sheet.merge_cells(f"A{top}:A{top + 1}")
    book.save(path)
    assert dict(rows_of(load_data(path), "text", "subject").values()) == {f"note {n}": f"p{n // 2}" for n in range(40)}
    book["May"]["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(ValueError, match="XFD1048576"):
        load_data(path)


@pytest.mark.parametrize("date", [datetime.date(2026, 4, 12), "12-Apr", "Apr-12", "04.12.2026", "04. Dez"])
def test_a_range_that_became_a_date_is_refused(date, tmp_path):
    save_sheets(tmp_path / "a.xlsx", data=[["text", "label"], ["a", "0-3"], ["b", date], ["c", "13-19"]])
    with pytest.raises(ValueError, match="are dates"):
        load_data(tmp_path / "a.xlsx")


def test_ids_that_lost_their_zeros_or_digits_are_refused(tmp_path):
    for number in range(4):
        write_picture(tmp_path / "scans" / f"{number:04}.png")
    (tmp_path / "a.csv").write_text("image,label\n1,0\n2,1\n3,0\n")
    with pytest.raises(ValueError, match="leading zeros"):
        load_data(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("text,label,patient\na,0,1.23457E+15\nb,1,1.23457E+15\n")
    with pytest.raises(ValueError, match="rounded a long id"):
        load_data(tmp_path / "a.csv")


def test_two_labels_in_a_cell_are_no_number():
    def classes(labels, **options):
        frame = pd.DataFrame({"text": map(str, range(len(labels))), "label": labels})
        return load_data(frame, split=False, **options)["test"].features["label"].names

    with pytest.raises(ValueError, match="list several classes"):
        classes(["0", "1", "0,1", "2"])
    assert classes(["0", "0,5", "1", "1,5", "5"]) == ["0", "0.5", "1", "1.5", "5"]
    assert classes(["0", "1", "0,1"], bins=[0.5]) == ["<0.5", "0.5+"]


def test_weights_of_rows_are_refused():
    with pytest.raises(ValueError, match="would have no effect"):
        load_data(pd.DataFrame(text_rows()).assign(sample_weight=range(60)))


@pytest.mark.parametrize("cell", ["scans/IM{}", "C:\\scans\\{}.nii", "{}.HEIC", "missing/{}.png"])
def test_paths_are_never_taken_for_text(cell):
    with pytest.raises(ValueError, match="images are unreadable"):
        load_data(pd.DataFrame({"scan": map(cell.format, range(9)), "label": [0, 1, 2] * 3}), input_column="scan")


@pytest.mark.parametrize(
    "address",
    ["/data/local-files/?d=photos/{}", "http://localhost:8080/data/upload/3/8f2c1a9e-{}", "file://{folder}/photos/{}"],
)
@pytest.mark.parametrize("export", ["csv", "json"])
def test_label_studios_exports(address, export, tmp_path):
    names = [f"wound é {index}.png" for index in range(12)]
    for name in names:
        write_picture(tmp_path / "photos" / name)
    rows = [
        {"id": i, "image": address.format(quote(n), folder=tmp_path), "choice": "ab"[i % 2]}
        for i, n in enumerate(names)
    ]
    if export == "csv":
        pd.DataFrame(rows).assign(annotator=1).to_csv(tmp_path / "export.csv", index=False)
    else:
        answers = [[{"result": [{"from_name": "choice", "value": {"choices": [row["choice"]]}}]}] for row in rows]
        tasks = [
            {"id": r["id"], "data": {"image": r["image"]}, "annotations": a} for r, a in zip(rows, answers, strict=True)
        ]
        (tmp_path / "export.json").write_text(json.dumps(tasks))
    found = load_data(tmp_path / f"export.{export}", labels=["a", "b"], split=False)["test"]
    assert [(Path(row["image"].filename).name, row["label"]) for row in found] == [
        (n, i % 2) for i, n in enumerate(names)
    ]


@pytest.mark.parametrize("kind", ["HEIC", "WEBP", "CMYK"])
def test_an_image_is_known_by_its_content(kind, tmp_path):
    (path := tmp_path / "0" / "IM0001").parent.mkdir()
    red = Image.new("RGB", (16, 16), (200, 30, 30))
    if kind == "HEIC":
        shutil.copy(Path(__file__).with_name("red.heic"), path)
    else:
        red.convert("CMYK").save(path, "JPEG") if kind == "CMYK" else red.save(path, kind)
    assert list(load_data(tmp_path, labels=[0, 1], split=False)["test"]["id"]) == ["0/IM0001"]
    assert open_image(path).getpixel((8, 8)) == pytest.approx((200, 30, 30), abs=4)


@pytest.mark.parametrize("suffix", ["gif", "tiff", "webp", "png"])
def test_no_frame_is_left_out(suffix, tmp_path):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match="several frames"):
        open_image(tmp_path / f"a.{suffix}")
    first.save(tmp_path / "pyramid.tiff", save_all=True, append_images=[first.reduce(2)])
    assert open_image(tmp_path / "pyramid.tiff").size == (16, 16)


@pytest.mark.parametrize(
    "name", ["MR_small_jpeg_ls_lossless", "MR_small_jp2klossless", "MR_small_RLE", "SC_rgb_jpeg_gdcm"]
)
def test_compressed_dicom_gives_the_pixels_of_the_plain_file(name):
    plain = "SC_rgb_rle" if "rgb" in name else "MR_small"
    compressed, expected = (open_image(get_testdata_file(f"{one}.dcm", download=False)) for one in (name, plain))
    np.testing.assert_array_equal(compressed, expected)


def test_empty_dicom_tags_are_taken_for_absent_ones(tmp_path):
    scan = pydicom.dcmread(path := get_testdata_file("MR_small.dcm", download=False))
    scan.RescaleSlope = scan.RescaleIntercept = scan.NumberOfFrames = scan.VOILUTFunction = scan.PatientID = None
    scan.save_as(tmp_path / "scan")
    np.testing.assert_array_equal(open_image(tmp_path / "scan"), open_image(path))


def test_folders_above_identities_are_not_taken_for_them(tmp_path):
    write_classes(tmp_path, [f"site{person % 8}/person{person}" for person in range(24)], 2)
    with pytest.raises(ValueError, match="either level"):
        load_identities(tmp_path)


@pytest.mark.parametrize(
    ("module", "limit", "name", "content", "words"),
    [
        (tables, "MAX_CELLS", "a.csv", "text,label\n" + "a,1\n" * 20, "over the limit"),
        (tables, "MAX_CHARACTERS", "a.jsonl", '{"text": "a long enough text", "label": 1}\n' * 2, "over the limit"),
        (delimited, "MAX_COLUMNS", "a.csv", "text,label" + ",x" * 30 + "\n1", "columns"),
        (text, "MAX_LINE_CHARACTERS", "a.csv", "text,label\n" + "a" * 99, "a line of over"),
        (json_records, "MAX_ARRAY_BYTES", "a.json", '[{"text": "a", "label": 1}]', "JSON Lines"),
        (None, None, "a.jsonl", '{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_limits(module, limit, name, content, words, tmp_path, monkeypatch):
    if module:
        monkeypatch.setattr(module, limit, 20)
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=words):
        load_data(tmp_path / name)
