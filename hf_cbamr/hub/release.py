"""What a finished run leaves: the export, its card, results, predictions and report."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..metrics.summary import PAPER_FPRS
from ..models.plain import save_model
from ..report.evidence import measure, to_json
from ..report.page import write_report
from ..report.scores import ScoredRows
from ..report.tables import format_results as format_results
from .card import model_name, write_card_and_results
from .metadata import Metadata
from .ranker import Ranker, metadata_of
from .staging import PREDICTIONS_FILE, RANKER_FILE, REPORT_FILE, staged_export

# argparse takes abbreviations, so --hub_tok is a token too; --tokenizer is not.
_TOKEN_FLAG = re.compile(r"(--(?:\w+[_-])*tok(?:en?)?[= ]+)\S+")
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


@dataclass(frozen=True)
class RunInfo:
    """How a model was made. `extra_results` become top-level keys of results.json."""

    command: str
    dataset: str
    base_model: str
    pretrained: bool = True
    terms: str | None = None
    hardware: str = "not recorded"
    fprs: Sequence[float] = PAPER_FPRS
    settings: Mapping[str, Any] = field(default_factory=dict)
    extra_results: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The record that is published: without tokens, and with local data and models by their last name only."""
        return {
            "command": _TOKEN.sub("TOKEN", _TOKEN_FLAG.sub(r"\1TOKEN", self.command)),
            "dataset": public_name(self.dataset),
            "base_model": public_name(self.base_model),
            "pretrained": self.pretrained,
            "terms": self.terms,
            "hardware": self.hardware,
            "settings": to_json({name: value for name, value in self.settings.items() if not name.endswith("token")}),
        }


def public_name(source: str) -> str:
    return Path(os.path.abspath(source)).name if os.path.exists(source) else source


def is_finished(output_dir: str | os.PathLike[str]) -> bool:
    return Path(output_dir, RANKER_FILE).is_file()


def write_release(
    output_dir: str | os.PathLike[str],
    ranker: Ranker,
    *,
    test: ScoredRows,
    run: RunInfo,
    thumbnails: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write everything or nothing into `output_dir`, beside any checkpoints. Returns the content of results.json."""
    metadata = metadata_of(ranker)
    with staged_export(output_dir, RANKER_FILE, metadata.to_dict(), overwrite=overwrite) as staging:
        results = to_json(run.extra_results) | measure(test, ranker.calibration, run.fprs) | {"run": run.to_dict()}
        save_model(ranker.model, ranker.processor, staging)
        test.write_csv(staging / PREDICTIONS_FILE)
        write_evidence(staging, metadata, results, test, thumbnails=thumbnails)
    ranker._results = results
    return results


def write_evidence(
    folder: Path, metadata: Metadata, results: Mapping[str, Any], test: ScoredRows | None, *, thumbnails: bool = False
) -> None:
    """The card and results, and the report if the rows that were measured are at hand."""
    write_card_and_results(folder, metadata, results)
    if test is not None:
        write_report(folder / REPORT_FILE, results, test, title=model_name(results), thumbnails=thumbnails)
