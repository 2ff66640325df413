"""Watch a ranker in service. docs/monitoring.md describes the tests and the state's format."""

import os
import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.digests import digest_of_json
from ..artifacts.staging import check_version, read_json, write_json
from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.fingerprints import digest
from ..data.rows import some_of
from ..data.traffic import Arrival, read_traffic
from ..evidence.guarantee import percent
from ..evidence.listing import write_listing
from ..evidence.table import Table
from ..inference.exported import in_service
from ..inference.ranker import Ranker
from ..inference.scorer import BATCH_SIZE, score_each
from ..inference.traits import NAMES, measures_of
from ..metrics.calibration import Calibration
from ..metrics.drift import LEAST_ROWS, Reference
from ..metrics.sequential import RateTest
from .audited_rates import AuditedRow, count_promises, run_tests
from .held_out import subject_column_for

STATE_FILE, PAGE_FILE = "monitor.json", "monitor.html"
FORMAT_VERSION = 2
# The budget's level holds over all runs. The comparison of inputs is made anew each time, so it gets a lower one.
BUDGET_LEVEL, DRIFT_LEVEL = 0.05, 0.01
_MOST_UNREADABLE_SHARE = 0.05


@dataclass
class State:
    """What has been counted, by the digests of the rows.

    Attributes:
        tests: The tests after `labelled`.
        audited: The subjects, or else the rows, that have a label.
        waiting: Histograms of too few rows to test.
        labelled: Each audited row, in the order in which the tests take them.
        earlier_tests: Tests of the rows that format 1 audited, whose labels it did not keep.
    """

    ranker: str
    tests: dict[str, RateTest] = field(default_factory=dict)
    compared: list[str] = field(default_factory=list)
    audited: list[str] = field(default_factory=list)
    waiting: list[list[int]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    labelled: dict[str, AuditedRow] = field(default_factory=dict)
    earlier_tests: dict[str, RateTest] = field(default_factory=dict)


def monitor(
    ranker: str | os.PathLike[str],
    dataset: str | os.PathLike[str],
    *,
    output_dir: str | os.PathLike[str],
    input_column: str | None = None,
    label_column: str | None = None,
    subject_column: str | None = None,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
) -> dict[str, Any]:
    """`hf-cbamr monitor`: count the rows that are new to `output_dir`. Returns `alarms`, `notes` and counts."""
    with writing_to(folder := Path(output_dir)):
        loaded = Ranker.from_pretrained(ranker, revision=revision, device=device)
        if (calibration := in_service(loaded)) is None:
            raise ValueError(f"{ranker} has no thresholds to watch. Calibrate it first.")
        state, scorer = _read_state(folder, calibration), loaded.scorer
        columns = {
            "input_column": input_column,
            "label_column": label_column,
            "subject_column": subject_column_for(loaded, subject_column),
        }
        takes_pairs = getattr(scorer, "takes_pairs", False)
        rows = read_traffic(
            os.fspath(dataset),
            loaded.labels,
            scorer.modality,
            takes_pairs=takes_pairs,
            group_column=loaded.manifest.group_column,
            **columns,
        )
        keys, compared, audited = _keys(rows, scorer.modality), set(state.compared), set(state.audited)
        units = [
            digest(f"subject {row.subject}".encode()) if row.subject else key
            for row, key in zip(rows, keys, strict=True)
        ]
        is_new = [key not in compared for key in keys]
        has_new_label = [row.rank is not None and unit not in audited for row, unit in zip(rows, units, strict=True)]
        due = [i for i in range(len(rows)) if is_new[i] or has_new_label[i]]
        scored = dict(
            zip(due, score_each(scorer, [rows[i].input for i in due], batch_size, True, with_traits=True), strict=True)
        )
        if unreadable := [rows[i].id for i, one in scored.items() if isinstance(one.scores, ValueError)]:
            problem = f"{len(unreadable):,} inputs are unreadable, and were not counted: {some_of(unreadable)}."
            warnings.warn(problem, stacklevel=2)
        scored = {i: one for i, one in scored.items() if not isinstance(one.scores, ValueError)}

        new = [i for i in scored if is_new[i]]
        # In the order of their digests: that of the files may follow their labels or their scores.
        labelled = sorted((i for i in scored if has_new_label[i]), key=lambda i: (units[i], keys[i]))
        entry: dict[str, Any] = {
            "time": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "rows": len(new),
            "audited": len(labelled),
        }
        entry |= {"alarms": [], "notes": []}
        if unreadable:
            entry["alarms" if len(unreadable) > _MOST_UNREADABLE_SHARE * len(due) else "notes"].append(problem)
        _compare_inputs(state, entry, loaded, [scored[i] for i in new])
        corrected = {
            key: known._replace(rank=row.rank)
            for row, key in zip(rows, keys, strict=True)
            if row.rank is not None and (known := state.labelled.get(key)) and known.rank != row.rank
        }
        if corrected:
            entry["notes"].append(f"{len(corrected):,} audited labels were corrected.")
        state.labelled |= corrected | {
            keys[i]: AuditedRow.of(
                units[i], rows[i].rank or 0, rows[i].group, np.asarray(scored[i].scores), calibration
            )
            for i in labelled
        }
        if calibration.each == "group" and labelled and not any(rows[i].group for i in labelled):
            wanted = loaded.manifest.group_column
            remedy = (
                f"Give a table with the column {wanted!r}." if wanted else "Calibrate it again, to store their column."
            )
            entry["notes"].append(f"The rates are certified in each group, but only tested over all rows. {remedy}")
        state.tests = run_tests(loaded, calibration, state.labelled.values(), state.earlier_tests)
        limit = max(len(state.tests), count_promises(loaded, calibration)) / BUDGET_LEVEL
        _judge_budget(state, entry, limit)
        state.compared += [keys[i] for i in new]
        state.audited += dict.fromkeys(units[i] for i in labelled)
        state.history.append(entry)
        with staged_files(folder, STATE_FILE, overwrite=True) as staging:
            write_json(staging / STATE_FILE, {"format_version": FORMAT_VERSION, **asdict(state)})
            _write_page(staging / PAGE_FILE, Path(ranker).name, state, limit)
    return entry


def _read_state(folder: Path, calibration: Calibration) -> State:
    identity, path = digest_of_json(calibration.to_dict()), folder / STATE_FILE
    if not path.exists():
        refuse_existing(folder / PAGE_FILE, overwrite=False)
        return State(identity)
    check_version(stored := read_json(path), path, FORMAT_VERSION)
    if stored.get("ranker") != identity:
        raise ValueError(f"{folder} watches another ranker, or other thresholds. Choose a new --output_dir.")
    try:
        if stored["format_version"] == 1:
            stored |= {"labelled": {}, "earlier_tests": stored["tests"]}
        return State(
            identity,
            **{name: stored[name] for name in ("compared", "audited", "waiting", "history")},
            labelled={key: AuditedRow(*row) for key, row in stored["labelled"].items()},
            earlier_tests={name: RateTest(**test) for name, test in stored["earlier_tests"].items()},
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or choose a new --output_dir.") from None


def _keys(rows: list[Arrival], modality: str) -> list[str]:
    """A row is its content and its name. Rows without names are their content and how often that has occurred."""
    keys, counts = [], Counter[str]()
    for row in rows:
        is_file = modality == "image" and isinstance(row.input, str) and os.path.isfile(row.input)
        content = digest(Path(row.input).read_bytes() if is_file else repr(row.input).encode(errors="replace"))
        name = row.id if row.is_named else ""
        counts[name + content] += 1
        keys.append(digest(f"{name} {content} {counts[name + content]}".encode(errors="replace")))
    return keys


def _compare_inputs(state: State, entry: dict[str, Any], ranker: Ranker, scored: list[Any]) -> None:
    reference: Reference | None = ranker.manifest.reference
    if reference is None:
        entry["notes"].append(
            f"The ranker has no reference to compare inputs with. Calibrate it on {LEAST_ROWS} rows or more."
        )
        return
    if scored:
        traits, scores = np.array([one.traits for one in scored]), np.array([one.scores for one in scored])
        counts = reference.histograms(measures_of(traits, scores, ranker.scorer.modality))
        state.waiting = (
            [np.add(*pair).tolist() for pair in zip(counts, state.waiting, strict=True)] if state.waiting else counts
        )
        entry["unusual"] = int(reference.is_unusual(traits).sum())
    if (size := sum(state.waiting[0]) if state.waiting else 0) < LEAST_ROWS:
        entry["notes"].append(f"Inputs are compared once there are {LEAST_ROWS} new ones; {size} are waiting.")
        return
    names = [*NAMES[ranker.scorer.modality], *(f"the score at cut {cut}" for cut in range(len(ranker.labels) - 1))]
    if changed := [name for name, p in zip(names, reference.p_values(state.waiting), strict=True) if p < DRIFT_LEVEL]:
        entry["alarms"].append(
            f"The inputs have changed, in {', '.join(changed)}. Audit some labels, or calibrate again."
        )
    else:
        entry["notes"].append(f"No change was found in {size:,} inputs. That does not show that the rate holds.")
    state.waiting = []


def _judge_budget(state: State, entry: dict[str, Any], limit: float) -> None:
    over = {name: test for name, test in state.tests.items() if test.evidence >= limit}
    entry["alarms"] += [
        f"The {name} is over its budget of {percent(test.rate)}: {test.errors:,} errors in {test.rows:,} audited rows."
        for name, test in over.items()
    ]
    if not over:
        is_audited = any(test.rows for test in state.tests.values())
        entry["notes"].append(
            "The audited labels show no rate over its budget." if is_audited else "No labels have been audited."
        )


def _write_page(path: Path, name: str, state: State, limit: float) -> None:
    rates = [
        [
            name,
            percent(t.rate),
            f"{t.rows:,}",
            f"{t.errors:,}",
            f"{t.evidence:.3g}",
            "over budget" if t.evidence >= limit else "no alarm",
        ]
        for name, t in state.tests.items()
    ]
    note = f"The alarm is raised when the evidence reaches {limit:g}, and stays on unless labels are corrected."
    runs = [
        [
            run["time"],
            f"{run['rows']:,}",
            str(run.get("unusual", "")),
            f"{run['audited']:,}",
            " ".join(run["alarms"]) or "no alarm",
        ]
        for run in reversed(state.history)
    ]
    tables = [
        Table(
            "The budget, by audited labels", note, ["Rate", "Budget", "Rows", "Errors", "Evidence", "Verdict"], rates
        ),
        Table("Runs", "Each row is counted once.", ["Time", "New inputs", "Unusual", "New labels", "Result"], runs),
    ]
    last = state.history[-1]
    write_listing(
        path, f"Monitor of {name}", [*last["alarms"], *last["notes"]], is_alarm=bool(last["alarms"]), tables=tables
    )
