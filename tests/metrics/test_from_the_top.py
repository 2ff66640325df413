import numpy as np
import pytest
from scipy import stats
from support.pools import POOL_WORLDS

from hf_cbamr.metrics.calibration import contradicts_itself
from hf_cbamr.metrics.from_the_top import NOT_ASKED, SKIPPED, PoolBudget, descend


@pytest.mark.parametrize(("negatives", "size", "rate"), [(95, 5000, 0.003), (50, 2000, 0.02), (100, 400, 0.01)])
def test_the_errors_of_one_cut_follow_the_written_rule(negatives, size, rate):
    budget = PoolBudget(np.array([rate]), 0.95, np.array([negatives]), 100)
    least = stats.binomtest(negatives, 100, alternative="greater").proportion_ci(0.995).low
    assert budget.least_shares[0] == pytest.approx(least)
    assert budget.errors(size)[0] == max(c for c in range(size) if stats.binom.cdf(c, size, rate * least) <= 0.045)
    smallest = budget.pool_size_for(0)
    assert (1 - rate * least) ** smallest <= 0.045 < (1 - rate * least) ** (smallest - 1)
    assert not contradicts_itself(budget.calibration(smallest, [0.0]))


def test_a_skipped_row_is_a_positive_in_the_sample():
    budget = PoolBudget.of_sample(np.array([0.1, 0.1]), 0.95, np.array([0, 1, 2, SKIPPED, NOT_ASKED]))
    assert budget.negatives.tolist() == [1, 2] and budget.sample_size == 5


@pytest.mark.parametrize("seed", range(30))
def test_the_descent_ends_where_all_labels_would_put_the_threshold(seed):
    rng = np.random.default_rng(seed)
    truth, events, errors = rng.choice([SKIPPED, 0, 1], 300, p=[0.05, 0.55, 0.4]), rng.integers(120, size=300), seed % 6
    scores = np.round(rng.normal(2.0 * (truth == 1)), seed % 2)
    highest = [max(own) for event in range(120) if len(own := scores[(events == event) & (truth < 1)])]
    expected, known = sorted(highest)[-errors - 1], np.full(300, NOT_ASKED)
    while len((descent := descend(scores, known, events, 0, errors, 10)).wanted):
        assert descent.threshold >= expected, "stopping early is safe"
        known[descent.wanted] = truth[descent.wanted]
    assert descent.threshold == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", POOL_WORLDS)
def test_the_rate_holds_and_is_used_in_a_few_rounds(name):
    spent, labels, rounds = (world := POOL_WORLDS[name]).run(trials := 100).T
    assert stats.binomtest(int((spent > 1).sum()), trials, 0.05, alternative="greater").pvalue > 0.01
    assert np.median(spent) > (0.2 if world.step else 0.3)
    assert np.mean(rounds) <= 6 and labels.max() <= world.max_labels
