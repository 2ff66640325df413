"""Watch a ranker in service. docs/monitoring.md describes the tests."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.options import DataOptions
from ..data.rows import some_of
from ..inference.exported import in_service
from ..inference.ranker import Ranker, open_ranker
from ..inference.scorer import BATCH_SIZE, score_each
from ..service.checks import check_budget, compare_inputs
from ..service.page import PAGE_FILE, write_page
from ..service.state import STATE_FILE, MonitorRun, read_state
from ..service.traffic import read_traffic, unit_of
from ..signatures import PathLike, workflow

_MOST_UNREADABLE_SHARE = 0.05


@workflow(DataOptions, without=("labels", "group_columns", "reverse", "split_seed"))
def monitor(
    ranker: Ranker | PathLike,
    dataset: Any,
    *,
    output_dir: PathLike,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> MonitorRun:
    """Watch a ranker in service: compare new inputs with its reference, and test its promises on audited labels.

    The command exits with 3 on an alarm.

    Args:
        ranker: A ranker's folder or Hub id.
        dataset: A folder, table or text file of inputs. Rows that were chosen at random may have a label.
        output_dir: Where the state and the page are kept between runs. No row is counted twice.
        revision: A branch, tag or commit of a ranker on the Hub.
        device: Such as cpu or cuda:1 (default: the accelerator, if there is one).
        batch_size: The number of inputs that the model sees at once.
    """
    with writing_to(folder := Path(output_dir)):
        loaded = open_ranker(ranker, revision=revision, device=device)
        if (calibration := in_service(loaded)) is None:
            raise ValueError("The ranker has no thresholds to watch. Calibrate it first.")
        refuse_existing(folder / PAGE_FILE, overwrite=(folder / STATE_FILE).exists())
        state = read_state(folder, calibration)
        arrivals = read_traffic(loaded, DataOptions(dataset, **data_options), state.files)

        compared, audited = set(state.compared), set(state.audited)
        has_new_label = {
            one.key
            for one in arrivals
            if one.rank is not None and audited.isdisjoint([one.unit, unit_of(one.row.subject or "")])
        }
        due = [one for one in arrivals if one.key not in compared or one.key in has_new_label]
        scored = score_each(loaded.scorer, [one.row.item for one in due], batch_size, True, with_traits=True)
        pairs = list(zip(due, scored, strict=True))
        readable = [pair for pair in pairs if not isinstance(pair[1].scores, ValueError)]
        new = [pair for pair in readable if pair[0].key not in compared]
        labelled = [pair for pair in readable if pair[0].key in has_new_label]

        time = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        run = MonitorRun(time=time, rows=len(new), audited=len(labelled), alarms=[], notes=[])
        if unreadable := [one.row.id for one, result in pairs if isinstance(result.scores, ValueError)]:
            findings = run["alarms"] if len(unreadable) > _MOST_UNREADABLE_SHARE * len(due) else run["notes"]
            findings.append(f"{len(unreadable):,} inputs are unreadable, and were not counted: {some_of(unreadable)}.")
        compare_inputs(state, run, loaded, [result for _, result in new])
        limit = check_budget(state, run, loaded, calibration, arrivals, labelled)
        state.compared += [one.key for one, _ in new]
        state.history.append(run)
        with staged_files(folder, STATE_FILE, overwrite=True) as staging:
            (staging / STATE_FILE).write_text(json.dumps(state.to_dict()), encoding="utf-8")
            write_page(staging / PAGE_FILE, loaded.folder.name if loaded.folder else "a ranker", state, limit)
    return run
