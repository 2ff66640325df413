"""The clock is a stand-in wherever a result depends on it, so no test here depends on the machine's speed."""

import itertools
import logging
import types
import uuid

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from support.rankers import read_csv
from support.runs import quick_reports, write_blocks
from support.tiny import LABELS, save_base_model, text_rows, write_photos
from transformers import pipeline

from hf_cbamr import Ranker, load_data, workflows
from hf_cbamr.recipe.auto import search, sizing
from hf_cbamr.recipe.auto.backbones import family_of
from hf_cbamr.recipe.auto.sizing import Sizing, Speed
from hf_cbamr.recipe.options import FitSpec
from hf_cbamr.training import paced
from hf_cbamr.training.frozen import FrozenBackbone

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    write_photos(folder / "photos", 50)
    for kind in ("dinov2", "text"):
        save_base_model(kind, folder / kind, layers=6)
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    monkeypatch.setenv("HF_CBAMR_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def train(home, tmp_path):
    def call(dataset=home / "photos", **options):
        usual = {"model": str(home / "dinov2"), "labels": LABELS, "target_fpr": 0.2, "num_train_epochs": 1}
        options = {"preset": "auto", "output_dir": str(tmp_path / uuid.uuid4().hex)} | usual | options
        return workflows.train(dataset, **options), options["output_dir"]

    return call


def watch(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(given) or original(*given, **named))
    return calls


def tick(monkeypatch, module, step):
    clock = itertools.count(0, step)
    monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))


def test_it_ships_a_plain_certified_checkpoint_and_says_why(train, home, caplog):
    caplog.set_level(logging.INFO, "hf_cbamr")
    results, folder = train(trainable_blocks=2)
    found, rows = results.extra["auto"], read_csv(f"{folder}/test_predictions.csv")
    assert len(found["tried"]) == 3 and found["tried"][found["winner"]] == max(found["tried"].values()) > 0.8
    assert "Chose" in caplog.text and "<- kept" in caplog.text
    assert results.calibration.certified.all() and results.calibration.basis == "checked"
    paths = [str(home / "photos" / row["id"]) for row in rows]
    scores = Ranker.from_pretrained(folder).score(paths)
    np.testing.assert_allclose(
        scores, [[float(row["cut_0"]), float(row["cut_1"])] for row in rows], atol=results.calibration.margin
    )
    plain = {one["label"]: one["score"] for one in pipeline("image-classification", folder)(paths[0])}
    assert [plain["above none"], plain["above mild"]] == pytest.approx(scores[0], abs=1e-3)


def test_held_out_rows_do_not_touch_the_model(train, tmp_path):
    weights = []
    for seed in (1, 2):
        write_blocks(tmp_path / f"{seed}/train", (30, 30))
        for offset, split in enumerate(("validation", "calibration", "test")):
            write_blocks(tmp_path / f"{seed}/{split}", (10, 10), 10 * seed + offset)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_CBAMR_CACHE", str(tmp_path / f"cache-{seed}"))
            tick(patch, paced, 0)
            weights.append(Ranker.from_pretrained(train(tmp_path / str(seed), labels=None)[1]).model.state_dict())
    assert all(value.equal(weights[1][name]) for name, value in weights[0].items())


def test_another_confidence_reuses_the_model_and_nothing_else_does(train, monkeypatch, tmp_path):
    first = train()[0]
    trials, embedded = watch(monkeypatch, search._Trial, "run"), watch(monkeypatch, FrozenBackbone, "_embed")
    second = train(confidence=0.9)[0]
    assert (trials, embedded) == ([], []) and second.extra["auto"] == first.extra["auto"]
    assert second.calibration.confidence == 0.9 and second.calibration.certified.all()
    for count, other in enumerate([{"split_seed": 1}, {"target_fpr": 0.4}, {"cuts": "severe"}, {"overwrite": True}], 1):
        train(**other)
        assert len(trials) == count
    for entry in (tmp_path / "cache/auto").iterdir():
        if len(content := entry.read_bytes()) > 10_000:
            entry.write_bytes(content[:-5] + bytes([content[-5] ^ 1]) + content[-4:])
    train()
    assert len(trials) == 5


def test_other_groups_train_anew(train, home, monkeypatch):
    trials, rows = watch(monkeypatch, search._Trial, "run"), pd.DataFrame(text_rows(150))
    options = {"model": str(home / "text"), "labels": None, "fairness": "roc", "group_columns": "site", "max_steps": 1}
    for sites in ("ab" * 75, "ab" * 75, "aabbb" * 30):
        train(rows.assign(site=list(sites)), **options)
    assert len(trials) == 2


def test_a_failed_download_is_tried_again(train, home, monkeypatch):
    monkeypatch.setitem(sizing.FAMILIES, "image", (str(home / "dinov2"), str(home / "absent/folder")))
    monkeypatch.setattr(sizing, "sizes_for", lambda *_: [32])
    attempts = watch(monkeypatch, Sizing, "_time_large")
    for _ in range(2):
        train(model="", frozen=True)
    assert len(attempts) == 2


@pytest.mark.parametrize("winner", [0, 1])
def test_the_results_record_what_gave_the_model(winner, train, monkeypatch):
    areas = iter([0.5, 0.9] if winner else [0.9, 0.5])
    monkeypatch.setattr(search._Trial, "_normalized_partial_auc", lambda *_: next(areas))
    settings = train(frozen=True)[0].run.settings
    assert (settings["loss"], settings.get("sigma")) == [("fh", None), ("cbamr", 0.1)][winner]
    assert "learning_rate" not in settings


def test_text_with_a_loss_of_the_users_own(train, home):
    options = {"model": str(home / "text"), "labels": None, "loss": "ce", "trainable_blocks": 1}
    results, folder = train(pd.DataFrame(text_rows(150)), **options)
    assert list(results.extra["auto"]["tried"]) == [search._TRAINED]
    assert Ranker.from_pretrained(folder).loss == "ce"


def test_training_ends_with_its_time_and_resumes_where_it_was(train, monkeypatch, tmp_path):
    tick(monkeypatch, paced, 50)
    monkeypatch.setattr(search, "seconds_to_finish", lambda *_: 0)
    options = {"output_dir": str(tmp_path / "run"), "num_train_epochs": 100, "time_budget": 10}
    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("hf_cbamr.workflows.training.time", search.time)
    monkeypatch.setattr(Sizing, "_left", lambda self: 1e6)
    steps, step = [], paced.PacedTrainer.training_step

    def interrupted(*given):
        steps.append(given[0].state.global_step)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return step(*given)

    monkeypatch.setattr(paced.PacedTrainer, "training_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    train(**options, resume_from_checkpoint=True)
    assert steps[:8] == [*range(8)] and steps[8:] in ([*range(6, 12)], [*range(6, 13)])  # 600 seconds, at 50 each
    assert not list((tmp_path / "run").glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("rows", "blocks", "given", "expected"),
    [
        (1000, 2, {}, (8, "none")),
        (4000, 2, {}, (4, "none")),
        (50_000, 2, {}, (3, "none")),
        (50_000, None, {}, (8, "light")),
        (50_000, 2, {"num_train_epochs": 20}, (20, "none")),
    ],
)
def test_large_data_gets_fewer_epochs_unless_it_is_augmented(rows, blocks, given, expected, home):
    train = load_data(home / "photos", labels=LABELS)["train"].select([0] * rows)
    spec, choice = FitSpec({"use_cpu": True, **given}), sizing.Choice(str(home / "dinov2"), None, None, blocks)
    model, _ = search.build(choice.model, None, None, spec, train.select(range(8)))
    args = search.Search(given, 0)._settled(spec, model, choice, train).args
    assert (args.num_train_epochs, args.augment) == expected


def test_a_budget_that_is_too_small_is_named_at_the_start(train):
    with pytest.warns(UserWarning, match="needs more than 0.01 minutes"):
        assert train(time_budget=0.01, preset=None)[0].extra["auto"]["steps"] == 0


@pytest.mark.parametrize(
    ("options", "message"), [({"time_budget": -1}, "positive"), ({"frozen": True, "loss": "ce"}, "leave out --frozen")]
)
def test_refusals(train, options, message):
    with pytest.raises(ValueError, match=message):
        train(**options)


@pytest.mark.parametrize(
    ("errors", "many_rows", "depth"),
    [([0.8, 0.5], 1, None), ([0.8, 0.6], 1, 5), ([0.8, 0.6], 5000, None), ([0.8, 0.79], 5000, 5)],
)
def test_more_time_never_buys_less_and_each_choice_fits(errors, many_rows, depth, home, monkeypatch):
    monkeypatch.setattr(sizing, "_MANY_ROWS", many_rows)
    monkeypatch.setitem(sizing.FAMILIES, "image", (str(home / "dinov2"), large := f"{home}/dinov2/"))
    monkeypatch.setattr(sizing, "sizes_for", lambda *_: [32, 64, 112, 224, 448])
    monkeypatch.setattr(sizing, "time_model", lambda *_: Speed(0.01, 1.0))
    monkeypatch.setattr(sizing, "_probe", lambda *_: errors)
    rows = load_data(home / "photos", labels=LABELS)["train"]
    sizes, chosen = Sizing(rows, 100, FitSpec({}), 0), []
    for seconds in (200, 1e3, 3e3, 1e4, 1e5, 1e7):
        monkeypatch.setattr(sizes, "_left", lambda seconds=seconds: seconds)
        chosen.append(sizes.choose())
        assert sizes.seconds(chosen[-1]) <= seconds
    assert [one.image_size for one in chosen] == sorted(one.image_size for one in chosen)
    assert (chosen[1].depth, chosen[1].blocks) == (depth, 2)
    assert chosen[-1] == sizing.Choice(large, 448, None, None)

    sizes.large = str(home / "absent/folder")
    assert sizes.choose() == sizing.Choice(str(home / "dinov2"), 448, None, None)


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("The film was not as good as the book, but I enjoyed it.", "english"),
        ("Der Film war nicht so gut wie das Buch, aber er hat mir gefallen.", "multilingual"),
        ("映画は本ほど良くなかったが、楽しめた。", "multilingual"),
    ],
)
def test_other_languages_get_a_multilingual_model(text, family):
    assert family_of(Dataset.from_dict({"text": [text]})) == family
