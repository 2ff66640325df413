import json
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hf_cbamr.fairness import FairScorer
from hf_cbamr.research import fair_scoring as experiment
from hf_cbamr.research.fair_tables import load_adult, load_compas

recipe = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "fair_scoring.py"))["main"]


@pytest.fixture
def data_dir(tmp_path):
    """Generated rows in the publishers' formats."""
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(2, size=(2, 1000))
    ages = (40 + 10 * rng.normal(labels + groups)).astype(int)
    lines = [
        f"{age}, ?, 7, HS-grad, 9, Divorced, Sales, Wife, White, {['Female', 'Male'][group]}, 0, 0, 40, Peru, "
        + ["<=50K", ">50K"][label]
        for age, label, group in zip(ages, labels, groups, strict=True)
    ]
    (tmp_path / "adult.data").write_text("\n".join(lines[:600]) + "\n\n")
    (tmp_path / "adult.test").write_text("|1x3 Cross validator\n" + ".\n".join(lines[600:]) + ".\n\n")

    counts = ["juv_fel_count", "juv_misd_count", "priors_count", "decile_score", "v_decile_score"]
    rows = pd.DataFrame(rng.integers(5, size=(1000, 5)), columns=counts).assign(
        age=ages,
        race=np.array(["Hispanic", "African-American"])[groups],
        days_b_screening_arrest=[-31, None, 30, *[0] * 997],
        c_charge_degree=[*"F" * 999, "O"],
        is_recid=np.where(np.arange(1000) == 5, -1, labels),
        c_jail_in="2013-08-13 06:00:00",
        c_jail_out="2013-08-15 05:00:00",
    )
    (tmp_path / "compas").mkdir()
    pd.concat([rows, rows["decile_score"]], axis=1).to_csv(tmp_path / "compas" / "compas-scores.csv", index=False)
    return tmp_path


def test_the_publishers_formats_are_read(data_dir):
    train, test = load_adult(data_dir)
    assert (train.features.shape, test.features.shape) == ((600, 14), (400, 14))
    assert 0.4 < test.labels.mean() < 0.6
    train, test = load_compas(data_dir)
    assert (train.features.shape, test.features.shape) == ((796, 11), (200, 11))
    assert set(train.groups) == {"African-American", "Other"} and (train.features[:, 7] == 1).all()


def test_missing_and_wrong_files_are_named(data_dir):
    with pytest.raises(FileNotFoundError, match=r"adult\.data.*--data_dir"):
        load_adult(data_dir / "compas")
    for name, load in (("adult.test", load_adult), ("compas-scores.csv", load_compas)):
        for content in (b"a,b\n1,2\n", b"", b"\xff\xfe\x00"):
            (data_dir / name).write_bytes(content)
            with pytest.raises(ValueError, match=name):
                load(data_dir)


@pytest.mark.parametrize(
    ("dataset", "constraint", "prefix"),
    [
        ("adult", "none", "test_gap_"),
        ("compas", "auc", "test_gap_bpsn"),
        ("adult", "roc", ("test_gap_n", "test_gap_p")),
    ],
)
@pytest.mark.slow
def test_the_recipe_writes_plots_and_the_largest_constrained_gap(data_dir, monkeypatch, dataset, constraint, prefix):
    monkeypatch.setattr(experiment, "FairScorer", partial(FairScorer, max_iter=200))
    folder = data_dir / "out"
    argv = ["--dataset", dataset, "--constraint", constraint, "--data_dir", str(data_dir), "--output_dir", str(folder)]
    recipe(argv)
    results = json.loads((folder / "results.json").read_text())
    assert results["test_auc"] > 0.6
    assert results["test_max_gap"] == max(abs(gap) for name, gap in results.items() if name.startswith(prefix))
    assert {path.name for path in folder.iterdir()} == {"results.json", "roc.png", "group_roc.png"}
    with pytest.raises(FileExistsError, match="--overwrite"):
        recipe(argv)


@pytest.mark.real_data
def test_real_adult_has_the_official_split():
    train, test = load_adult()
    assert (train.features.shape, test.features.shape) == ((32561, 107), (16281, 107))
    assert (train.labels.sum(), test.labels.sum()) == (7841, 3846)


@pytest.mark.real_data
def test_real_compas_comes_near_the_published_figure(tmp_path):
    results = experiment.run_experiment("compas", "auc", tmp_path)
    assert results["test_auc"] > 0.69 and results["test_max_gap"] < 0.06
