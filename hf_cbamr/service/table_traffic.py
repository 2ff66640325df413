"""A table or folder of inputs as a monitor's rows: read them, score the new ones, and take their labels."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from ..data.files import file_stamp
from ..data.labels import named_by_numbers, parse_number, rank_labels
from ..data.options import DataOptions
from ..data.rows import Row, join_repeated_ids
from ..data.subjects import is_switched_off
from ..metrics.calibration import Calibration
from ..modalities.fingerprints import digest
from ..modalities.input_statistics import NAMES
from ..ranker.ranker import Ranker, decider_of
from ..scorers.inputs import reader_for
from ..scorers.scorer import score_each
from .audited_rows import Label, give_labels, keep_rows, newly_audited_units, sampled_rows
from .state import MonitorRun, State
from .traffic import Arrival, Observed, as_arrivals, in_terms_of, ranks_of

_LARGEST_NUMBERED_CLASS = 999  # A folder with a larger number is a date or a batch.


def take_in_table(
    state: State,
    run: MonitorRun,
    ranker: Ranker,
    calibration: Calibration,
    data: DataOptions,
    *,
    hour: str,
    batch_size: int,
) -> list[Observed]:
    """Give the state the table's labels, and return the inputs that are new to it."""
    data = in_terms_of(ranker, data)
    compared = set(state.compared)
    arrivals = _read_arrivals(state, ranker, data, compared)
    labels = _labels_of(arrivals, ranker, data)
    units = newly_audited_units(state, (one for one in arrivals if one.key in labels))
    due = [one for one in arrivals if one.key not in compared or one.unit in units]
    observed = _observe(ranker, due, hour, batch_size)
    if units:
        audited = [one for one in observed if one.arrival.unit in units]
        keep_rows(state, ranker, calibration, audited, sampled_rows(arrivals))
    give_labels(state, run, labels)
    return [one for one in observed if one.arrival.key not in compared]


def _read_arrivals(state: State, ranker: Ranker, data: DataOptions, compared: set[str]) -> list[Arrival]:
    """Read `data` as `evaluate` would, but let labels be missing."""
    reader = reader_for(ranker.scorer, data, labels="some")
    opened = reader.open(data.dataset, whole=False)
    rows = list(reader.rows_in(opened))
    if not isinstance(opened, list) and os.path.isdir(data.name):
        _keep_class_folders(rows, list(data.labels or ()), data)
    if not is_switched_off(data.subject_column):
        join_repeated_ids(rows, "id")
    earlier_files = state.files
    state.files = {}  # so that it holds only what is still there
    contents = [_content_of(row, ranker, earlier_files, state.files) for row in rows]
    if rows and all(row.named_by == "line" for row in rows):
        series = _series_of(state, rows, contents, compared)
        contents = [series + content for content in contents]
    return as_arrivals(rows, contents)


def _series_of(state: State, rows: list[Row], contents: list[str], compared: set[str]) -> str:
    """For a table without ids: a prefix that tells its rows from equal rows of other days.

    Such rows are known by their content. But common inputs, such as a score of 3 or the text "Thanks", come every day,
    and taking them for old would leave only the rare ones to compare. A table that has grown, or was sorted, stays in
    its series.
    """
    named = (f"{row.subject} {content}" for row, content in zip(rows, contents, strict=True))
    # A sum does not depend on the order of the rows.
    sums = list(accumulate(int(digest(name.encode(errors="replace")), 16) for name in named))
    own_digest = f"{sums[-1]:x}"
    continued = [
        (size, series)
        for table, (size, series) in state.tables.items()
        if size <= len(sums) and table == f"{sums[size - 1]:x}"
    ]
    if continued:
        series = max(continued)[1]
    elif state.tables and _shares_only_common_inputs(rows, contents, compared):
        series = own_digest
    else:
        series = ""
    state.tables[own_digest] = (len(rows), series)
    return series


def _shares_only_common_inputs(rows: list[Row], contents: list[str], compared: set[str]) -> bool:
    """Whether the rows that seem old are mostly inputs that recur within the table, too."""
    counts = Counter(contents)
    arrivals = as_arrivals(rows, contents)
    recurs = [counts[content] > 1 for one, content in zip(arrivals, contents, strict=True) if one.key in compared]
    return sum(recurs) > len(recurs) / 2


def _labels_of(arrivals: list[Arrival], ranker: Ranker, data: DataOptions) -> dict[str, Label]:
    """An empty cell erases nothing, as the same rows may come in one table with labels and in another without."""
    filled = [one for one in arrivals if one.row.label]
    found = ranks_of([one.row.label for one in filled], ranker, data)
    ranks = {one.key: rank for one, rank in zip(filled, found, strict=True) if rank is not None}
    if ranker.manifest.decide_per == "subject":
        ranks |= _ranks_of_whole_subjects(arrivals, ranks, ranker.manifest.reverse)
    return {one.key: Label(ranks[one.key], next(iter(one.row.groups), None)) for one in filled if one.key in ranks}


def _ranks_of_whole_subjects(arrivals: list[Arrival], ranks: dict[str, int], reverse: bool) -> dict[str, int]:
    """Where all rows of a subject have a label, each takes the most severe of them."""
    keys_by_unit = defaultdict(list)
    for one in arrivals:
        keys_by_unit[one.unit].append(one.key)
    most_severe = min if reverse else max
    joined: dict[str, int] = {}
    for keys in keys_by_unit.values():
        if all(key in ranks for key in keys):
            joined |= dict.fromkeys(keys, most_severe(ranks[key] for key in keys))
    return joined


def _observe(ranker: Ranker, arrivals: list[Arrival], hour: str, batch_size: int) -> list[Observed]:
    """Score the arrivals, and decide on them as the server would."""
    scored = list(score_each(ranker.scorer, [one.row.item for one in arrivals], batch_size, True, with_statistics=True))
    decider = decider_of(ranker)
    is_per_subject = ranker.manifest.decide_per == "subject"
    by_unit = {}
    if is_per_subject:
        units = [one.unit for one in arrivals]
        by_unit = {one["id"]: one for one in decider.of_subjects(zip(units, scored, strict=True))}
    num_named = len(NAMES[ranker.scorer.modality])
    observed = []
    for arrival, one in zip(arrivals, scored, strict=True):
        decided = by_unit[arrival.unit] if is_per_subject else decider.of_row(one)
        statistics = None if one.statistics is None else one.statistics[:num_named]
        scores = None if isinstance(one.scores, ValueError) else one.scores
        observed.append(Observed(arrival, hour, decided["action"], bool(decided["unusual"]), scores, statistics))
    return observed


def _keep_class_folders(rows: list[Row], classes: list[str], data: DataOptions) -> None:
    """Only a folder that stands for a class gives a label. A file that moves into one is still the same row."""
    folders = {row.label for row in rows if row.label and (parse_number(row.label) or 0) <= _LARGEST_NUMBERED_CLASS}
    known = set()
    for folder in folders:
        with suppress(ValueError):
            rank_labels(named_by_numbers([folder], classes), labels=classes, bins=data.bins)
            known.add(folder)
    for row in rows:
        row.id = Path(row.input).name
        if row.label not in known:
            row.label = ""


def _content_of(row: Row, ranker: Ranker, earlier: dict[str, str], files: dict[str, str]) -> str:
    if not (ranker.scorer.modality == "image" and isinstance(row.input, str) and os.path.isfile(row.input)):
        return digest(repr(row.item).encode(errors="replace"))
    stamp = digest(os.fsencode(f"{os.path.abspath(row.input)} {file_stamp(row.input)}"))
    files[stamp] = earlier.get(stamp) or digest(Path(row.input).read_bytes())
    return files[stamp]
