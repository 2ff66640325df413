"""List what an upload of an export holds, and send it."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.digests import has_changed, resealed
from ..artifacts.manifest import read_manifest
from ..artifacts.push import push_files
from ..artifacts.redaction import redact_results
from ..artifacts.staging import (
    CALIBRATION_FILE,
    CARD_FILE,
    PUBLIC_EVIDENCE,
    RANKER_FILE,
    RESULTS_FILE,
    check_export,
    marker_in,
    read_json,
    read_marker,
    write_json,
)
from ..evidence.card import build_card
from ..evidence.results import Results, read_results
from .table_folder import holds_table_ranker

_GROUPS = re.compile(r"^## Groups\n.*?</details>\n", re.DOTALL | re.MULTILINE)


def push_folder(folder: str | os.PathLike[str], repo_id: str, **options: Any) -> str:
    """Upload the export in `folder` with its card and results, and no other file. Returns the repository's URL.

    The options are those of `push_files`.
    """
    marker = marker_in(folder := Path(folder))
    if holds_table_ranker(folder):
        raise ValueError(f"A ranker of score columns has no model to upload. Share its {CALIBRATION_FILE} as a file.")
    if change := check_export(folder, marker):
        raise ValueError(f"In {folder}, {change} after the export, so its card is no longer true. Calibrate it again.")
    names = [marker, *read_marker(folder, marker)["files"]]
    files = {name: folder / name for name in (*names, *PUBLIC_EVIDENCE) if (folder / name).is_file()}
    with tempfile.TemporaryDirectory() as scratch:
        if marker == RANKER_FILE and read_results(folder):
            _write_redacted(folder, Path(scratch))
        return push_files(files | {path.name: path for path in Path(scratch).iterdir()}, marker, repo_id, **options)


def _write_redacted(folder: Path, scratch: Path) -> None:
    """Write the files that differ when published. A card keeps whatever its owner has added."""
    if (public := redact_results(stored := read_json(folder / RESULTS_FILE))) == stored:
        return
    write_json(scratch / RESULTS_FILE, public)
    if "digests" in (marker := read_marker(folder, RANKER_FILE)) and not has_changed(marker, folder / RESULTS_FILE):
        write_json(scratch / RANKER_FILE, resealed(marker, scratch / RESULTS_FILE))
    if (folder / CARD_FILE).is_file():
        card, manifest = (folder / CARD_FILE).read_text(encoding="utf-8"), read_manifest(folder)
        fresh = str(
            build_card(
                manifest,
                replace(Results.from_dict(public), reverse=manifest.reverse, decide_per=manifest.decide_per),
                is_onnx=False,
            )
        )
        card = _GROUPS.sub(lambda _: "".join(_GROUPS.findall(fresh)), card)
        card = card.replace(stored["run"]["command"], public["run"]["command"]) if "run" in stored else card
        (scratch / CARD_FILE).write_text(card, encoding="utf-8")
