import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support.rankers import LABELS, random_rows, read_results, tiny_ranker
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from hf_cbamr import Ranker, calibrate
from hf_cbamr.artifacts.staging import read_marker, staged_export
from hf_cbamr.models.loading import load_model


def rexnet():
    torch.manual_seed(0)
    model, processor = load_model(
        "rexnet_100", modality="image", output_names=["a", "b"], image_size=32, pretrained=False
    )
    # Fitted batch statistics, without which a random ReXNet gives every picture the same scores.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(16, 3, 32, 32))
    return Ranker(model, processor, labels=LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timm", "rexnet", "vit"])
def test_one_folder_loads_in_transformers_pipeline_and_timm(kind, photos, tmp_path):
    ranker, folder = rexnet() if kind == "rexnet" else tiny_ranker(kind, tmp_path), tmp_path / "export"
    ranker.save_pretrained(folder)
    expected, images = ranker.score(photos), [Image.open(path) for path in photos]
    rounding = 1e-4 * np.abs(expected).max()
    assert np.ptp(expected, axis=0).min() > 20 * rounding
    assert {path.suffix for path in folder.iterdir()} == {".json", ".md", ".safetensors", ".npz"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    reloaded = Ranker.from_pretrained(folder)
    torch.testing.assert_close(reloaded.model.state_dict(), ranker.model.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(reloaded.score(photos), expected, atol=1e-5)

    model = AutoModelForImageClassification.from_pretrained(folder)
    logits = model(**AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")).logits
    np.testing.assert_allclose(logits.detach(), expected, atol=rounding)

    classified = pipeline("image-classification", str(folder))(photos)
    names = [model.config.id2label[index] for index in range(2)]
    by_name = [{entry["label"]: entry["score"] for entry in entries} for entries in classified]
    np.testing.assert_allclose([[scores[name] for name in names] for scores in by_name], expected, atol=rounding)

    if kind != "vit":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        np.testing.assert_allclose(model(torch.stack([*map(transform, images)])).detach(), expected, atol=rounding)


def test_a_text_ranker_loads_in_pipeline(text_ranker, tmp_path):
    text_ranker.save_pretrained(tmp_path / "export")
    [entries] = pipeline("text-classification", str(tmp_path / "export"))(["good film"], top_k=None)
    scores = {entry["label"]: entry["score"] for entry in entries}
    loaded = Ranker.from_pretrained(tmp_path / "export")
    np.testing.assert_allclose([[scores["above none"], scores["above mild"]]], loaded.score("good film"), atol=1e-6)
    assert loaded.calibration.to_dict() == text_ranker.calibration.to_dict()


def test_a_finished_export_is_replaced_only_when_asked(run, ranker, text_ranker):
    with pytest.raises(FileExistsError, match="--overwrite"):
        ranker.save_pretrained(run)
    text_ranker.save_pretrained(run, overwrite=True)
    ranker.save_pretrained(run, overwrite=True)
    ours = {"ranker.json", "config.json", "model.safetensors", "README.md", "results.json"}
    assert {path.name for path in run.iterdir()} == ours | {
        "checkpoint-5",
        "training_args.bin",
        "_seen_rows.npz",
    }
    assert "test_auc" not in read_results(run)


def test_saving_keeps_evidence_only_while_it_is_true(run, tmp_path):
    ranker, rows = Ranker.from_pretrained(run), random_rows()
    ranker.save_pretrained(tmp_path / "same")
    assert (tmp_path / "same" / "README.md").read_text() == (run / "README.md").read_text()
    ranker.calibration = calibrate(rows.labels, rows.cut_scores, 0.05)
    ranker.save_pretrained(tmp_path / "new")
    results, card = read_results(tmp_path / "new"), (tmp_path / "new" / "README.md").read_text()
    assert not {"rates", "thresholds", "test_tpr_at_thresholds"} & results.keys() and "test_auc" in results
    assert "at most 5%" in card and "Rates at the thresholds" not in card


def export(folder, content):
    with staged_export(folder, "marker.json", {"content": content}, overwrite=True) as staging:
        for name in ("a.txt", "z.txt", "README.md"):
            (staging / name).write_text(content)


def contents(folder):
    return {read_marker(folder, "marker.json")["content"]} | {
        (folder / n).read_text() for n in ("a.txt", "z.txt", "README.md")
    }


def test_a_crash_at_any_step_leaves_no_loadable_mix(tmp_path, monkeypatch):
    export(tmp_path, "old")
    seen, replace = [], Path.replace

    def replace_and_look(source, target):
        replace(source, target)
        seen.append(contents(tmp_path) if (tmp_path / "marker.json").exists() else None)

    monkeypatch.setattr(Path, "replace", replace_and_look)
    export(tmp_path, "new")
    assert seen == [None] * 7 + [{"new"}]


@pytest.mark.parametrize("step", range(8))
def test_an_interrupted_replacement_restores_the_old_export(step, tmp_path, monkeypatch):
    export(tmp_path, "old")
    steps, replace = iter(range(100)), Path.replace

    def interrupted(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, "new")
    assert contents(tmp_path) == {"old"} and len(list(tmp_path.iterdir())) == 4


def test_a_failure_while_saving_changes_nothing(tmp_path):
    export(tmp_path, "old")
    with pytest.raises(OSError, match="full"), staged_export(tmp_path, "marker.json", {}, overwrite=True) as staging:
        (staging / "a.txt").write_text("new")
        raise OSError("the disk is full")
    assert contents(tmp_path) == {"old"} and len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 99, "files": "elsewhere"}, "format version 99.*Upgrade"),
        ({"format_version": None}, "not written by hf-cbamr"),
        ({"files": ["../secret.txt"]}, "files beside it"),
        ({"files": ["tokenizer.json"]}, "lacks tokenizer.json"),
        ({"calibration": {"format_version": 1}}, "damaged"),
        ({"labels": ["a", "b"]}, "2 outputs"),
    ],
)
def test_a_wrong_ranker_json_is_refused(run, change, words):
    path = run / "ranker.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        Ranker.from_pretrained(run)


@pytest.mark.parametrize(("name", "words"), [("model.safetensors", "damaged"), ("ranker.json", "not valid JSON")])
def test_a_file_cut_short_is_named(run, name, words):
    (run / name).write_bytes((run / name).read_bytes()[:100])
    with pytest.raises(ValueError, match=words):
        Ranker.from_pretrained(run)


def test_a_folder_that_is_no_export_is_explained(run):
    with pytest.raises(FileNotFoundError, match=r"no ranker\.json"):
        Ranker.from_pretrained(run / "checkpoint-5")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        Ranker.from_pretrained(str(run / "absent"))
