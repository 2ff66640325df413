"""Grade files, tables and texts, writing each result as it comes."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, tee
from pathlib import Path
from typing import Any, Literal

from ..artifacts.writing import refuse_existing
from ..data.files import is_image
from ..data.options import DataOptions
from ..data.readers.sources import is_table
from ..data.rows import Row
from ..data.writers import format_for, is_stream, write_records
from ..evidence.guarantee import VOID, state_guarantee
from ..evidence.summary import grade_meaning
from ..inference.inputs import reader_for
from ..inference.ranker import Ranker, open_ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.calibration import is_certified
from ..signatures import Names, PathLike, workflow

logger = logging.getLogger(__name__)


@dataclass
class Counts:
    """How many inputs `predict` read, and how many of them it could not score."""

    inputs: int = 0
    errors: int = 0


@workflow()
def predict(
    ranker: Ranker | PathLike,
    *inputs: PathLike | Any,
    text: Names = (),
    input_column: str | None = None,
    data_dir: PathLike | None = None,
    encoding: str | None = None,
    output: PathLike | None = None,
    format: Literal["csv", "tsv", "jsonl", "json"] | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    device: Any = None,
    batch_size: int = BATCH_SIZE,
) -> Counts:
    """Grade images, texts or scores with a ranker, and write a row for each.

    Args:
        ranker: A ranker's folder or Hub id.
        *inputs: Images, folders, tables, or text files with a text or a path on each line. - is standard input.
        text: Texts to score, as they are.
        input_column: A table's column of image paths or texts (default: found by name and content).
        data_dir: Where a table's images are (default: beside it).
        encoding: That of text files without a byte order mark, such as cp1252 (default: UTF-8).
        output: A .csv, .tsv, .jsonl, .json or .parquet file to write (default: standard output).
        format: The format for standard output, or for a name without such a suffix (default: csv).
        overwrite: Replace an existing --output.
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

    data = DataOptions(input_column=input_column, data_dir=data_dir, encoding=encoding)
    reader = reader_for(loaded.scorer, data)
    typed = [Row(f"text {number}", one, "") for number, one in enumerate([text] if isinstance(text, str) else text, 1)]
    # Every source is opened before the first is scored, so that a typing mistake does not wait for hours.
    rows, to_score = tee(chain(typed, *[reader.stream(source) for source in inputs]))
    if (first := next(rows, None)) is None:
        raise ValueError(f"There is nothing to score in {', '.join(DataOptions(source).name for source in inputs)}.")
    guarantee = state_guarantee(loaded.calibration, loaded.manifest.reverse) if is_certified(loaded.calibration) else ""
    meaning, counts = grade_meaning(loaded.manifest.reverse), Counts()
    logger.info('grade means "%s", and best_guess is the plain estimate. %s', meaning, guarantee)
    takes_pairs = getattr(loaded.scorer, "takes_pairs", False)

    def predictions() -> Iterator[Mapping[str, Any]]:
        results = loaded.stream((row.item for row in to_score), batch_size=batch_size)
        for result, row in zip(results, chain([first], rows), strict=True):
            counts.inputs += 1
            if result["error"]:
                counts.errors += 1
                logger.warning("%s: %s", row.id, result["error"])
            record: dict[str, Any] = {**result, "id": row.id}
            if loaded.scorer.modality == "text":
                record |= {"text": row.input} | ({"text_pair": row.text_pair} if takes_pairs else {})
            yield record if "json" in written_as else _flattened(record)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* input\(s\) have an error")  # each is named above
        write_records(path, written_as, _columns_of(loaded), predictions(), overwrite)
    if counts.errors:
        raise ValueError(
            f"{counts.errors:,} of {counts.inputs:,} inputs have an error instead of scores. All others were written."
        )
    if path:
        logger.info("Wrote %s predictions to %s.", f"{counts.inputs:,}", path)
    return counts


def _columns_of(ranker: Ranker) -> dict[str, type]:
    """The columns of a table of predictions, with their types."""
    is_text, cuts = ranker.scorer.modality == "text", range(len(ranker.labels) - 1)
    columns: dict[str, type] = {"id": str, **({"text": str} if is_text else {}), "grade": int, "grade_label": str}
    columns |= {f"flag_{cut}": bool for cut in cuts} | {f"cut_{cut}": float for cut in cuts}
    columns |= {"certified": bool, "error": str, "at_most": int, "at_most_label": str, "review": bool}
    columns |= {"best_guess": int, "best_guess_label": str, "unusual": bool} | ({"truncated": bool} if is_text else {})
    return columns | ({"text_pair": str} if getattr(ranker.scorer, "takes_pairs", False) else {})


def _flattened(prediction: dict[str, Any]) -> dict[str, Any]:
    flags = {f"flag_{cut}": flag for cut, flag in enumerate(prediction["flags"] or ())}
    return prediction | flags | {f"cut_{cut}": score for cut, score in enumerate(prediction["scores"] or ())}
