import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.hub_server import running_hub
from support.rankers import LABELS, finished_run
from support.runs import quick_reports, write_blocks
from support.tiny import tiny_model

from hf_cbamr import Ranker, workflows
from hf_cbamr.cli.main import main
from hf_cbamr.scorers import export
from hf_cbamr.scorers.light_preprocessing import ImageSteps
from hf_cbamr.scorers.onnx_scorer import OnnxScorer
from hf_cbamr.scorers.quantize import quantize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    run, folder = finished_run(tmp_path_factory)[0], tmp_path_factory.mktemp("onnx")
    main(["export", str(run), "--format", "onnx", "--output_dir", str(folder)])
    return run, folder


def pictures():
    rng = np.random.default_rng(1)
    sizes = [(32, 32), (17, 90), (300, 41), (201, 203), (9, 9)]
    return [Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)) for size in sizes]


def test_an_export_scores_as_its_original_and_stays_certified(exported, photos):
    original, light = map(Ranker.from_pretrained, exported)
    inputs = [*photos, *pictures()]
    np.testing.assert_allclose(light.score(inputs), original.score(inputs), atol=original.calibration.margin)
    assert (light.calibration.thresholds >= original.calibration.thresholds).all()
    assert light.predict(photos[0])[0]["certified"]
    assert str(Path(export.__file__).parent).encode() not in (exported[1] / "model.onnx").read_bytes()


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2"])
def test_the_light_preprocessing_gives_the_same_pixels(kind, tmp_path):
    scorer = Ranker(*tiny_model(kind, tmp_path), labels=LABELS).scorer
    steps = ImageSteps(export.describe_preprocessing(scorer, ["pixel_values"]))
    for picture in pictures():
        np.testing.assert_array_equal(steps.prepare(picture), scorer._preprocessor.levels(scorer.prepare(picture)))


def test_a_text_ranker_with_class_outputs(tmp_path):
    original = Ranker(*tiny_model("text", tmp_path, LABELS), labels=LABELS, loss="ce")
    original.save_pretrained(tmp_path / "torch")
    workflows.export(tmp_path / "torch", output_dir=tmp_path / "onnx")
    texts = ["good", "the film was awful " * 9, "é great"]
    np.testing.assert_allclose(Ranker.from_pretrained(tmp_path / "onnx").score(texts), original.score(texts), atol=1e-5)

    quantize(tmp_path / "onnx", texts)
    small = Ranker(OnnxScorer(tmp_path / "onnx"), None, labels=LABELS)
    assert b"MatMulInteger" in (tmp_path / "onnx/model.onnx").read_bytes()
    np.testing.assert_array_equal(small.score(texts), small.score(texts, batch_size=1))


def test_predicting_imports_no_heavy_library(exported, photos):
    heavy = ["torch", "transformers", "timm", "datasets", "pandas", "pyarrow", "scipy", "sklearn", "matplotlib"]
    heavy += ["huggingface_hub"]
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); from hf_cbamr.cli.main import main; main()"
    call = [sys.executable, "-c", code, "predict", exported[1], photos[0], "--format", "jsonl"]
    done = subprocess.run(call, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["certified"]


def test_an_export_is_pushed_and_downloaded(exported, photos, tmp_path):
    with running_hub(tmp_path) as hub:
        main(["push", str(exported[1]), "owner/light"])
        assert {"model.onnx", "preprocessing.json"} < set(hub.files("owner/light"))
        downloaded = Ranker.from_pretrained("owner/light").predict(photos)
    assert downloaded == Ranker.from_pretrained(exported[1]).predict(photos) and downloaded[0]["certified"]


def test_edited_preprocessing_loses_the_certificate(exported, photos, tmp_path):
    path = shutil.copytree(exported[1], tmp_path / "copy") / "preprocessing.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mean": [0, 0, 0]}))
    with pytest.warns(UserWarning, match="preprocessing.json"):
        assert not Ranker.from_pretrained(path.parent).predict(photos[0])[0]["certified"]


def test_an_export_outside_the_margin_is_refused(exported, photos, tmp_path, monkeypatch):
    def write_another(scorer, folder):
        shutil.copy(exported[1] / "model.onnx", folder)
        steps = json.loads((exported[1] / "preprocessing.json").read_text())
        (folder / "preprocessing.json").write_text(json.dumps(steps | {"mean": [0, 0, 0]}))

    monkeypatch.setattr(export, "write_onnx", write_another)
    with pytest.raises(ValueError, match=r"margin.*--dataset"):
        workflows.export(exported[0], output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_quantised_export_is_calibrated_again(exported, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    run, data = exported[0], exported[0].parent / "photos"
    with pytest.raises(ValueError, match="new thresholds"):
        workflows.export(run, output_dir=tmp_path, quantize=True)
    results = workflows.export(run, data, output_dir=tmp_path, quantize=True)
    assert results.calibration.certified.all() and results.to_dict()["recalibrated_on"]
    assert b"QuantizeLinear" in (tmp_path / "model.onnx").read_bytes()
    scores, exact = (Ranker.from_pretrained(folder).score(data) for folder in (tmp_path, run))
    assert np.corrcoef(scores[:, 0], exact[:, 0])[0, 1] > 0.9 and len(set(scores[:, 0])) > 0.9 * len(scores)


def test_rows_that_fix_the_ranges_set_no_threshold(exported, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    monkeypatch.setattr(
        export, "write_onnx", lambda _, folder: shutil.copytree(exported[1], folder, dirs_exist_ok=True)
    )
    rows = pd.DataFrame({"image": map(str, Path(write_blocks(tmp_path / "new", (50,))).glob("*/*")), "label": "none"})
    with pytest.warns(UserWarning, match="5 in train"):
        results = workflows.export(exported[0], rows, output_dir=tmp_path / "out", quantize=True)
    assert results.calibration.negatives[0] == 45


def test_weights_that_are_too_large_for_one_file_go_along(ranker, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    workflows.export(ranker, output_dir=tmp_path / "large")
    np.testing.assert_allclose(
        Ranker.from_pretrained(tmp_path / "large").score(photos), ranker.score(photos), atol=1e-4
    )
    assert "model.onnx.data" in json.loads((tmp_path / "large/ranker.json").read_text())["digests"]
