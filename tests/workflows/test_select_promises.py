"""What `select` certifies when inputs recur, and what it keeps of a ranker's budget."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.runs import quick_reports
from support.sheets import label_all

from hf_cbamr import workflows
from hf_cbamr.data.options import DataOptions
from hf_cbamr.metrics.from_the_top import PoolBudget, descend
from hf_cbamr.provenance.rows import Rows
from hf_cbamr.provenance.seen import LEARNT
from hf_cbamr.provenance.usable import Purpose, Ranking, usable_rows
from hf_cbamr.ranker.score_table import read_scores
from hf_cbamr.selection.draws import Draws
from hf_cbamr.selection.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pool_of(texts, **columns):
    return Pool.of_inputs(DataOptions(pd.DataFrame({"text": texts, **columns})), None, "certify")


def pool_of_scores(texts):
    table = pd.DataFrame({"text": texts, "score": 0.5})
    return Pool.of_scores(read_scores(DataOptions(table, labels=["ok", "bad"]), labelled=False), 0)


@pytest.mark.parametrize("read", [pool_of, pool_of_scores])
def test_a_recurring_text_is_drawn_as_often_as_it_occurs(read):
    pool = read(["thanks" if row % 5 == 0 else f"message {row}" for row in range(2000)])
    draws = Draws.of(pool, None, 100)
    members = draws.members(400)
    recurring = members[members % 5 == 0]
    assert len(members) - len(recurring) == 400
    assert stats.binomtest(len(recurring), len(members), 0.2).pvalue > 0.001
    assert len(set(pool.places[recurring])) == len(recurring)
    assert draws.counts.sum() == 1601


def test_subjects_that_share_a_text_stay_apart():
    pool = pool_of(["thanks" if row % 2 else f"message {row}" for row in range(100)], patient_id=np.arange(100) // 2)
    assert Draws.of(pool, None, 10).available == 40


def test_a_learnt_text_stays_only_if_it_recurs_and_never_counts():
    pool = pool_of(["thanks"] * 20 + [f"message {row}" for row in range(200)])
    seen = pool.as_record(np.array([0, 20]), LEARNT)
    draws = Draws.of(pool, usable_rows(Rows.of(pool.dataset), seen, Purpose.CERTIFYING_FROM_A_POOL, Ranking(2)), 0)
    assert np.sum(draws.rows < 20) >= 19
    assert 20 not in draws.rows
    assert draws.available == 199


def recurring(rng):
    """Eight harmless inputs score highest and are 6.4% of the traffic. Returns the scores, and the true rate."""
    scores = np.where(rng.random(1500) < 0.064, rng.integers(2, 10, 1500), rng.random(1500))
    return scores, lambda limit: 0.008 * np.sum(np.arange(2, 10) > limit) + 0.936 * max(1 - limit, 0)


def duplicated(rng):
    return rng.permutation(np.repeat(rng.random(300), 5)), lambda limit: 1 - limit


@pytest.mark.parametrize("world", [recurring, duplicated])
def test_the_rate_over_rows_holds_and_is_used(world):
    rng = np.random.default_rng(0)
    order = np.arange(1500)
    negatives = np.zeros(1500, dtype=np.int64)
    rates = []
    for _ in range(100):
        scores, true_rate = world(rng)
        inputs = np.unique(scores, return_inverse=True)[1]
        pool = SimpleNamespace(ids=order, order=order, places=order, inputs=inputs, records=inputs)
        draws = Draws.of(pool, None, 100)
        allowed = PoolBudget.of_sample(np.array([0.05]), 0.95, draws.labels_of_sample(negatives))
        size = min(draws.available, 200)
        members = draws.members(size)
        descent = descend(scores[members], negatives[members], members, 0, allowed.errors(size)[0], 10)
        rates.append(true_rate(descent.threshold))
    assert np.mean(np.array(rates) > 0.05) <= 0.05
    assert np.mean(rates) > 0.005


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    labels = (rng.random(1500) < 0.2).astype(int)
    return pd.DataFrame({"id": [f"r{row}" for row in range(1500)], "label": labels, "score": rng.normal(2 * labels)})


@pytest.mark.parametrize(
    ("promise", "lifted", "words"),
    [
        ({"fnr": 0.1}, {"fnr": 0}, "cap on misses.*--fnr 0"),
        ({"certify_each": "class"}, {"certify_each": "none"}, "each class.*--certify_each none"),
    ],
)
def test_a_promise_is_given_up_only_on_request_and_the_rest_is_kept(
    promise, lifted, words, table, tmp_path, monkeypatch
):
    quick_reports(monkeypatch)
    old = tmp_path / "old"
    workflows.calibrate(table, fpr=0.05, confidence=0.99, rate_per="row", output_dir=old, **promise)
    pool = table.drop(columns="label")
    options = {"fpr": 0.05, "output_dir": tmp_path / "new"}
    with pytest.raises(ValueError, match=words):
        workflows.select(old, pool, **options)
    assert not options["output_dir"].exists()
    truth = dict(zip(table["id"], table["label"].astype(str), strict=True))
    new = label_all(truth, old, pool, **options, **lifted).ranker.calibration
    assert (new.confidence, new.rate_per, new.grading, new.misses, new.each) == (0.99, "row", "nested", None, None)


def test_a_new_cap_on_misses_is_refused(table, tmp_path):
    with pytest.raises(ValueError, match="only --fnr 0"):
        workflows.select(table, labels=["0", "1"], fpr=0.05, fnr=0.1, output_dir=tmp_path)
