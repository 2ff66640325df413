"""Whatever says "certified" is: the model is the calibrated one, and the rows were new to it."""

import copy
import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from PIL import Image
from support.rankers import read_csv, read_results, tiny_ranker
from support.runs import quick_reports, tiny_options, train, write_blocks
from support.stored import restore
from support.tiny import WORDS, timm_model, tiny_model
from support.training import config
from transformers import AutoModelForImageClassification

from hf_cbamr import CBAMRTrainer, Ranker, calibrate, load_data, workflows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

# Like those of `write_blocks`, because the promise does not cover an unusual picture.
_BLOCKS = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
PICTURE = Image.fromarray(_BLOCKS).resize((32, 32), Image.BICUBIC)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    with pytest.MonkeyPatch.context() as patch:
        quick_reports(patch)
        train(write_blocks(folder / "photos"), folder / "run")
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    return shutil.copytree(trained / "run", tmp_path / "run")


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def is_certified(ranker):
    [prediction] = ranker.predict(PICTURE)
    assert not prediction["unusual"]
    return prediction["certified"]


def other_weights(run):
    ranker = Ranker.from_pretrained(run)
    ranker.model.timm_model.fc.bias.data += 1
    ranker.save_pretrained(run.parent / "other")
    shutil.copy(run.parent / "other/model.safetensors", run)


@pytest.mark.parametrize(
    "change",
    [
        other_weights,
        lambda run: edit(run / "config.json", lambda c: c["pretrained_cfg"].update(mean=[0, 0, 0])),
        lambda run: edit(run / "ranker.json", lambda c: c["labels"].reverse()),
        lambda run: edit(run / "ranker.json", lambda c: c["calibration"].update(thresholds=[-9])),
        lambda run: edit(run / "ranker.json", lambda c: c["calibration"].update(fpr=0.001)),
        lambda run: edit(run / "ranker.json", lambda c: c.pop("seal")),
    ],
)
def test_a_changed_export_loses_its_status_and_evidence_for_good(change, run, tmp_path):
    change(run)
    with pytest.warns(UserWarning, match="nothing is certified"):
        ranker = Ranker.from_pretrained(run)
    ranker.save_pretrained(tmp_path / "copy")
    assert not is_certified(ranker) and not is_certified(Ranker.from_pretrained(tmp_path / "copy"))
    assert (
        "test_auc" not in read_results(tmp_path / "copy")
        and "Certified" not in (tmp_path / "copy/README.md").read_text()
    )
    with pytest.raises(ValueError, match="no longer true"):
        workflows.push(run, "owner/model")


def test_line_ends_and_indentation_change_nothing(run):
    for name in ("config.json", "ranker.json", "results.json"):
        (run / name).write_text(json.dumps(json.loads((run / name).read_text()), indent=4), newline="\r\n")
    ranker = Ranker.from_pretrained(run)
    assert is_certified(ranker) and ranker.results.ranking


@pytest.mark.parametrize("change", [{"negatives": [2, 4]}, {"thresholds": [0, 0]}, {"confidence": None}])
def test_format_1_loses_its_status_when_it_contradicts_itself(change, tmp_path):
    edit(restore("run", tmp_path / "run") / "ranker.json", lambda c: c["calibration"].update(change))
    with pytest.warns(UserWarning, match="contradicts"):
        assert not is_certified(Ranker.from_pretrained(tmp_path / "run"))


@pytest.mark.parametrize(
    "change",
    [
        lambda ranker: ranker.model.timm_model.fc.bias.data.add_(1),
        lambda ranker: torch.nn.init.constant_(ranker.model.timm_model.layer4[0].conv2.weight[5, 5], 3),
        lambda ranker: ranker.processor.data_config.update(mean=(0, 0, 0)),
        lambda ranker: ranker.labels.reverse(),
        lambda ranker: ranker.calibration.thresholds.fill(-9),
        lambda ranker: setattr(ranker, "calibration", replace(ranker.calibration, thresholds=np.array([-9.0]))),
    ],
)
def test_a_change_in_memory_loses_the_status(change, run):
    ranker = Ranker.from_pretrained(run)
    assert is_certified(ranker)
    change(ranker)
    assert not is_certified(ranker) and ranker.results.delivery is None


def test_thresholds_pass_to_an_equal_model_only(run):
    first, second = Ranker.from_pretrained(run), Ranker.from_pretrained(run)
    second.model = copy.deepcopy(second.model).to(memory_format=torch.contiguous_format)
    second.calibration = first.calibration
    assert is_certified(second)
    other = Ranker(*tiny_model("timm", run.parent, ["score"]), labels=first.labels, calibration=first.calibration)
    assert not is_certified(other) and is_certified(first)


def learnt_ids(run):
    return {row["id"] for row in read_csv(run / "splits.csv") if row["split"] == "train"}


@pytest.mark.parametrize(("suffix", "size"), [("bmp", 32), ("jpg", 32), ("jpg", 100), ("webp", 24)])
def test_copies_of_training_rows_are_left_out_in_any_encoding(suffix, size, run, tmp_path):
    Ranker.from_pretrained(run).save_pretrained(tmp_path / "copy")
    copies = write_blocks(tmp_path / "copies", suffix=suffix, size=size)
    table = pd.DataFrame(
        [(p, p.parent.name, f"p{i}") for i, p in enumerate(Path(copies).glob("*/*"))], columns=["image", "label", "who"]
    )
    results = workflows.calibrate(tmp_path / "copy", table, subject_column="who", overwrite=True)
    assert results.calibration.negatives.tolist() == read_results(run)["calibration"]["negatives"]
    assert results.calibration.basis == "checked"


def test_new_runs_keep_copies_in_one_split(tmp_path):
    write_blocks(tmp_path), write_blocks(tmp_path, suffix="jpg", size=48)

    def spread(**options):
        rows = [
            (split, i.split("/")[0], i.split("_")[-1][:-4])
            for split, rows in load_data(tmp_path, **options).items()
            for i in rows["id"]
        ]
        return len(set(rows)) - 80

    assert spread() == 0 < spread(link_copies=False)


@pytest.mark.parametrize("start", ["", "checkpoint-1"])
def test_a_run_inherits_what_its_base_has_learnt(start, run, trained, tmp_path):
    with pytest.warns(UserWarning, match="moved to train"):
        results = train(trained / "photos", tmp_path / "again", model=str(run / start), split_seed=7, target_fpr=0.5)
    assert learnt_ids(run) < learnt_ids(tmp_path / "again") and results.calibration.basis == "checked"


def test_a_trainer_inherits_and_does_not_certify_what_was_learnt(run, trained, tmp_path):
    old, new = (
        load_data(source, split=False)["test"]
        for source in (trained / "photos", write_blocks(tmp_path / "new", seed=1))
    )
    model = AutoModelForImageClassification.from_pretrained(run)
    trainer = CBAMRTrainer(model, config(tmp_path / "more", max_steps=1, target_fpr=0.3), None, new)
    trainer.train()
    sample = [row for row in read_csv(run / "splits.csv") if row["split"] not in ("train", "negatives")]
    assert trainer.to_ranker(old).calibration.negatives.tolist() == [sum(row["label"] == "0" for row in sample)]
    for confidence in (0.95, None):
        with pytest.raises(ValueError, match="already used all"):
            trainer.to_ranker(new, confidence=confidence)
    second = CBAMRTrainer(model, config(tmp_path / "later", max_steps=1, target_fpr=0.3), None, old)
    with pytest.raises(ValueError, match="already used all"):
        second.to_ranker(new)


def test_rows_that_chose_the_checkpoint_are_not_fresh(trained, tmp_path):
    splits = load_data(trained / "photos")
    for selects in (True, False):
        args = config(tmp_path / str(selects), max_steps=1, target_fpr=0.5, load_best_model_at_end=selects)
        trainer = CBAMRTrainer(timm_model(1), args, None, splits["train"], splits["validation"])
        trainer.train()
        with pytest.raises(ValueError, match="in validation") if selects else nullcontext():
            assert is_certified(trainer.to_ranker(splits["validation"]))
        assert not is_certified(trainer.to_ranker(splits["validation"], confidence=None))


def test_a_stale_record_is_refused_and_without_one_the_status_says_so(run, trained, tmp_path):
    shutil.copy(run / "checkpoint-1/_seen_rows.npz", run)
    with pytest.raises(ValueError, match="belongs to another model"):
        workflows.calibrate(run, trained / "photos", overwrite=True)
    assert "could not be checked" not in repr(Ranker.from_pretrained(run))
    (run / "_seen_rows.npz").unlink(), (run / "splits.csv").unlink()
    workflows.calibrate(run, write_blocks(tmp_path / "new", seed=1), overwrite=True, rows_are_new=True)
    assert "could not be checked" in repr(Ranker.from_pretrained(run))


def test_a_large_jpeg_scores_alike_in_every_form(run, tmp_path):
    grain = np.random.default_rng(0).integers(256, size=(44, 44), dtype=np.uint8)
    Image.fromarray(grain).resize((528, 528), Image.NEAREST).save(path := tmp_path / "large.jpg")
    ranker, as_dataset = Ranker.from_pretrained(run), Dataset.from_dict({"image": [str(path)]})
    for form in (Image.open(path), Image.open(path).convert("RGB"), path.read_bytes(), as_dataset):
        np.testing.assert_array_equal(ranker.score(form), ranker.score(path))
    old = Ranker.from_pretrained(restore("run", tmp_path / "old"))
    np.testing.assert_array_equal(old.score(Image.open(path)), old.score(path))


def sentences(rng, count):
    return [" ".join(rng.choice(WORDS, rng.integers(6, 14))) for _ in range(count)]


@pytest.mark.parametrize("is_learnt", [False, True])
def test_a_recurring_text_counts_each_time_and_no_padding_carries_it_over(is_learnt, tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    rng, options = np.random.default_rng(0), tiny_options(tmp_path, "text") | {"learning_rate": 0, "target_fpr": 0.05}
    pool = sentences(rng, 300)
    workflows.train(pd.DataFrame({"text": pool, "label": [0, 1] * 150}), output_dir=tmp_path / "run", **options)
    known = [pool[int(name.split(":")[1]) - 1] for name in learnt_ids(tmp_path / "run")]
    candidates = known if is_learnt else sentences(rng, 300)
    stock = candidates[Ranker.from_pretrained(tmp_path / "run").score(candidates).argmax()]
    traffic = pd.DataFrame({"text": [stock] * 100 + sentences(rng, 300), "label": [0] * 350 + [1] * 50})

    if not is_learnt:
        before = workflows.evaluate(tmp_path / "run", traffic, output_dir=tmp_path / "out", num_resamples=3)
        assert before.outcome.rates[None][0].fpr.estimate >= 100 / 350 and "over budget" in str(before)
    calibration = workflows.calibrate(tmp_path / "run", traffic, overwrite=True).calibration
    ranker = Ranker.from_pretrained(tmp_path / "run")
    assert calibration.certified.all() and calibration.margin > 0
    for length in range(1, 30):
        assert ranker.predict([stock, "the " * length][: 1 + length % 3] * length)[0]["flags"] == [False]


def test_thresholds_set_by_hand_also_hold_tied_rows_back(tmp_path):
    ranker = tiny_ranker("text", tmp_path)
    ranker.calibration = calibrate(
        [0] * 20, np.repeat(ranker.score("good film"), 20, axis=0) - 1e-7, 0.3, num_classes=3
    )
    assert ranker.predict("good film")[0]["flags"] == [False, False] and "could not be checked" in repr(ranker)


def test_a_comparison_is_redone_when_the_texts_change(tmp_path):
    options = tiny_options(tmp_path, "text") | {"frozen": True, "seeds": [0], "losses": ["fh"], "fpr": [0.3]}
    for seed in (0, 1):
        rows = {"text": sentences(np.random.default_rng(seed), 60), "label": [0, 1] * 30, "who": range(60)}
        workflows.compare(pd.DataFrame(rows), subject_column="who", output_dir=tmp_path / "out", **options)
    assert len(list(tmp_path.glob("out/runs/*.scores"))) == 2
