"""Watch a ranker in service. docs/monitoring.md describes the tests."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..artifacts.writing import refuse_existing, staged_files, writing_to
from ..data.label_sheet import read_sheet, write_sheet
from ..data.options import DataOptions
from ..inference.exported import in_service
from ..inference.ranker import Ranker, open_ranker
from ..inference.scorer import BATCH_SIZE
from ..service.checks import check_budget, compare_inputs, count_arrivals
from ..service.log_reader import is_log
from ..service.logged_traffic import AUDIT_FILE, draw_for_audit, observe_log
from ..service.page import PAGE_FILE, write_page
from ..service.state import STATE_FILE, MonitorRun, read_state
from ..service.traffic import observe, read_traffic, unit_of
from ..signatures import PathLike, workflow


@workflow(DataOptions, without=("labels", "group_columns", "reverse", "split_seed"))
def monitor(
    ranker: Ranker | PathLike,
    dataset: Any,
    *,
    output_dir: PathLike,
    audited: PathLike | None = None,
    draw: int | None = None,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
    **data_options: Any,
) -> MonitorRun:
    """Watch a ranker in service: compare new inputs with its reference, and test its promises on audited labels.

    The command exits with 3 on an alarm.

    Args:
        ranker: A ranker's folder or Hub id.
        dataset: The log of `serve`; or a folder, table or text file of inputs, of which random ones may have a label.
        output_dir: Where the state and the page are kept between runs. No row is counted twice.
        audited: For a log: a table of id and label, for rows that were chosen at random.
        draw: For a log: add this many random new ids to to_audit.csv, whose labels later runs read.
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
        now, data = datetime.now(UTC), DataOptions(dataset, **data_options)
        run = MonitorRun(time=f"{now:%Y-%m-%d %H:%M} UTC", rows=0, audited=0, alarms=[], notes=[])
        if has_log := is_log(dataset):
            if audited and not Path(audited).is_file():
                raise FileNotFoundError(f"There is no table {audited}.")
            observed = observe_log(
                loaded, data, [folder / AUDIT_FILE, *map(Path, filter(None, [audited]))], run["notes"]
            )
            arrivals = [one.arrival for one in observed]
        elif audited or draw is not None:
            raise ValueError("--audited and --draw are for the log of `serve`. A table of inputs holds its own labels.")
        else:
            arrivals = read_traffic(loaded, data, state.files)

        compared, known = set(state.compared), set(state.audited)
        has_new_label = {
            one.key
            for one in arrivals
            if one.rank is not None and known.isdisjoint([one.unit, unit_of(one.row.subject or "")])
        }
        if not has_log:
            due = [one for one in arrivals if one.key not in compared or one.key in has_new_label]
            observed = observe(loaded, due, f"{now:%Y-%m-%dT%H}", batch_size)
        arrived = [one for one in observed if one.arrival.key not in compared]
        new = [one for one in arrived if one.scores is not None]
        labelled = [one for one in observed if one.arrival.key in has_new_label and one.scores is not None]
        run["rows"], run["audited"] = len(new), len(labelled)

        count_arrivals(state, run, arrived)
        compare_inputs(state, run, loaded, new)
        limit = check_budget(state, run, loaded, calibration, arrivals, labelled)
        # An unreadable file may be mended, so it is tried again.
        state.compared += [one.arrival.key for one in (arrived if has_log else new)]
        sheet = draw and draw_for_audit(new or observed, max(draw, 0), read_sheet(folder / AUDIT_FILE, data.encoding))
        if sheet:
            waiting = sum(not row["label"] for row in sheet.values())
            run["notes"].append(f"{waiting:,} ids in {AUDIT_FILE} wait for a label.")
        state.history.append(run)
        with staged_files(folder, STATE_FILE, overwrite=True) as staging:
            (staging / STATE_FILE).write_text(json.dumps(state.to_dict()), encoding="utf-8")
            if sheet:
                write_sheet(staging / AUDIT_FILE, sheet)
            write_page(staging / PAGE_FILE, loaded.folder.name if loaded.folder else "a ranker", state, limit)
    return run
