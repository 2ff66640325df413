"""A server's log as a monitor's rows: join it with audited labels by id, and draw the rows to audit."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.fingerprints import digest
from ..data.label_sheet import Sheet, read_sheet
from ..data.labels import column_key, fold
from ..data.options import DataOptions
from ..data.rows import SKIP, UNKNOWN, Row, some_of
from ..data.subjects import find_subject_column
from ..inference.ranker import Ranker
from .log_reader import Entry, read_log
from .traffic import Observed, as_arrivals, in_terms_of

AUDIT_FILE = "to_audit.csv"
_SAME_SCORE = 1e-3


def observe_log(ranker: Ranker, data: DataOptions, sheets: list[Path], notes: list[str]) -> list[Observed]:
    """Each logged decision, with the label that the `sheets` give its id. Later sheets correct earlier ones."""
    entries, damaged, foreign = read_log(Path(data.name), ranker)
    others = damaged + foreign
    notes += [f"{others:,} lines of the log are damaged or from another ranker, and were not counted."] * bool(others)
    data, by_id = in_terms_of(ranker, data), defaultdict(list)
    for entry in entries:
        by_id[entry.id].append(entry)
    audited = {
        row.id: row
        for path in sheets
        for row in _audited_rows(read_sheet(path, data.encoding, data.label_column), data)
    }
    if absent := [name for name in audited if name not in by_id]:
        notes.append(f"{len(absent):,} audited ids are not in this log: {some_of(absent)}.")
    if unclear := [name for name in audited if name in by_id and not _is_one_input(by_id[name])]:
        raise ValueError(f"The log has different inputs under the audited ids {some_of(unclear)}. Remove their labels.")
    # A request that was sent again gets its label once.
    rows = [audited.pop(entry.id, Row(entry.id, None, "", named_by="id")) for entry in entries]
    arrivals = as_arrivals(rows, [f"{entry.time} {entry.scores}" for entry in entries], ranker, data)
    return [
        Observed(arrival, one.time[:13], one.action, one.is_unusual, one.scores, one.statistics)
        for arrival, one in zip(arrivals, entries, strict=True)
    ]


def draw_for_audit(observed: list[Observed], count: int, sheet: Sheet) -> Sheet:
    """The sheet with `count` more ids. They are drawn by a hash, which is blind to their scores and actions."""
    names = {one.arrival.row.id for one in observed if one.scores is not None and one.arrival.rank is None}
    drawn = sorted(names - sheet.keys(), key=lambda name: digest(f"audit {name}".encode(errors="replace")))[:count]
    return {name: {"id": name, "label": ""} | sheet.get(name, {}) for name in [*sheet, *drawn]}


def _audited_rows(sheet: Sheet, data: DataOptions) -> list[Row]:
    if not (labelled := [row for row in sheet.values() if fold(row.get("label", SKIP)) != SKIP]):
        return []
    columns = {name for row in labelled for name in row}
    named = (
        data.subject_column if column_key(data.subject_column or "") in {*map(column_key, columns), "none"} else None
    )
    subject = find_subject_column(sorted(columns), named, "the audited labels")
    groups = [name for name in columns if column_key(name) in map(column_key, data.groups)]
    rows = [Row(row["id"], None, row["label"], row.get(subject or ""), named_by="id") for row in labelled]
    return [
        replace(row, groups=tuple(None if fold(cell := own.get(name, "")) in UNKNOWN else cell for name in groups))
        for row, own in zip(rows, labelled, strict=True)
    ]


def _is_one_input(entries: list[Entry]) -> bool:
    scores = [entry.scores for entry in entries if entry.scores is not None]
    return all(np.allclose(one, scores[0], atol=_SAME_SCORE) for one in scores)
