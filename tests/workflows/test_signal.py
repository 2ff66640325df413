"""What tells the classes apart reaches the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom.dataset import Dataset as Scan
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage
from support.runs import quick_reports, train, write_blocks
from support.stored import restore
from support.tiny import tiny_model
from transformers import ConvNextImageProcessor

from hf_cbamr import Ranker, load_data, workflows
from hf_cbamr.modalities.images import open_image
from hf_cbamr.models.preprocessing import Preprocessor
from hf_cbamr.models.processors import fit_processor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


@pytest.mark.parametrize("augment", [None, "light"])
@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2", "convnext"])
def test_both_ends_of_a_wide_image_reach_the_model(kind, augment, tmp_path):
    own = ConvNextImageProcessor(size={"shortest_edge": 32}) if kind == "convnext" else tiny_model(kind, tmp_path)[1]
    preprocessor = Preprocessor(fit_processor(own, None, None, whole_image=True), augment)
    image = Image.new("L", (320, 32))
    image.paste(255, (0, 0, 8 if augment is None else 70, 32))
    pixels = preprocessor.batch([preprocessor.prepare(image) for _ in range(5)])["pixel_values"]
    assert pixels.shape[2:] == (32, 32) and (np.ptp(pixels[:, 0].numpy(), axis=(1, 2)) > 0.5).all()


def test_a_stored_ranker_scores_a_thin_image_by_its_centre(tmp_path):
    ranker = Ranker.from_pretrained(restore("run", tmp_path / "run"))
    np.testing.assert_allclose(*(ranker.score(Image.new("L", (width, 1), 90)) for width in (10**6, 1)), atol=1e-5)


def write_scan(path, counts, **tags):
    scan = Scan()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID = SecondaryCaptureImageStorage
    scan.set_pixel_data(np.array(counts, dtype=np.uint16), tags.pop("kind", "MONOCHROME2"), 12)
    scan.update(tags)
    scan.save_as(path, enforce_file_format=True)
    return path


def test_dicom_is_rescaled_windowed_and_inverted(tmp_path):
    ct = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": 100.5, "WindowWidth": 201}
    for tags, window, expected in [
        (ct, None, [0, 64, 255]),
        (ct | {"kind": "MONOCHROME1"}, None, [255, 191, 0]),
        ({}, None, [0, 33, 255]),
        ({"kind": "MONOCHROME1"}, None, [255, 222, 0]),
        ({"RescaleSlope": 2, "RescaleIntercept": -1000}, (0, 250), [0, 51, 255]),
    ]:
        image = open_image(write_scan(tmp_path / "scan.dcm", [[0, 525, 4095]], **tags), window=window)
        assert np.asarray(image)[0, :, 0].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["tif", "float.tif", "dcm"])
def test_a_faint_lesion_in_deep_images_is_learnt_and_the_window_is_stored(suffix, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(100):
        (path := tmp_path / f"scans/{index % 2}/{index}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        counts = rng.normal(1030, 10, (32, 32))
        counts[10:22, 10:22] += 60 * (index % 2)
        if suffix == "dcm":
            write_scan(path, counts)
        else:
            Image.fromarray(counts.astype(np.float32 if "float" in suffix else np.uint16)).save(path)
    results = train(tmp_path / "scans", tmp_path / "run", frozen=True, max_steps=40, thumbnails=True)
    ranker = Ranker.from_pretrained(tmp_path / "run")
    assert results.ranking.aucs["test"] == 1 and ranker.processor.pixel_window == pytest.approx([1000, 1115], abs=10)
    assert ranker.predict(path)[0]["grade"] == 1


@pytest.mark.slow
def test_a_given_window_is_kept(tmp_path):
    train(write_blocks(tmp_path / "photos", (20, 20)), tmp_path / "run", pixel_window=[0, 4095])
    assert Ranker.from_pretrained(tmp_path / "run").processor.pixel_window == [0, 4095]


def test_a_spreadsheet_of_ids_without_suffixes_finds_its_images(tmp_path):
    Path(write_blocks(tmp_path, [12]), "0").rename(tmp_path / "train_images")
    sheet = pd.DataFrame({"id_code": [f"0_32_{index}" for index in range(12)], "diagnosis": [0.0, 1.0, 2.0] * 4})
    sheet.to_excel(tmp_path / "train.xlsx", index=False, startrow=2)
    rows = load_data(tmp_path / "train.xlsx", split=False)["test"]
    assert (
        rows.features["label"].names == list("012")
        and rows["label"] == [0, 1, 2] * 4
        and rows[0]["image"].size == (32, 32)
    )


@pytest.mark.parametrize("placeholder", ["-1", "999", "-9", "?", "Unknown", "N/A"])
def test_a_placeholder_is_a_class_only_if_it_is_named(placeholder):
    rows = pd.DataFrame({"text": list("abcde"), "label": ["0", "1", "2", "3", placeholder]})
    with pytest.raises(ValueError, match=r"\(1 rows\) look like placeholders"):
        load_data(rows, split=False)
    with pytest.warns(UserWarning, match="left out"):
        assert load_data(rows, split=False, skip_unreadable=True)["test"]["label"] == [0, 1, 2, 3]
    assert len(load_data(rows, labels=rows["label"].tolist(), split=False)["test"]) == 5


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1], [3, 50, 99]])
def test_ordinary_scales_are_no_placeholders(labels):
    rows = pd.DataFrame({"text": list("abcd")[: len(labels)], "label": labels})
    assert load_data(rows, split=False)["test"].features["label"].names == list(map(str, labels))


@pytest.mark.parametrize("header", ["group_site", "GROUP_SITE", "Group Site"])
def test_awkward_tables_of_scores(header, tmp_path, monkeypatch):
    monkeypatch.undo()
    sites, scores = ["a\vb", "a\vb", "c", "c"] * 25, [1.0, 1 - 1e-16, 1.0, 1.0] * 25
    pd.DataFrame({"label": [0, 1] * 50, "score": scores, header: sites}).to_csv(tmp_path / "s.csv", index=False)
    results = workflows.evaluate(tmp_path / "s.csv", output_dir=tmp_path / "out", num_resamples=3)
    assert [name.lower() for name in results.outcome.fairness] == ["site"]
