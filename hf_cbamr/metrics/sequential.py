"""A test that a rate is over its budget, which stays valid however often it is looked at. See docs/monitoring.md."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# The true rates that are bet on, as multiples of the budget's odds.
_ODDS = np.array([2.0, 3.0, 4.5, 8.0])
# A part of the stake is put in later, so that a long good stretch does not blunt the test.
_LATER_STAKE, _ROWS_TO_HALF = 0.1, 2000


@dataclass
class RateTest:
    """Its `evidence` ever reaches 1 / level with probability at most level, if the true rate is at most `rate`."""

    rate: float
    rows: int = 0
    errors: int = 0
    evidence: float = 0.0
    wealth: list[float] = field(default_factory=lambda: [1 - _LATER_STAKE] * len(_ODDS))

    def update(self, are_errors: Iterable[bool]) -> None:
        wealth, if_right = np.array(self.wealth), 1 / (1 + self.rate * (_ODDS - 1))
        for is_error in are_errors:
            stake = _LATER_STAKE * _ROWS_TO_HALF / (_ROWS_TO_HALF + self.rows) / (_ROWS_TO_HALF + self.rows + 1)
            wealth = np.minimum((wealth + stake) * if_right * (_ODDS if is_error else 1), 1e100)
            self.rows, self.errors = self.rows + 1, self.errors + bool(is_error)
            self.evidence = max(self.evidence, float(wealth.mean()))
        self.wealth = wealth.tolist()
