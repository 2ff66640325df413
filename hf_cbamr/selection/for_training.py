"""Select rows of a pool for training, and keep what a model has chosen away from every threshold."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.assemble import LabelledRows
from ..data.label_sheet import CHOSEN_FROM_FILE, folder_of_sheet
from ..data.options import DataOptions
from ..data.splits import CHOSEN
from ..metrics.budget import DEFAULT_FPR, per_cut
from ..metrics.calibration import asked_budget
from ..provenance.overlap import Overlap
from ..provenance.rows import Rows
from ..provenance.seen import LEARNT, SeenRows
from ..ranker.exported import seen_by
from ..ranker.ranker import Ranker
from .pool import Pool, identity_of
from .session import Session
from .state import State

_RANDOM_SHARE = 0.25
_CANDIDATES_PER_ROW = 20


def select_for_training(
    ranker: Ranker | None,
    pool: Pool,
    count: int,
    data: DataOptions,
    folder: Path,
    *,
    rows_are_new: bool,
    batch_size: int,
) -> tuple[Session, dict[str, bytes]]:
    """Ask for `count` more rows. Returns the session, and the files to save with it.

    Random rows come from the start of the pool's order. A ranker chooses among the rows at its end, at most half.
    """
    session = Session(folder, pool, State(pool.digest), data.encoding)
    request = [identity_of(ranker) if ranker else None, count]
    if request in session.state.requests:
        return session, {}
    record = _read_record(folder) or SeenRows()
    asked = [pool.row_of[name] for name in session.state.asked]
    is_unasked = ~np.isin(pool.places, pool.places[asked])
    is_untouched = is_unasked & ~Overlap.of(record, pool.dataset).among(record.used_as(LEARNT))
    chosen: list[int] = []
    if ranker:
        overlap = Overlap.of(seen_by(ranker), pool.dataset, rows_are_new=rows_are_new)
        overlap.basis(labelled=False)
        is_unasked &= ~overlap.is_known
        to_choose = count - round(_RANDOM_SHARE * count)
        candidates = _candidates(pool, is_unasked, to_choose)
        chosen = _nearest_to_thresholds(ranker, pool, candidates, batch_size)[:to_choose].tolist()
        is_untouched &= is_unasked & ~np.isin(pool.places, pool.places[candidates])
        # Both have shaped the choice, so no threshold may rest on them.
        record += pool.as_record(candidates, LEARNT) + replace(overlap.seen.learnt(), is_lost=False)
    untouched = pool.order[is_untouched[pool.order]]
    drawn = _whole_subjects(pool, untouched, count - len(chosen))
    available = len(chosen) + len(untouched)
    if available < count or not drawn:
        raise ValueError(
            f"--rows {count} does not fit the pool, which has {available:,} new rows in whole subjects. Add rows, or "
            "ask for another number."
        )
    session.ask([*drawn, *chosen])
    session.state.chosen += [pool.ids[row] for row in chosen]
    session.state.requests.append(request)
    files = {CHOSEN_FROM_FILE: record.distinct().to_bytes()} if len(record) else {}
    return session, files


def with_chosen_rows(rows: LabelledRows, data: DataOptions, rows_are_new: bool) -> tuple[LabelledRows, SeenRows]:
    """For `train`: mark every row that has shaped a selection as chosen, and return the record of all such rows."""
    record = _read_record(folder_of_sheet(data.name)) if isinstance(data.dataset, str | Path) else None
    if record is None:
        if any(row.split == CHOSEN for row in rows.listing.rows) and not rows_are_new:
            raise ValueError(
                f"Some rows were chosen by `select`, and {CHOSEN_FROM_FILE}, which lists those that it chose from, is "
                "not beside the table. Put it there. Or, if the thresholds will never be set on that part of the pool, "
                "say so with --rows_are_new."
            )
        return rows, SeenRows()
    everyone = Rows.of(rows.as_one_split()["test"])
    # A short text that recurs belongs in the random sample, also if the model chose it elsewhere in the pool.
    recurs = ~everyone.is_named & ~everyone.are_records & (everyone.holders > 1)
    has_shaped = (Overlap.of(record, everyone).among(record.used_as(LEARNT)) & ~recurs).tolist()
    marked = [
        replace(row, split=CHOSEN) if has else row for row, has in zip(rows.listing.rows, has_shaped, strict=True)
    ]
    return replace(rows, listing=replace(rows.listing, rows=marked)), record


def _read_record(folder: Path) -> SeenRows | None:
    path = folder / CHOSEN_FROM_FILE
    return SeenRows.from_bytes(path.read_bytes(), path) if path.is_file() else None


def _candidates(pool: Pool, is_open: np.ndarray, wanted: int) -> np.ndarray:
    """The open rows of the subjects at the end of the pool's order."""
    open_rows = pool.order[is_open[pool.order]]
    size = min(_CANDIDATES_PER_ROW * wanted, max(len(open_rows) // 2, wanted))
    last_subjects = pool.places[open_rows[::-1][:size]]
    return open_rows[np.isin(pool.places[open_rows], last_subjects)]


def _nearest_to_thresholds(ranker: Ranker, pool: Pool, candidates: np.ndarray, batch_size: int) -> np.ndarray:
    """The candidates around each cut's operating point, in turn.

    The point is where the scores, read as log-odds, expect the rate. The ranker's own thresholds would tie the choice
    to the rows that set them, which could then set none again.
    """
    from scipy.special import expit

    candidates = pool.distinct(candidates)
    scores = pool.score(ranker, candidates, batch_size).cut_scores
    rates = per_cut(asked_budget(ranker.calibration).fpr or DEFAULT_FPR, scores.shape[1])
    turns = []
    for cut in np.flatnonzero(rates > 0):
        order = np.argsort(-scores[:, cut], kind="stable")
        expected_negatives = np.cumsum(expit(-scores[order, cut]))
        operating_point = np.searchsorted(expected_negatives, rates[cut] * expected_negatives[-1])
        places = np.argsort(order)
        nearest_first = np.argsort(np.abs(places - operating_point), kind="stable")
        turns.append(np.argsort(nearest_first))
    earliest_turns = np.min(turns, axis=0)
    return candidates[np.argsort(earliest_turns, kind="stable")]


def _whole_subjects(pool: Pool, rows: np.ndarray, count: int) -> list[int]:
    """Up to `count` of the `rows`, in their order. A subject that does not fit is passed over."""
    taken: list[int] = []
    subject_starts = np.flatnonzero(np.diff(pool.places[rows])) + 1
    for own in np.split(rows, subject_starts):
        if len(taken) + len(own) <= count:
            taken += own.tolist()
        if len(taken) == count:
            break
    return taken
