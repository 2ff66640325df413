import inspect
import shutil

import pytest
import torch
from datasets import ClassLabel
from safetensors.torch import save_file
from support.training import assert_same_state, small_trainer, state_of, with_groups
from transformers import Trainer, TrainerCallback

from hf_cbamr import CBAMRLoss
from hf_cbamr.training.checkpoints import check_loss_state, load_loss_state
from hf_cbamr.training.hooks import StatefulLossTrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")]

# An epoch has six steps, so step 4 is in the middle of one.
STEPS = {"max_steps": 8, "save_strategy": "steps", "save_steps": 2, "save_total_limit": None, "eval_strategy": "no"}


@pytest.mark.parametrize(
    ("kind", "step", "options"),
    [
        ("timm", 4, {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "augment": "autoaugment"}),
        ("timm", 6, {"rank_by": "similarity", "optim_args": "momentum=0.9"}),
        ("vit", 4, {"lr_scheduler_type": "cosine"}),
        ("dinov2", 4, {"loss": "eban"}),
        ("text", 4, {"fairness": "roc", "train": with_groups}),
        ("text", 4, {"fairness": "xauc", "train": with_groups, "gradient_accumulation_steps": 2}),
    ],
)
def test_resuming_equals_not_stopping(kind, step, options, tmp_path):
    unbroken = small_trainer(kind, tmp_path, **STEPS, **options)
    unbroken.train()
    resumed = small_trainer(kind, tmp_path, "resumed", **STEPS, **options)
    resumed.train(tmp_path / f"run/checkpoint-{step}")
    assert_same_state(unbroken, resumed)


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2"])
def test_ends_on_the_checkpoint_with_the_best_tpr(kind, tmp_path):
    trainer, states = small_trainer(kind, tmp_path, max_steps=6, save_strategy="steps", save_steps=2), []
    trainer._metrics = lambda outputs, labels: {"tpr@0.2": [0.3, 0.9, 0.5][len(states)]}

    class Snapshots(TrainerCallback):
        def on_save(self, *args, **kwargs):
            states.append(state_of(trainer))

    trainer.add_callback(Snapshots())
    trainer.train()
    torch.testing.assert_close(state_of(trainer), states[1], atol=0, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    small_trainer("text", folder, **STEPS).train()
    return folder / "run"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": 5}, "cache_size was 12 and is now 5"),
        ({"loss": "fh"}, "loss was 'cbamr'"),
        ({"train": lambda rows: rows.cast_column("label", ClassLabel(names=list("zyx")))}, "labels was"),
    ],
)
def test_other_settings_are_refused(saved, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        small_trainer("text", tmp_path, **STEPS | options).train(saved / "checkpoint-4")


def test_unusable_checkpoints_are_refused(saved, tmp_path):
    trainer = small_trainer("text", tmp_path, **STEPS)
    with pytest.raises(ValueError, match="no whole checkpoint"):
        trainer.train(True)
    checkpoint = shutil.copytree(saved / "checkpoint-4", tmp_path / "checkpoint-4")
    save_file({}, checkpoint / "loss_state.safetensors", {"format_version": "2"})
    with pytest.raises(ValueError, match="Upgrade"):
        trainer.train(checkpoint)
    (checkpoint / "trainer_state.json").write_text('{"epoch": ')
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        trainer.train(checkpoint)


PRIVATE_HOOKS = {
    "_get_train_sampler": "train_dataset",
    "_save_rng_state": "output_dir",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_best_model": "",
    "_save_checkpoint": "model trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_hp_search_setup": "trial",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_get_dataloader": "dataset description batch_size sampler_fn is_training dataloader_key",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_get_output_dir": "trial",
    "save_model": "output_dir _internal_call",
}


def test_transformers_still_has_the_private_methods_that_we_rely_on():
    for name, arguments in PRIVATE_HOOKS.items():
        found = list(inspect.signature(getattr(Trainer, name, lambda: None)).parameters)
        assert found == ["self", *arguments.split()], f"Trainer.{name} changed: update hf_cbamr/training/hooks.py"
    assert hasattr(Trainer, "loss_is_scaled_for_ga"), "Trainer changed its accumulation switch: update hooks.py"
    overridden = {name for name in vars(StatefulLossTrainer) if name[0] == "_" != name[1] and hasattr(Trainer, name)}
    assert overridden <= PRIVATE_HOOKS.keys()


def test_format_1_of_the_loss_state_still_loads(tmp_path):
    """Written here as the first release wrote it: two cached classes of two slots, and the spare slot."""
    stored = torch.tensor([[1.0], [2.0], [3.0], [0.0], [0.0]])
    tensors = {"embeddings": stored, "norms": stored[:, 0].clone(), "pushed": torch.tensor([5, 1])}
    metadata = {"format_version": "1", "signature": '{"labels": ["a", "b", "c"], "cache_size": 2}'}
    save_file({f"objective.cache.{k}": v for k, v in tensors.items()}, tmp_path / "loss_state.safetensors", metadata)

    modules = torch.nn.ModuleDict({"objective": CBAMRLoss(3, 1, cache_size=2)})
    check_loss_state({"labels": list("abc"), "cache_size": 2, "added later": 1}, tmp_path)
    load_loss_state(modules, tmp_path)
    modules["objective"].cache.push(torch.tensor([[8.0], [9.0]]), torch.tensor([0, 1]), torch.tensor(True))
    assert modules["objective"].cache.embeddings[:4, 0].tolist() == [1, 8, 3, 9]
