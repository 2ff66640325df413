"""The server's log: a line for each decision, without its input. docs/formats.md describes the format."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..artifacts.digests import digest_of_json
from ..data.spreadsheet import as_text, from_text
from ..inference.decisions import Prediction
from ..inference.exported import in_service
from ..inference.input_statistics import NAMES
from ..inference.ranker import Ranker
from ..metrics.actions import ACTIONS

FORMAT_VERSION = 1
_MARK = "log_version"


class Entry(NamedTuple):
    """A logged decision. `scores` and the input's named `statistics` are None where the log has none."""

    time: str
    id: str
    action: str
    is_unusual: bool
    scores: np.ndarray | None
    statistics: np.ndarray | None


class Log:
    """Appends JSON Lines, or CSV if the name says so. The file is opened for each batch, so that it can be rotated."""

    def __init__(self, path: Path, ranker: Ranker) -> None:
        if path.suffix.lower() in (".json", ".parquet", ".tsv", ".xlsx"):
            raise ValueError(f"A log cannot be appended to as {path.suffix}. End --log in .jsonl or .csv.")
        self.path, self._ranker, self._names = path, _digest_of(ranker), NAMES[ranker.scorer.modality]
        self._cuts = [f"cut_{cut}" for cut in range(len(ranker.labels) - 1)]
        self._header = [_MARK, "time", "id", "action", "grade", "certified", "unusual", "unreadable"]
        self._header += [*self._cuts, *self._names, "ranker"]
        if path.is_file() and path.stat().st_size and list(next(_records(path), self._header) or ()) != self._header:
            raise FileExistsError(f"{path} is not the log of a ranker like this one. Choose another --log.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.append([])

    def append(self, lines: Iterable[tuple[Prediction, np.ndarray | None]]) -> None:
        """Each line is a prediction with its input's statistics."""
        time, records = datetime.now(UTC).isoformat(timespec="seconds"), []
        for one, statistics in lines:
            record = dict.fromkeys(self._header) | {name: value for name, value in one.items() if name in self._header}
            record |= {_MARK: FORMAT_VERSION, "time": time, "unreadable": bool(one["error"]), "ranker": self._ranker}
            record |= zip(self._cuts, one["scores"] or (), strict=False)
            records.append(
                record
                | dict(zip(self._names, [] if statistics is None else statistics.round(4).tolist(), strict=False))
            )
        with self.path.open("a", newline="", encoding="utf-8", errors="backslashreplace") as file:
            if _is_csv(self.path):
                rows = ([as_text(str(cell)) if name == "id" else cell for name, cell in one.items()] for one in records)
                csv.writer(text := io.StringIO()).writerows([*[self._header] * (file.tell() == 0), *rows])
                file.write(text.getvalue())
            else:
                file.write("".join(json.dumps(record) + "\n" for record in records))


def is_log(source: Any) -> bool:
    with suppress(OSError, TypeError):
        if Path(source).is_file():
            with open(source, "rb") as file:
                return _MARK.encode() in file.read(len(_MARK) + 5)
    return False


def read_log(path: Path, ranker: Ranker) -> tuple[list[Entry], int]:
    """The entries of this ranker, and the number of lines that are another's or are damaged."""
    entries, others, own, names = [], 0, _digest_of(ranker), NAMES[ranker.scorer.modality]
    cuts = [f"cut_{cut}" for cut in range(len(ranker.labels) - 1)]
    for record in _records(path):
        if record and str(record.get(_MARK)).isdigit() and int(record[_MARK]) > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {record[_MARK]}. Upgrade hf-cbamr.")
        if not record or record.get("ranker") != own or record.get("action") not in ACTIONS:
            others += 1
            continue
        name = from_text(record["id"]) if _is_csv(path) else record["id"]
        numbers = (_numbers(record, keys) for keys in (cuts, names))
        entries.append(Entry(record["time"], name, record["action"], str(record["unusual"]) == "True", *numbers))
    if not entries:
        raise ValueError(f"{path} has no line from this ranker, with these thresholds. Name the ranker that wrote it.")
    return entries, others


def _records(path: Path) -> Iterator[dict[str, Any] | None]:
    """None stands for a line that a crash has cut short. One that is still being written is left for later."""
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in file if line.endswith("\n") and line.strip())
        if _is_csv(path):
            yield from csv.DictReader(lines)
        for line in lines:
            record = None
            with suppress(ValueError):
                record = json.loads(line)
            yield record if isinstance(record, dict) else None


def _numbers(record: dict[str, Any], keys: Iterable[str]) -> np.ndarray | None:
    values = [record[key] for key in keys]
    return None if None in values or "" in values else np.array(values, dtype=float)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _digest_of(ranker: Ranker) -> str:
    calibration = in_service(ranker)
    return digest_of_json(calibration and calibration.to_dict())[:12]
