"""A training beside a Hub that fails, a tracker, and loader workers as other systems start them."""

import multiprocessing
import sys

import pytest
from support.hub_server import Repo, running_hub
from support.runs import quick_reports, tiny_options, train, write_blocks
from support.training import small_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_cbamr import Ranker, load_data
from hf_cbamr.fitting import settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def blocks(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    return write_blocks(tmp_path / "photos")


@pytest.mark.slow
def test_a_hub_that_is_down_ends_no_training(tmp_path):
    with running_hub(tmp_path) as hub, pytest.warns(UserWarning, match="saved, but not pushed"):
        hub.outages["info"] = 1 + 3  # the check at the start, and each attempt of the first push
        trainer = small_trainer("timm", tmp_path, push_to_hub=True, hub_model_id="owner/m", max_steps=2, save_steps=1)
        trainer.train()
        assert trainer.state.global_step == 2 and len(hub.repos["model", "owner/m"].commits) == 2
        hub.fail_commits = True
        trainer.save_model()
        with pytest.raises(ConnectionError):
            trainer.push_to_hub()


@pytest.mark.slow
def test_a_push_that_would_be_refused_stops_a_run_before_it_trains(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_cbamr.fitting.fitting.run_trainer", None)
    with running_hub(tmp_path) as hub:
        hub.repos["model", "owner/private"] = Repo(private=True)
        hub.repos["model", "owner/taken"] = Repo(commits={"a" * 40: {"pytorch_model.bin": b"weights"}})
        for name, words in [("owner/private", "is private"), ("owner/taken", "another model")]:
            options = {"push_to_hub": True, "hub_model_id": name, "hub_private_repo": False}
            with pytest.raises(ValueError, match=words):
                train(blocks, tmp_path / "run", **options)
            with pytest.raises(ValueError, match=words):
                small_trainer("timm", tmp_path / "plain", **options)


@pytest.mark.slow
def test_a_run_whose_push_fails_is_whole_and_says_what_to_type(blocks, tmp_path):
    with running_hub(tmp_path) as hub:
        hub.fail_commits = True
        with pytest.raises(ConnectionError, match=r"`hf-cbamr push \S+ owner/m`"):
            train(blocks, tmp_path / "run", push_to_hub=True, hub_model_id="owner/m")
    assert Ranker.from_pretrained(tmp_path / "run").calibration.basis == "checked"


@pytest.mark.slow
def test_a_frozen_run_logs_to_its_tracker_also_from_the_cache(blocks, tmp_path):
    model = tiny_options(tmp_path)["model"]
    losses = []
    for name in ("first", "second"):
        train(blocks, tmp_path / name, preset="auto", model=model, frozen=True, report_to="tensorboard")
        events = [EventAccumulator(str(path)).Reload() for path in (tmp_path / name).rglob("*tfevents*")]
        losses += [one.Scalars("train/train_loss")[0].value for one in events if one.Tags()["scalars"]]
    assert len(losses) == 2 and 0 < losses[0] == losses[1] < 0.7  # a constant guess has log(2)


@pytest.mark.parametrize(
    ("method", "program", "options", "expected"),
    [
        ("fork", "script.py", {}, 8),
        ("fork", "script.py", {"frozen": True}, 0),
        ("spawn", "script.py", {}, 0),
        ("forkserver", "script.py", {}, 0),
        ("spawn", "script.py", {"dataloader_num_workers": 2}, 2),
        ("spawn", "hf-cbamr.exe", {}, 8),
    ],
)
def test_workers_start_by_default_only_where_they_help_and_are_safe(
    method, program, options, expected, blocks, monkeypatch
):
    monkeypatch.setattr(settings, "default_workers", lambda _: 8)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    monkeypatch.setattr(sys, "argv", [program])
    spec = settings.RunOptions.of(blocks, "fast", options).choose_spec(load_data(blocks)["train"])
    assert spec.args.dataloader_num_workers == expected


@pytest.mark.slow
def test_no_worker_outlives_its_use(tmp_path):
    before = set(multiprocessing.active_children())
    trainer = small_trainer("timm", tmp_path, dataloader_num_workers=1, max_steps=1)
    trainer.train()
    assert set(multiprocessing.active_children()) == before
    trainer.predict(trainer.eval_dataset)
    assert set(multiprocessing.active_children()) == before
    assert "eval_loss" in trainer.evaluate()
