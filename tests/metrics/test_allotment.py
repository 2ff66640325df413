from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from hf_cbamr import calibrate, workflows
from hf_cbamr.metrics import FewNegativesWarning
from hf_cbamr.metrics.allotment import allot, is_kept, lowest_rates
from hf_cbamr.metrics.budget import Budget
from hf_cbamr.metrics.constraints import claims_of, claims_of_counts, count_constraints, sides_without_scores
from hf_cbamr.metrics.risk import errors_per_order, negatives_needed, share_by_need

BUDGETS = [Budget(0.05), Budget((0.1, None, 0.03)), Budget(0.05, fnr=0.1), Budget((None, 0.05, 0.05), fnr=(0.1,) * 3)]


def claims_for(budget, class_sizes, each_class=False):
    return claims_of_counts(count_constraints(budget, np.array(class_sizes), each_class), each_class)


def random_sizes(rng):
    return np.exp(rng.uniform(np.log(5), np.log(1500), 4)).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("budget", BUDGETS)
def test_no_allowance_or_fallback_depends_on_how_its_own_rows_divide(budget):
    rng = np.random.default_rng(0)
    for _ in range(8):
        sizes = random_sizes(rng)
        claims = claims_for(budget, sizes)
        for index, promise in enumerate(count_constraints(budget, sizes)):
            moved = sizes.copy()
            count = len(promise.classes)
            moved[promise.classes] = 1 + rng.multinomial(promise.size - count, rng.dirichlet(np.ones(count)))
            outcomes = []
            for own in (claims, claims_for(budget, moved)):
                raised = replace(own, rates=lowest_rates(own, 0.05))
                granted = [*allot(own, 0.05, nests=True), *allot(raised, 0.05, nests=True)]
                outcomes.append([values[index] for values in granted])
            assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("each_class", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
def test_the_risks_add_up_to_no_more_than_is_allowed(budget, each_class):
    rng = np.random.default_rng(1)
    for _ in range(10):
        claims = claims_for(budget, random_sizes(rng), each_class)
        for variant in (claims, replace(claims, spans_classes=True, spans_groups=each_class)):
            granted = list(zip(claims.sizes.tolist(), *allot(variant, 0.05, nests=True), strict=True))
            risks = [
                max(
                    stats.binom.cdf(errors_per_order(size, rate, errors, orders, used), size, rate).sum()
                    for used in (1, orders)
                )
                for size, errors, rate, orders in granted
            ]
            assert sum(risks) <= 0.05 + 1e-9


@pytest.mark.parametrize("rates", [(0.1, 0.3), (0.15, 0.25)])
def test_the_exact_risk_with_random_counts_is_within_the_confidence(rates):
    """The worst population: class 1 outscores class 0 at cut 1, and is just as common as that cut's rate."""

    def exact_risk(negatives, errors_of):
        risk = 0.0
        for ones in range(1, negatives // 2 + 10):
            claims = claims_for(Budget(rates), [negatives - ones, ones, 20])
            errors, kept, _ = errors_of(claims)
            at_cut_0 = stats.binom.cdf(errors[0], negatives - ones, kept[0])
            at_cut_1 = ones <= errors[1]
            risk += stats.binom.pmf(ones, negatives, rates[1]) * max(at_cut_0, at_cut_1)
        return risk

    counts = range(83, 92, 3)
    assert max(exact_risk(count, lambda claims: allot(claims, 0.05)) for count in counts) <= 0.05
    if rates == (0.1, 0.3):
        assert exact_risk(89, lambda claims: share_by_need(claims.sizes, claims.rates, 0.05)) > 0.05


def test_counts_that_subjects_share_do_not_move_an_allowance():
    """Which of the negative subjects also have a case, or a row at another site, may tell how they score."""
    allowed = set()
    for shared in (1, 60, 190):
        subjects = np.r_[np.arange(400), 200 + np.arange(shared), 400 + np.arange(100)]
        labels = np.repeat([0, 1], [400, shared + 100])
        claims = claims_of(sides_without_scores(Budget(0.05, fnr=0.05), labels, 2, subjects, None))
        by_site = claims_of(sides_without_scores(Budget(0.05), 0 * labels, 2, subjects, labels + 7))
        allowed |= {allot(claims, 0.05).errors[0], allot(by_site, 0.05).errors[0]}
    assert allowed == {max(count for count in range(20) if stats.binom.cdf(count, 400, 0.05) <= 0.025)}


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_rows_for_an_equal_share_are_always_enough(budget):
    rng = np.random.default_rng(2)
    claims = claims_for(budget, [1] * 4)
    enough = np.array([negatives_needed(rate, 0.95, len(claims.rates)) for rate in claims.rates])
    for _ in range(20):
        assert is_kept(claims.with_sizes(enough * rng.choice([1, 1.3, 9], len(enough))), 0.95).all()


@pytest.mark.parametrize("each_class", [False, True])
@pytest.mark.parametrize("budget", BUDGETS)
def test_the_advised_rates_are_kept_when_they_are_named(budget, each_class):
    rng = np.random.default_rng(3)
    for _ in range(15):
        claims = claims_for(budget, random_sizes(rng), each_class)
        lowest = lowest_rates(claims, 0.05)
        assert (lowest <= claims.rates).all() == is_kept(claims, 0.95).all()
        assert is_kept(replace(claims, rates=lowest), 0.95).all()


@pytest.mark.parametrize(("sizes", "fnr"), [([120, 50], None), ([120, 900], 0.05), ([120, 3000, 50], None)])
def test_a_fallback_is_the_lowest_rate_that_can_be_named(sizes, fnr):
    labels = np.repeat(range(len(sizes)), sizes)
    with pytest.warns(FewNegativesWarning, match="no rate was named"):
        taken = np.atleast_1d(calibrate(labels, labels, fnr=fnr).fpr)
    with pytest.raises(ValueError, match="too few independent"):
        calibrate(labels, labels, [taken[0] - 0.001, *taken[1:]], fnr=fnr)


@pytest.mark.parametrize("sizes", [(320, 5000, 500), (340, 1000, 500), (380, 380, 50)])
def test_a_cut_with_many_rows_leaves_the_risk_to_a_scarce_one(sizes):
    assert is_kept(claims_for(Budget(0.01), sizes), 0.95).all()


@pytest.mark.parametrize("lowest", [1, 100])
def test_one_more_row_at_a_higher_cut_hardly_raises_a_fallback(lowest):
    taken = [lowest_rates(claims_for(Budget(0.01), [lowest, total - lowest, 50]), 0.05) for total in range(290, 380)]
    at_cut_0 = np.array(taken)[:, 0]
    assert at_cut_0.max() < min(1, 1.1 * at_cut_0[0])


def test_two_classes_share_the_risk_from_all_counts():
    claims = claims_for(Budget(0.01, fnr=0.05), [5000, 62])
    assert is_kept(claims, 0.95).all()
    assert (allot(claims, 0.05).errors == share_by_need(claims.sizes, claims.rates, 0.05).errors).all()


def test_more_rows_than_the_plan_needs_are_never_refused():
    shares = np.array([0.3, 0.5, 0.2])
    needed = workflows.plan(class_shares=shares, fpr=0.05).rows_to_calibrate
    for total in range(needed, needed + 120):
        sizes = np.diff(np.round(total * np.cumsum([0, *shares]))).astype(int)
        assert is_kept(claims_for(Budget(0.05), sizes), 0.95).all()
