"""Find the rows that set the thresholds of a ranker of scores, in a table that was extended, sorted or rounded."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

# Among so many different scores, an equal one is no accident.
_LEAST_SHARE_DISTINCT = 0.99
# Scores with ties still give a table away if nearly all of it is there.
_LEAST_SHARE_PRESENT = 0.95
_LEAST_SHARE_DISTINCT_IF_PRESENT = 0.5
# A score that was saved as a float32, or with six digits, has moved by less than this share of itself.
_RELATIVE_ROUNDING = 1e-5
_MOST_DECIMALS = 12
_DECIMALS_THAT_SURVIVE_SAVING = 5


def find_known_rows(
    known_ids: Sequence[str], known_scores: np.ndarray, ids: Sequence[str], scores: np.ndarray
) -> np.ndarray:
    """Whether each row is a known one. Ids may start again and scores may tie, so neither tells by itself."""
    is_known = _match_by_ids(known_ids, known_scores, ids, scores)
    if is_known.sum() >= len(known_ids):
        return is_known
    if _share_distinct(known_scores) >= _LEAST_SHARE_DISTINCT or _holds_whole_table(known_scores, scores):
        is_known |= _is_among(known_scores, scores)
    if is_known.sum() >= len(known_ids):
        return is_known

    decimals = int(_decimals_of(scores).max(initial=0))
    if decimals == _MOST_DECIMALS:
        decimals = _DECIMALS_THAT_SURVIVE_SAVING
    rounded_known = known_scores.round(decimals)
    rounded = scores.round(decimals)
    if _holds_whole_table(rounded_known, rounded):
        is_known |= _is_among(rounded_known, rounded)
    return is_known


def _match_by_ids(
    known_ids: Sequence[str], known_scores: np.ndarray, ids: Sequence[str], scores: np.ndarray
) -> np.ndarray:
    """Whether each row has the id of a known one, and its scores as far as their digits tell."""
    known_by_id = defaultdict(list)
    for known_row, name in enumerate(known_ids):
        known_by_id[name].append(known_row)
    pairs = [(row, known_row) for row, name in enumerate(ids) for known_row in known_by_id.get(name, ())]
    is_known = np.zeros(len(ids), dtype=bool)
    if not pairs:
        return is_known
    rows, known_rows = np.array(pairs).T
    old = known_scores[known_rows]
    new = scores[rows]
    is_same = np.isclose(new, old, rtol=_RELATIVE_ROUNDING, atol=0).all(axis=1)
    is_known[rows[is_same]] = True

    # Few digits also agree by chance, so they count only if nearly all of the shared ids agree.
    half_of_last_digit = 0.5 * 10.0 ** -_decimals_of(new)
    is_rounded = np.isclose(new, old, rtol=_RELATIVE_ROUNDING, atol=half_of_last_digit).all(axis=1)
    shared_ids = {ids[row] for row in rows}
    agreeing_ids = {ids[row] for row in rows[is_rounded]}
    if len(agreeing_ids) >= _LEAST_SHARE_PRESENT * len(shared_ids):
        is_known[rows[is_rounded]] = True
    return is_known


def _decimals_of(scores: np.ndarray) -> np.ndarray:
    decimals = np.full(scores.shape, _MOST_DECIMALS)
    for count in reversed(range(_MOST_DECIMALS)):
        decimals[scores.round(count) == scores] = count
    return decimals


def _holds_whole_table(known_scores: np.ndarray, scores: np.ndarray) -> bool:
    shared = Counter(_as_tuples(known_scores)) & Counter(_as_tuples(scores))
    is_present = shared.total() >= _LEAST_SHARE_PRESENT * len(known_scores)
    return is_present and _share_distinct(known_scores) >= _LEAST_SHARE_DISTINCT_IF_PRESENT


def _is_among(known_scores: np.ndarray, scores: np.ndarray) -> np.ndarray:
    known = set(_as_tuples(known_scores))
    return np.array([row in known for row in _as_tuples(scores)], dtype=bool)


def _share_distinct(scores: np.ndarray) -> float:
    return len(set(_as_tuples(scores))) / len(scores)


def _as_tuples(scores: np.ndarray) -> list[tuple[float, ...]]:
    return [tuple(row) for row in scores.tolist()]
