"""What a monitor has counted, and its file. docs/formats.md describes the format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ..artifacts.digests import digest_of_json
from ..artifacts.staging import check_version, read_json
from ..metrics.calibration import Calibration
from ..metrics.sequential import RateTest
from .audited_rates import AuditedRow

STATE_FILE = "monitor.json"
FORMAT_VERSION = 2


class MonitorRun(TypedDict):
    """One run of the monitor: its new `rows`, its newly `audited` ones, and what it found."""

    time: str
    rows: int
    audited: int
    unusual: NotRequired[int]
    alarms: list[str]
    notes: list[str]


@dataclass
class State:
    """What has been counted, by the digests of the rows.

    Attributes:
        tests: The tests after `labelled`.
        audited: The subjects, or else the rows, that have a label.
        waiting: Histograms of too few rows to test.
        labelled: Each audited row, in the order in which the tests take them.
        earlier_tests: Tests of the rows that format 1 audited, whose labels it did not keep.
        files: The digest of each file's content, by a digest of its path and time of change.
        hours: For each hour, the number of its inputs, of each action, and of those that were unreadable.
    """

    ranker: str
    tests: dict[str, RateTest] = field(default_factory=dict)
    compared: list[str] = field(default_factory=list)
    audited: list[str] = field(default_factory=list)
    waiting: list[list[int]] = field(default_factory=list)
    history: list[MonitorRun] = field(default_factory=list)
    labelled: dict[str, AuditedRow] = field(default_factory=dict)
    earlier_tests: dict[str, RateTest] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    hours: dict[str, dict[str, int]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        tests = {key: {name: vars(one) for name, one in vars(self)[key].items()} for key in ("tests", "earlier_tests")}
        return {"format_version": FORMAT_VERSION, **vars(self), **tests}


def read_state(folder: Path, calibration: Calibration) -> State:
    identity, path = digest_of_json(calibration.to_dict()), folder / STATE_FILE
    if not path.exists():
        return State(identity)
    check_version(stored := read_json(path), path, FORMAT_VERSION)
    if stored.get("ranker") != identity:
        raise ValueError(f"{folder} watches another ranker, or other thresholds. Choose a new --output_dir.")
    try:
        if stored.pop("format_version") == 1:
            stored |= {"labelled": {}, "earlier_tests": stored["tests"]}
        for key in ("tests", "earlier_tests"):
            stored[key] = {name: RateTest(**test) for name, test in stored[key].items()}
        stored["labelled"] = {key: AuditedRow(*row) for key, row in stored["labelled"].items()}
        return State(**stored)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Restore it, or choose a new --output_dir.") from None
