import io
import json

import numpy as np
import pandas as pd
import pytest
from support.tiny import LABELS, save_base_model, text_rows, write_photos
from support.training import small_splits

from hf_cbamr import load_data, tpr_at_fpr
from hf_cbamr.cli.main import main
from hf_cbamr.data.cache import read_entry
from hf_cbamr.research.comparing.folds import make_folds
from hf_cbamr.research.comparing.runs import Runs
from hf_cbamr.research.comparing.study import Entry, run_study
from hf_cbamr.training.frozen import FrozenBackbone

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")]


def calls_to(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def compare(folder, flags):
    main(["compare", *flags.split(), "--fpr", "0.2", "--output_dir", str(folder / "out")])
    return {result["name"]: result for result in json.loads((folder / "out/comparison.json").read_text())["results"]}


@pytest.mark.parametrize("count", [1, 3])
def test_folds_keep_their_parts_apart(count, tmp_path):
    splits = small_splits("text", tmp_path)
    rows, folds = make_folds(splits, count, 0)
    for fold in folds:
        assert sorted([*fold.train, *fold.validation, *fold.test]) == list(range(len(rows)))
    tested = rows.select(np.concatenate([fold.test for fold in folds]))["id"]
    assert sorted(tested) == sorted((splits["test"] if count == 1 else rows)["id"])


def test_a_study_tunes_on_validation_and_pools_folds_of_any_scale(tmp_path):
    rows, folds = make_folds(small_splits("text", tmp_path), 2, 0)

    class Known(Runs):
        """Each setting ranks one split perfectly and the other backwards; each fold has its own offset."""

        def scores(self, settings, fold):
            signs = {split: 1 if settings["good"] in (split, "both") else -1 for split in ("validation", "test")}
            parts = {split: sign * self.labels[getattr(fold, split)] for split, sign in signs.items()}
            return {split: np.tile(part[:, None] + 100 * folds.index(fold), 2) for split, part in parts.items()}

    runs = Known(rows, tmp_path)
    entries = [
        Entry("tuned", [{"good": "test"}, {"good": "validation"}], runs),
        Entry("best", [{"good": "both"}], runs),
    ]
    tuned, best = run_study(entries, folds, [0], [0.1], num_resamples=20)
    assert (tuned.chosen, tuned.tpr, best.tpr, best.lead) == ([1, 1], [0], [1], (1, 1, 1))


def test_fine_tuning_reports_its_runs_and_trains_none_twice(tmp_path, monkeypatch):
    photos, model = write_photos(tmp_path / "photos"), save_base_model("timm", tmp_path / "base")
    flags = (
        f"--dataset {photos} --labels {' '.join(LABELS)} --model {model} --preset fast --image_size 32 --max_steps 2"
    )
    trained = calls_to(monkeypatch, Runs, "_train")
    first = compare(tmp_path, f"{flags} --seeds 0 --losses fh fh:head=shared")
    [run] = (tmp_path / "out/runs").iterdir()
    labels = small_splits("timm", tmp_path)["test"]["label"]
    assert first["fh"]["tpr"] == [tpr_at_fpr(labels, np.load(io.BytesIO(read_entry(run)))["test"], 0.2).tpr]
    second = compare(tmp_path, f"{flags} --seeds 0 --losses fh cbamr")
    assert len(trained) == 2 and second["fh"] == first["fh"]
    assert "| cbamr |" in (tmp_path / "out/comparison.md").read_text() and (tmp_path / "out/comparison.png").exists()


def test_a_frozen_sweep_embeds_once(tmp_path, monkeypatch):
    pd.DataFrame(text_rows(90)).to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--dataset {tmp_path}/rows.csv --model {save_base_model('text', tmp_path / 'base')} --frozen --folds 2"
    embedded, trained = calls_to(monkeypatch, FrozenBackbone, "_embed"), calls_to(monkeypatch, Runs, "_train")
    results = compare(tmp_path, f"{flags} --seeds 0 1 --losses ce cbamr --sweep sigma=0.1,0.5 --learning_rate 0.02")
    assert list(results) == ["ce sigma=0.1", "ce sigma=0.5", "cbamr sigma=0.1", "cbamr sigma=0.5"]
    assert (len(embedded), len(trained)) == (1, 3 * 2 * 2)  # sigma means nothing to ce
    assert all(result["auc"] > 0.9 for result in results.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--losses x", "Unknown loss"),
        ("--sweep sigmas=1", "NAME=VALUE"),
        ("--sweep sigma=wide", "cannot take"),
        ("--seed 1", "unrecognized"),
    ],
)
def test_mistakes_are_found_before_training(flags, message, tmp_path, capsys):
    pd.DataFrame(text_rows()).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(SystemExit):
        compare(tmp_path, f"--dataset {tmp_path}/rows.csv {flags}")
    assert message in capsys.readouterr().err


def test_a_perfect_model_is_perfect_however_the_classes_fall_into_folds(tmp_path):
    frame = (
        pd.DataFrame(text_rows(120))
        .sort_values("label")
        .assign(site=[f"s{row % 4 if row < 40 else row % 2 + 2 * (row > 110)}" for row in range(120)])
    )
    rows, folds = make_folds(load_data(frame, subject_column="site"), 4, 0)

    class Perfect(Runs):
        def scores(self, settings, fold):
            return {"test": np.tile(self.labels[fold.test][:, None] + np.linspace(0, 0.5, len(fold.test))[:, None], 2)}

    [result] = run_study([Entry("perfect", [{}], Perfect(rows, tmp_path))], folds, [0], [0.01], num_resamples=2)
    assert result.tpr == [1]


def test_cuts_and_fairness_are_followed_on_frozen_features(tmp_path):
    rows = pd.DataFrame(text_rows(120))
    rows = rows.assign(
        site=list("aabb" * 30), label=[2 if label == 2 else row // 3 % 2 for row, label in enumerate(rows["label"])]
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--dataset {tmp_path}/rows.csv --model {save_base_model('text', tmp_path / 'base')} --frozen --seeds 0"
    flags += " --learning_rate 0.02 --num_train_epochs 20 --group_columns site --losses fh fh:fairness=xauc"
    every, top = compare(tmp_path, flags), compare(tmp_path, f"{flags} --cuts 2")
    assert top["fh"]["tpr"][0] == 1 > every["fh"]["tpr"][0]
    assert len({path.read_bytes() for path in (tmp_path / "out/runs").iterdir()}) == 2
