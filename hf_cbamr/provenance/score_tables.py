"""Find the rows that set the thresholds of a ranker of scores, in a table that may have grown or been sorted."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

# Among so many different scores, an equal one is no accident.
_LEAST_SHARE_DISTINCT = 0.99
# Scores with ties still give a table away if nearly all of it is there.
_LEAST_SHARE_PRESENT = 0.95
_LEAST_SHARE_DISTINCT_IF_PRESENT = 0.5


def find_known_rows(
    known_ids: Sequence[str], known_scores: np.ndarray, ids: Sequence[str], scores: np.ndarray
) -> np.ndarray:
    """Whether each row is a known one. Ids may start again and scores may tie, so neither tells by itself."""
    known = [tuple(row) for row in known_scores.tolist()]
    present = [tuple(row) for row in scores.tolist()]
    named = set(zip(known_ids, known, strict=True))
    is_known = np.array([pair in named for pair in zip(ids, present, strict=True)], dtype=bool)

    counts = Counter(known)
    share_distinct = len(counts) / len(known)
    share_present = (counts & Counter(present)).total() / len(known)
    is_whole = share_present >= _LEAST_SHARE_PRESENT and share_distinct >= _LEAST_SHARE_DISTINCT_IF_PRESENT
    if is_known.sum() < len(known) and (is_whole or share_distinct >= _LEAST_SHARE_DISTINCT):
        is_known |= [row in counts for row in present]
    return is_known
