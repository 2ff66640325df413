"""Sum up the trials of one kind, and say which parts of the promise they break."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from .kinds import KINDS
from .trials import Outcome

ALLOWED_RISK = 0.05
ALLOWED_LOSS_OF_RECALL = 0.005
# A kind at exactly the allowed risk is blamed this rarely, as there are many kinds.
_CHANCE_OF_FALSE_BLAME = 0.003

HEADER = (
    "Kind",
    "Trials",
    "Overshoots",
    "95% interval",
    "Refused",
    "Asked",
    "Budget lost",
    "Recall",
    "Against baseline",
    "CPU seconds",
)


@dataclass(frozen=True)
class Verdict:
    """`baseline` holds the outcomes of the same kind under another release."""

    kind: str
    outcomes: Sequence[Outcome]
    baseline: Sequence[Outcome] = ()

    def faults(self) -> list[str]:
        overshoots = sum(outcome.overshoots for outcome in self.outcomes)
        faults = []
        if stats.binom.sf(overshoots - 1, len(self.outcomes), ALLOWED_RISK) < _CHANCE_OF_FALSE_BLAME:
            faults.append(f"{overshoots} of {len(self.outcomes)} trials overshoot")
        lost = [outcome.seed for outcome in self.outcomes if outcome.budget_lost]
        if lost:
            faults.append(f"{len(lost)} certificates promise less than the user asked for, as with seed {lost[0]}")
        refused = [outcome for outcome in self.outcomes if outcome.refusal]
        if refused and not KINDS[self.kind].refusable:
            faults.append(f"{len(refused)} trials were refused, as with seed {refused[0].seed}: {refused[0].refusal}")
        if KINDS[self.kind].clean:
            faults += self._faults_on_clean_tables()
        return faults

    def cells(self) -> list[str]:
        """One line of the table under `HEADER`."""
        trials = len(self.outcomes)
        overshoots = sum(outcome.overshoots for outcome in self.outcomes)
        interval = stats.binomtest(overshoots, trials).proportion_ci()
        recalls = [outcome.recall for outcome in self.outcomes if outcome.recall is not None]
        gains = self._gains_in_recall()
        return [
            self.kind,
            f"{trials:,}",
            f"{overshoots / trials:.1%}",
            f"{interval.low:.1%} to {interval.high:.1%}",
            f"{np.mean([outcome.refusal is not None for outcome in self.outcomes]):.1%}",
            f"{np.mean([outcome.question is not None for outcome in self.outcomes]):.1%}",
            f"{np.mean([outcome.budget_lost for outcome in self.outcomes]):.1%}",
            f"{100 * np.mean(recalls):.1f}" if recalls else "",
            f"{100 * np.mean(gains):+.2f} ± {100 * _margin(gains):.2f}" if len(gains) > 1 else "",
            f"{sum(outcome.seconds for outcome in self.outcomes):.0f}",
        ]

    def _faults_on_clean_tables(self) -> list[str]:
        faults = []
        asked = [outcome for outcome in self.outcomes if outcome.question]
        if asked:
            faults.append(
                f"{len(asked)} clean tables met a question, as with seed {asked[0].seed}: {asked[0].question}"
            )
        gains = self._gains_in_recall()
        if len(gains) > 1 and np.mean(gains) + _margin(gains) < -ALLOWED_LOSS_OF_RECALL:
            faults.append(f"the recall is {-100 * np.mean(gains):.2f} points below the baseline's")
        return faults

    def _gains_in_recall(self) -> list[float]:
        """For each seed that both releases certified. A false certificate buys recall, so only clean kinds count."""
        if not KINDS[self.kind].clean:
            return []
        before = {outcome.seed: outcome.recall for outcome in self.baseline if outcome.recall is not None}
        now = {outcome.seed: outcome.recall for outcome in self.outcomes if outcome.recall is not None}
        return [now[seed] - before[seed] for seed in now.keys() & before.keys()]


def _margin(values: Sequence[float]) -> float:
    return float(1.96 * stats.sem(values))
