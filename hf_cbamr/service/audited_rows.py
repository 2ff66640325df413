"""Keep the decisions of the subjects that are audited, and give them their labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..metrics.calibration import Calibration
from ..modalities.fingerprints import digest
from ..modalities.texts import fold
from ..ranker.ranker import Ranker
from .state import AuditedRow, MonitorRun, State
from .traffic import Arrival, Observed, decided_scores, unit_of

# Subjects that are smaller than this quantile of the sizes are too few to skew a sample much.
_SMALL_SUBJECTS = 0.05


class Label(NamedTuple):
    """What an audit says of a row. A `rank` of None erases its label, and the others are None where it is silent."""

    rank: int | None
    group: str | None = None
    unit: str | None = None


def newly_audited_units(state: State, arrivals: Iterable[Arrival]) -> set[str]:
    """A subject counts once, with the rows that it had when it was first audited."""
    audited = set(state.audited)
    return {
        one.unit
        for one in arrivals
        # Format 1 did not fold the subjects' names.
        if one.key not in state.labelled and audited.isdisjoint([one.unit, unit_of(one.row.subject or "")])
    }


def sampled_rows(arrivals: list[Arrival]) -> set[str]:
    """The rows whose label makes their subject count.

    Random rows fall on large subjects more often, but the promise is about subjects. So each subject has equally many
    rows that let it in.
    """
    by_unit = defaultdict(list)
    for one in arrivals:
        by_unit[one.unit].append(one)
    if not by_unit:
        return set()
    fewest = int(np.quantile([len(rows) for rows in by_unit.values()], _SMALL_SUBJECTS, method="lower"))
    sampled: set[str] = set()
    for rows in by_unit.values():
        chosen = sorted(rows, key=blind_order)[:fewest] if len(rows) > fewest else rows
        sampled.update(one.key for one in chosen)
    return sampled


def blind_order(arrival: Arrival) -> str:
    """A file's order may follow its labels or its scores. This one is the same in a log and in a table."""
    if arrival.row.named_by == "line":
        return arrival.key
    return digest(f"audit {arrival.row.id}".encode(errors="replace"))


def keep_rows(
    state: State, ranker: Ranker, calibration: Calibration, observed: list[Observed], sampled: Collection[str]
) -> None:
    """Remember the decisions for all the rows of some subjects, as yet without labels."""
    decides_per_subject = ranker.manifest.decide_per == "subject"
    # One unreadable input sends its whole subject to review, if subjects are graded.
    undecided = {one.arrival.unit for one in observed if one.scores is None and decides_per_subject}
    readable = [one for one in observed if one.scores is not None and one.arrival.unit not in undecided]
    if not readable:
        return
    readable.sort(key=lambda one: (blind_order(one.arrival), one.arrival.key))
    if decides_per_subject:  # A subject's first row gives it its group, which in calibration is its highest one's.
        readable.sort(key=lambda one: float(np.mean(np.asarray(one.scores))), reverse=not ranker.manifest.reverse)
    scores = decided_scores(ranker, readable)
    low, high = calibration.grade_bounds(scores)
    flags = calibration.flags(scores) | (low[:, None] > np.arange(scores.shape[1]))
    for one, own_flags, at_most in zip(readable, flags.tolist(), high.tolist(), strict=True):
        key = one.arrival.key
        row = AuditedRow(one.arrival.unit, None, None, own_flags, at_most, one.hour, is_sampled=key in sampled)
        state.labelled.setdefault(key, row)


def give_labels(state: State, run: MonitorRun, labels: Mapping[str, Label]) -> None:
    """Label the rows that are kept, by their keys. A changed label replaces the earlier one."""
    changes = Counter[str]()
    units = dict.fromkeys(state.audited)
    for key, label in labels.items():
        if key not in state.labelled:
            continue
        row = state.labelled[key]
        if label.rank != row.rank:
            changes["new" if row.rank is None else "corrected"] += 1
        group = fold(label.group) if label.group else row.group
        row = row._replace(rank=label.rank, group=group, unit=label.unit or row.unit)
        if label.rank is not None:
            units[row.unit] = None
            if row.batch is None:
                row = row._replace(batch=len(state.history))
        state.labelled[key] = row
    state.audited = list(units)
    run["audited"] = changes["new"]
    if changes["corrected"]:
        run["notes"].append(f"{changes['corrected']:,} audited labels were corrected.")
