"""What allotting the risk in turn costs, against sharing it from all the counts at once, which random counts can bias.

Tables are drawn from several mixes of classes, and scores are Gaussian, so the expected recall follows from the counts.
"""

import argparse

import numpy as np
from _timing import print_table
from scipy.special import ndtr, ndtri

from hf_cbamr.metrics.allotment import Claims, allot
from hf_cbamr.metrics.budget import Budget
from hf_cbamr.metrics.constraints import claims_of_counts, count_constraints
from hf_cbamr.metrics.risk import Allowance, share_by_need

MIXES = [(9, 1), (1, 1, 1), (80, 15, 5), (60, 30, 10), (10, 45, 45), (1, 1, 1, 1), (85, 5, 5, 5), (45, 12, 19, 18, 6)]
BUDGETS = {"1%": Budget(0.01), "1%, and 5% of misses": Budget(0.01, fnr=0.05)}
# The rows of the scarcest rate, as a multiple of the fewest that could certify it alone.
RANGES = [(1, 1.2), (1.2, 1.5), (1.5, 2), (2, 3), (3, 10), (10, 100)]
RISK = 0.05
SEPARATION = 2.2  # between the means of a cut's two sides, in standard deviations


def draw_claims(rng: np.random.Generator, mix: tuple[int, ...], budget: Budget, multiple: float) -> Claims:
    shares = np.array(mix) / sum(mix)
    per_row = count_constraints(budget, shares)
    fewest_rows = max(np.log(RISK) / np.log1p(-one.rate) / one.size for one in per_row)
    class_sizes = rng.multinomial(round(multiple * fewest_rows), shares)
    return claims_of_counts(count_constraints(budget, class_sizes), each_class=False)


def expected_recall(claims: Claims, allowance: Allowance) -> float:
    """The mean over the cuts, at the median of each threshold's true false positive rate."""
    true_rates = (allowance.errors + 2 / 3) / (claims.sizes + 1 / 3)
    return float(ndtr(SEPARATION + ndtri(true_rates[~claims.is_miss])).mean())


def compare(budget: Budget, low: float, high: float, tables: int) -> list[str]:
    rng = np.random.default_rng(0)
    losses = []
    refused = 0
    for table in range(tables):
        multiple = np.exp(rng.uniform(np.log(low), np.log(high)))
        claims = draw_claims(rng, MIXES[table % len(MIXES)], budget, multiple)
        at_once = share_by_need(claims.sizes, claims.rates, RISK)
        if (at_once.certified_rate > claims.rates).any():
            continue
        in_turn = allot(claims, RISK)
        if (in_turn.certified_rate > claims.rates).any():
            refused += 1
        else:
            losses.append(100 * (expected_recall(claims, at_once) - expected_recall(claims, in_turn)))
    certified = len(losses) + refused
    return [str(certified), f"{refused / certified:.0%}", f"{np.mean(losses):.2f}", f"{np.quantile(losses, 0.9):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=160)
    tables = parser.parse_args().tables
    rows = [
        [name, f"{low} to {high}", *compare(budget, low, high, tables)]
        for name, budget in BUDGETS.items()
        for low, high in RANGES
    ]
    header = ["Budget", "Rows over the fewest", "Certified at once", "Refused in turn", "Points lost", "90th centile"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
