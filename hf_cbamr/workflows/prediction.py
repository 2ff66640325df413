"""Grade files, tables and texts, writing each result as it comes."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, tee
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from ..artifacts.writing import refuse_existing
from ..data.files import is_image
from ..data.options import DataOptions
from ..data.readers.sources import is_table
from ..data.rows import Row
from ..data.subjects import NO_SUBJECTS, is_switched_off, subject_column_for
from ..data.writers import format_for, is_stream, write_records
from ..evidence.guarantee import VOID, state_guarantee
from ..metrics.actions import ACTIONS
from ..metrics.calibration import is_certified
from ..ranker.decisions import columns_of, flattened
from ..ranker.ranker import Ranker, decider_of, open_ranker
from ..ranker.subjects import paired_with_subjects, subject_of_row
from ..report.summary import grade_meaning
from ..scorers.inputs import reader_for
from ..scorers.scorer import BATCH_SIZE
from ..scorers.scoring import score_each
from ..signatures import Names, PathLike, workflow

logger = logging.getLogger(__name__)


@dataclass
class Counts:
    """How many inputs `predict` read, how many it could not score, and how many got each action."""

    inputs: int = 0
    errors: int = 0
    actions: dict[str, int] = field(default_factory=lambda: dict.fromkeys(ACTIONS, 0))


@workflow()
def predict(
    ranker: Ranker | PathLike,
    *inputs: PathLike | Any,
    text: Names = (),
    input_column: str | None = None,
    subject_column: str | None = None,
    data_dir: PathLike | None = None,
    encoding: str | None = None,
    output: PathLike | None = None,
    format: Literal["csv", "tsv", "jsonl", "json"] | None = None,
    explain: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
) -> Counts:
    """Grade images, texts or scores with a ranker, and write a row for each, or for each subject.

    Args:
        ranker: A ranker's folder or Hub id.
        *inputs: Images, folders, tables, or text files with a text or a path on each line. - is standard input.
        text: Texts to score, as they are.
        input_column: A table's column of image paths or texts (default: found by name and content).
        subject_column: For a ranker that decides per subject: whose each row is (default: the ranker's column).
        data_dir: Where a table's images are (default: beside it).
        encoding: That of text files without a byte order mark, such as cp1252 (default: UTF-8).
        output: A .csv, .tsv, .jsonl, .json or .parquet file to write (default: standard output).
        format: The format for standard output, or for a name without such a suffix (default: csv).
        explain: A folder in which to show why each flagged input was flagged.
        overwrite: Replace an existing --output, and earlier explanations.
        revision: A branch, tag or commit of a ranker on the Hub.
        device: Such as cpu or cuda:1 (default: the accelerator, if there is one).
        batch_size: The number of inputs that the model sees at once.
    """
    if not inputs and not len(text):
        raise ValueError("There is nothing to score. Name images, folders, tables or text files, or pass --text.")
    path = Path(output) if output else None
    if path and path.is_dir():
        raise ValueError(f"--output {path} is a folder. Name a file, such as {path / 'predictions.csv'}.")
    if path and path.exists() and not is_stream(path):
        refuse_existing(path, overwrite)
    written_as, loaded = format_for(path, format), open_ranker(ranker, revision=revision, device=device)
    if loaded.calibration and loaded.calibration.basis == "void":
        raise ValueError(VOID)
    if len(text) and (modality := loaded.scorer.modality) != "text":
        raise ValueError(f"This ranker reads {modality.removesuffix('s')}s, so --text does not apply.")
    if input_column and not any(is_table(source) and not is_image(str(source)) for source in inputs):
        warnings.warn("--input_column has no effect: no input is a table.", stacklevel=2)

    if (per_subject := loaded.manifest.decide_per == "subject") < bool(subject_column):
        warnings.warn("--subject_column has no effect: this ranker decides per row.", stacklevel=2)

    column = subject_column_for(loaded.manifest.subject_column, subject_column) if per_subject else NO_SUBJECTS
    data = DataOptions(input_column=input_column, subject_column=column, data_dir=data_dir, encoding=encoding)
    reader = reader_for(loaded.scorer, data)
    typed = [Row(f"text {number}", one, "") for number, one in enumerate([text] if isinstance(text, str) else text, 1)]
    # Every source is opened before the first is scored, so that a typing mistake does not wait for hours.
    rows, to_score = tee(chain(typed, *[reader.stream(source) for source in inputs]))
    if (first := next(rows, None)) is None:
        raise ValueError(f"There is nothing to score in {', '.join(DataOptions(source).name for source in inputs)}.")
    guarantee = state_guarantee(loaded.calibration, loaded.manifest.reverse) if is_certified(loaded.calibration) else ""
    meaning, counts = grade_meaning(loaded.manifest.reverse), Counts()
    logger.info('grade means "%s", and best_guess is the plain estimate. %s', meaning, guarantee)
    if explain:
        _clear_for_explanations(Path(explain), loaded, overwrite)
    columns, rows = columns_of(loaded.labels, loaded.scorer, loaded.manifest), chain([first], rows)

    def of_rows() -> Iterator[dict[str, Any]]:
        for result, row in zip(loaded.stream((row.item for row in to_score), batch_size=batch_size), rows, strict=True):
            if explain and result["action"] == "flag":
                loaded.explain(row.item).save(Path(explain, _explanation_name(counts.inputs + 1, row.id)), row.id)
            texts = {"text": row.input, "text_pair": row.text_pair}
            yield {**result, "id": row.id, **{name: text for name, text in texts.items() if name in columns}}

    def of_subjects() -> Iterator[Any]:
        scored = score_each(loaded.scorer, (row.item for row in to_score), batch_size, True, with_statistics=True)
        named, owned = tee(rows)
        subjects = (row.id if is_switched_off(column) else subject_of_row(row, loaded.scorer.modality) for row in owned)
        scored = (one._replace(id=row.id) for one, row in zip(scored, named, strict=True))
        return decider_of(loaded).of_subjects(paired_with_subjects(subjects, scored))

    def predictions() -> Iterator[Mapping[str, Any]]:
        for record in of_subjects() if per_subject else of_rows():
            counts.inputs += 1
            counts.actions[record["action"]] += 1
            if record["error"]:
                counts.errors += 1
                logger.warning("%s: %s", record["id"], record["error"])
            yield record if "json" in written_as else flattened(record)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* input\(s\) have an error")  # each is named above
        write_records(path, written_as, columns, predictions(), overwrite)
    if path and not counts.errors:
        logger.info("Wrote %s predictions to %s.", f"{counts.inputs:,}", path)
    actions = ", ".join(f"{count:,} {action}" for action, count in counts.actions.items())
    logger.info("Of %s %s: %s.", f"{counts.inputs:,}", "subjects" if per_subject else "inputs", actions)
    if counts.errors:
        raise ValueError(
            f"{counts.errors:,} of {counts.inputs:,} inputs have an error instead of scores. All others were written."
        )
    return counts


def _clear_for_explanations(folder: Path, ranker: Ranker, overwrite: bool) -> None:
    if ranker.scorer.modality == "scores" or ranker.manifest.decide_per == "subject":
        raise ValueError(
            "--explain needs a ranker that grades single images or texts. Use `Ranker.explain` for a subject's."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in [path for path in folder.iterdir() if re.fullmatch(r"row-\d{6,}-.*\.(png|html)", path.name)]:
        refuse_existing(earlier, overwrite)
        earlier.unlink()


def _explanation_name(number: int, name: str) -> str:
    """The row's number keeps it unique, and nothing of a user's id can lead out of the folder."""
    return f"row-{number:06}-" + re.sub(r"\W+", "_", PureWindowsPath(name).name, flags=re.ASCII)[-60:]
