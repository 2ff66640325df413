"""Draw logged inputs for people to label, blind to their scores and to the sizes of their subjects."""

from collections import defaultdict
from collections.abc import Mapping

from ..data.label_store import RowKey
from ..evidence.gate import counts_subjects
from ..metrics.calibration import Calibration
from ..modalities.fingerprints import digest
from ..ranker.ranker import Ranker
from .audited_rows import blind_order, keep_rows, returnable_units
from .state import State
from .traffic import Observed

_MOST_DRAWN_PER_SUBJECT = 20


def draw_inputs(
    state: State,
    ranker: Ranker,
    calibration: Calibration,
    observed: list[Observed],
    new: list[Observed],
    is_labelled: Mapping[RowKey, bool],
    count: int,
) -> None:
    """Fill `state.drawn` up to `count` ids, and keep their decisions. `is_labelled` has the rows of the sheet."""
    asked = dict.fromkeys(drawn_rows(state), False) | dict(is_labelled)
    taken_ids = {key.id for key in asked}
    rows = []
    for own in _subjects_in_order(state, ranker, observed, new, asked):
        if len(state.drawn) >= count:
            break
        for name, one in _to_label(ranker, calibration, own):
            if name not in taken_ids:
                taken_ids.add(name)
                state.drawn.append((name, one.arrival.key, one.hour))
                rows += own if ranker.manifest.decide_per == "subject" else [one]
    keep_rows(state, ranker, calibration, rows, {one.arrival.key for one in rows})


def drawn_rows(state: State) -> dict[RowKey, dict[str, str]]:
    """This run's new rows of the sheet, with the cells that they show."""
    return {RowKey(name, key): {"logged_at": f"{hour.replace('T', ' ')}h UTC"} for name, key, hour in state.drawn}


def _subjects_in_order(
    state: State, ranker: Ranker, observed: list[Observed], new: list[Observed], asked: Mapping[RowKey, bool]
) -> list[list[Observed]]:
    """Each subject's rows: first those with `new` inputs, and last those that have been audited before."""
    taken = set(state.audited)
    may_return = returnable_units(state, ranker)
    for key, is_labelled in asked.items():
        if key.content in state.labelled:
            unit = state.labelled[key.content].unit
            taken.add(unit)
            if not is_labelled:
                may_return.discard(unit)

    by_unit = defaultdict(list)
    for one in observed:
        if one.arrival.unit not in taken:
            by_unit[one.arrival.unit].append(one)
    for one in new:
        if one.arrival.unit in may_return and one.arrival.key not in state.labelled:
            by_unit[one.arrival.unit].append(one)

    new_units = {one.arrival.unit for one in new}
    units = sorted(by_unit, key=lambda unit: (unit in taken, unit not in new_units, digest(f"audit {unit}".encode())))
    return [by_unit[unit] for unit in units]


def _to_label(ranker: Ranker, calibration: Calibration, rows: list[Observed]) -> list[tuple[str, Observed]]:
    """What a person must label to audit one subject, by the ids on the sheet."""
    readable = [one for one in rows if one.scores is not None]
    if ranker.manifest.decide_per == "subject":
        if len(readable) < len(rows):
            return []
        last = rows[-1]
        return [(last.arrival.row.subject or last.arrival.row.id, last)]
    readable.sort(key=lambda one: blind_order(one.arrival))
    most = _MOST_DRAWN_PER_SUBJECT if counts_subjects(calibration, ranker.manifest) else 1
    return [(one.arrival.row.id, one) for one in readable[:most]]
