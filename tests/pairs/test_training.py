import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from safetensors.torch import load_file
from support.hub_server import running_hub
from support.identities import write_identities
from support.tiny import save_base_model, text_rows, timm_model, tiny_model
from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainingArguments

from hf_cbamr.cli.main import main
from hf_cbamr.metrics import FewNegativesWarning
from hf_cbamr.pairs import PairTrainer, PointwiseROCLoss, Verifier, calibrate_pairs, load_identities
from hf_cbamr.pairs.trainer import IdentitySampler

pytestmark = pytest.mark.slow

recipe = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "similarity.py"))["main"]


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    return write_identities(tmp_path_factory.mktemp("faces"))


@pytest.fixture(scope="module")
def flags(faces, tmp_path_factory):
    base = save_base_model("timm", tmp_path_factory.mktemp("base"))
    return ["--dataset", str(faces), "--model", base, "--image_size", "32", "--embedding_dim", "8", "--use_cpu"]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    recipe([*flags, "--output_dir", str(folder), "--finetune", "--learning_rate", "3e-3", "--num_train_epochs", "40"])
    return folder


def arguments(folder, **options):
    return TrainingArguments(folder, **{"per_device_train_batch_size": 20, "use_cpu": True, "max_steps": 2} | options)


def test_sampler_gives_each_row_once_in_runs_of_one_identity():
    identities = np.arange(40) % 5
    sampler = IdentitySampler(identities, 4, seed=0)
    order = list(sampler)
    assert sorted(order) == list(range(40))
    assert not np.ptp(identities[order].reshape(-1, 4), axis=1).any()
    assert list(sampler) == order
    sampler.set_epoch(1)
    assert list(sampler) != order


def test_recipe_beats_the_untrained_embedding_on_unseen_identities(run):
    results = json.loads((run / "results.json").read_text())
    assert results["test_auc"] > results["untrained_auc"] + 0.15
    for key in ("test_tpr@0.01", "untrained_tpr@0.01"):
        assert results[f"{key}_low"] <= results[key] <= results[f"{key}_high"]
    assert results["settings"]["dataset"].startswith("faces")
    assert "Certified" in (run / "README.md").read_text()


def test_export_is_a_plain_checkpoint_that_gives_the_reported_rates(run, faces):
    test = load_identities(faces)["test"]
    paths = [faces / name for name in test["id"]]
    pixels = AutoImageProcessor.from_pretrained(run)([Image.open(path) for path in paths], return_tensors="pt")
    with torch.no_grad():
        unit = torch.nn.functional.normalize(AutoModelForImageClassification.from_pretrained(run)(**pixels).logits)
    cosines, labels = (unit @ unit.T).numpy(), np.array(test["label"])
    (threshold,) = json.loads((run / "verifier.json").read_text())["calibration"]["thresholds"]
    results, same = json.loads((run / "results.json").read_text()), labels[:, None] == labels
    assert (cosines > threshold)[np.triu(same, 1)].mean() == pytest.approx(results["test_threshold_tpr"])
    # The threshold is one pair's own cosine, which another batch may round upwards.
    assert (cosines > threshold + 1e-6)[~same].mean() == pytest.approx(results["test_threshold_fpr"])

    verifier = Verifier.from_pretrained(run)
    for other, match in [(0, True), (cosines[0].argmin(), False)]:
        result = verifier.verify(paths[0], Image.open(paths[other]))
        assert result == {"score": pytest.approx(cosines[0, other], abs=1e-5), "match": match, "certified": True}


def test_by_default_only_the_head_is_trained(flags, tmp_path):
    recipe([*flags, "--output_dir", str(tmp_path), "--max_steps", "3", "--eval_strategy", "epoch", "--bf16"])
    base, trained = (load_file(Path(folder, "model.safetensors")) for folder in (flags[3], tmp_path))
    assert {name for name in base if not torch.equal(base[name], trained[name])} == {"fc.weight", "fc.bias"}
    assert torch.equal(trained["fc.weight"], load_file(tmp_path / "checkpoint-3/model.safetensors")["weight"])


def test_only_the_last_blocks_are_trained(flags, tmp_path):
    recipe([*flags, "--output_dir", str(tmp_path), "--max_steps", "2", "--trainable_blocks", "1"])
    base, trained = (load_file(Path(folder, "model.safetensors")) for folder in (flags[3], tmp_path))
    assert {name.split(".")[0] for name in base if not torch.equal(base[name], trained[name])} == {"layer4", "fc"}


def test_the_card_says_why_it_certifies_a_higher_rate_than_it_measures(run):
    card = (run / "README.md").read_text()
    assert "figures at 1% are measured" in card and "4 independent pairs" in card and "598 identities" in card


def test_finished_run_is_kept(run, flags):
    with pytest.raises(FileExistsError, match="--overwrite"):
        recipe([*flags, "--output_dir", str(run)])


def test_recipe_says_when_it_cannot_certify_and_pushes_only_the_export(flags, tmp_path):
    options = ["--loss", "pointwise", "--max_steps", "1", "--calibration_size", "0.2", "--push_to_hub"]
    with running_hub(tmp_path) as hub:
        with pytest.raises(ValueError, match=r"--target_fpr 0.64"):
            recipe([*flags, *options, "--target_fpr", "0.01", "--output_dir", str(tmp_path / "faces")])
        with pytest.warns(FewNegativesWarning, match="not certified"):
            recipe([*flags, *options, "--allow_uncertified", "--output_dir", str(tmp_path / "faces")])
        ((_, repo_id),) = hub.repos
        assert set(hub.files(repo_id)) == {
            "README.md",
            "config.json",
            "model.safetensors",
            "results.json",
            "verifier.json",
        }
        verifier = Verifier.from_pretrained(repo_id)
        verifier.push_to_hub(f"{repo_id}-copy")
        assert hub.files(f"{repo_id}-copy")["results.json"] == hub.files(repo_id)["results.json"]
    assert "Not certified" in repr(verifier)


def test_new_threshold_is_saved_without_the_old_results(run, faces, tmp_path):
    verifier, paths = Verifier.from_pretrained(run), sorted(faces.glob("*/0.png"))
    verifier.calibration = calibrate_pairs(verifier.embed(paths), range(30), fpr=0.2)
    verifier.save_pretrained(tmp_path)
    assert not (tmp_path / "results.json").exists()
    assert Verifier.from_pretrained(tmp_path).verify(*paths[:2])["certified"]


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "Upgrade"), ({"calibration": [1]}, "damaged")]
)
def test_unreadable_metadata_is_refused(run, tmp_path, change, message):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    (tmp_path / "verifier.json").write_text(json.dumps(json.loads((run / "verifier.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Verifier.from_pretrained(tmp_path)


def test_unreadable_image_is_named(run, faces):
    with pytest.raises(ValueError, match=r"nobody\.png"):
        Verifier.from_pretrained(run).verify(faces / "p0/0.png", faces / "nobody.png")


def test_resumed_run_equals_an_unbroken_one(faces, tmp_path):
    def train(checkpoint):
        args = arguments(tmp_path, max_steps=7, save_steps=4, learning_rate=1e-3)
        trainer = PairTrainer(
            timm_model(8), args, train_dataset=load_identities(faces)["train"], loss=PointwiseROCLoss()
        )
        trainer.train(checkpoint)
        return trainer.to_verifier().model.state_dict(), trainer.loss_modules.state_dict()

    torch.testing.assert_close(train(None), train(tmp_path / "checkpoint-4"), rtol=0, atol=0)


def test_trains_and_evaluates_on_text(tmp_path):
    rows = Dataset.from_dict(text_rows())
    model, tokenizer = tiny_model("text", tmp_path, list("abcd"))
    args = arguments(tmp_path, max_steps=30, learning_rate=0.01)
    trainer = PairTrainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    before = trainer.evaluate()["eval_tpr@0.01"]
    trainer.train()
    assert before < 0.9 < trainer.evaluate()["eval_tpr@0.01"]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 0, 0], {}, "one identity"),
        ([0, 1, 2], {}, "no positive pair"),
        ([0, 0, 1], {"items_per_identity": 20}, "second identity"),
        ([0, 0, 1], {"loss": torch.nn.Linear(1, 1)}, "without parameters"),
    ],
)
def test_hopeless_training_is_refused(tmp_path, labels, options, message):
    with pytest.raises(ValueError, match=message):
        PairTrainer(timm_model(), arguments(tmp_path), train_dataset=Dataset.from_dict({"label": labels}), **options)


def test_the_command_pushes_a_verifier(run, tmp_path):
    with running_hub(tmp_path) as hub:
        main(["push", str(run), "owner/faces"])
        assert "verifier.json" in hub.files("owner/faces")


def test_a_run_does_not_resume_on_other_splits(flags, tmp_path):
    flags = [*flags, "--output_dir", str(tmp_path), "--save_total_limit", "1", "--max_steps", "1"]
    recipe(flags)
    with pytest.raises(ValueError, match="digest"):
        recipe([*flags, "--overwrite", "--split_seed", "1", "--resume_from_checkpoint", str(tmp_path / "checkpoint-1")])
