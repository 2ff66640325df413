"""The gate on tables of scores: which rows are fresh, and which subjects and groups a promise is about."""

import numpy as np
import pandas as pd
import pytest
from support.runs import quick_reports

from hf_cbamr import workflows
from hf_cbamr.provenance.score_tables import find_known_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


def table(seed, sites="A"):
    rng = np.random.default_rng(seed)
    labels = (rng.random(1200) < 0.2).astype(int)
    scores = {"old": rng.normal(1.5 * labels), "new": rng.normal(3.0 * labels)}
    return pd.DataFrame({"label": labels, "site": rng.choice(list(sites), len(labels)), **scores})


def gate(folder, ours, theirs, fresh, **options):
    rankers = [
        workflows.calibrate(rows, score_columns=name, fpr=0.05, output_dir=folder / name, **options).ranker
        for name, rows in (("new", ours), ("old", theirs))
    ]
    return workflows.evaluate(rankers[0], fresh, baseline=rankers[1], num_resamples=20, output_dir=folder / "e").gate


def test_a_rate_of_rows_is_not_tested_on_subjects(tmp_path):
    assert gate(tmp_path, table(0), table(1), table(2).assign(subject=np.arange(1200) // 6)).is_better


@pytest.mark.parametrize(("sites", "is_better"), [("AC", False), ("ab", True), ("ABC", True)])
def test_the_challenger_needs_every_group_of_the_baseline(sites, is_better, tmp_path):
    found = gate(tmp_path, table(0, sites), table(1, "AB"), table(2, sites), group_columns="site", certify_each="site")
    assert found.is_better == is_better
    assert is_better or "that hold in B," in found.obstacles[0]


SAVED = {
    "9 decimals": lambda scores: scores.round(9),
    "4 decimals": lambda scores: scores.round(4),
    "float32": lambda scores: scores.astype(np.float32).astype(float),
    "15 digits": np.vectorize(lambda score: float(f"{score:.15g}")),
}


@pytest.mark.parametrize("keeps_ids", [True, False])
@pytest.mark.parametrize("saved", SAVED)
def test_known_rows_are_found_after_their_scores_were_rounded(saved, keeps_ids):
    known, fresh = np.random.default_rng(0).normal(size=(2, 1000, 1))
    ids = [str(row) for row in range(2000)]
    found = find_known_rows(ids[:1000], known, ids if keeps_ids else ids[::-1], SAVED[saved](np.vstack([known, fresh])))
    assert found[:1000].mean() > 0.99 and found[1000:].mean() < 0.05
    assert find_known_rows(ids[:1000], known, ids[:1000], SAVED[saved](fresh)).mean() < 0.01


@pytest.mark.parametrize("decimals", [0, 2])
def test_few_decimals_give_rows_away_only_where_all_ids_agree(decimals):
    known, fresh = np.random.default_rng(0).normal(size=(2, 1000, 1))
    ids = [str(row) for row in range(1000)]
    assert find_known_rows(ids, known, ids, known.round(decimals)).all()
    assert not find_known_rows(ids, known, ids, fresh.round(decimals)).any()
