"""Grade files, tables and texts, writing each result as it comes."""

import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count, tee
from pathlib import Path
from typing import Any, TextIO

from ..artifacts.writing import refuse_existing
from ..data.files import TABLE_SUFFIXES
from ..data.spreadsheet import write_csv
from ..data.unlabelled import read_inputs
from ..evidence.guarantee import VOID, state_guarantee
from ..evidence.summary import grade_meaning
from ..inference.ranker import Ranker
from ..inference.scorer import BATCH_SIZE
from ..metrics.calibration import is_certified

logger = logging.getLogger(__name__)


def predict(
    ranker: str | os.PathLike[str],
    *inputs: str | os.PathLike[str],
    text: Sequence[str] = (),
    input_column: str | None = None,
    output: str | os.PathLike[str] | None = None,
    format: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    device: str | None = None,
    batch_size: int = BATCH_SIZE,
) -> None:
    """`hf-cbamr predict`: write a row per input to `output`, or to standard output."""
    if not inputs and not text:
        raise ValueError("There is nothing to score. Name images, folders, tables or text files, or pass --text.")
    path, sources = Path(output) if output else None, [os.fspath(source) for source in inputs]
    if path and path.is_dir():
        raise ValueError(f"--output {path} is a folder. Name a file, such as {path / 'predictions.csv'}.")
    if path:
        refuse_existing(path, overwrite)
    loaded = Ranker.from_pretrained(ranker, revision=revision, device=device)
    if loaded.calibration and loaded.calibration.basis == "void":
        raise ValueError(VOID)
    modality = loaded.scorer.modality
    if text and modality != "text":
        raise ValueError("This ranker reads images, so --text does not apply. Name image files or folders.")
    typed = ((f"text {number}", one) for number, one in enumerate([text] if isinstance(text, str) else text, start=1))
    named, to_score = tee(
        chain(typed, read_inputs(sources, modality, input_column, getattr(loaded.scorer, "takes_pairs", False)))
    )
    if (first := next(named, None)) is None:  # a wrong table also fails here, before anything is written
        raise ValueError(f"There is nothing to score in {', '.join(sources)}.")
    if input_column and not any(Path(source).suffix.lower() in TABLE_SUFFIXES for source in sources):
        warnings.warn("--input_column has no effect: no input is a table.", stacklevel=2)
    meaning = grade_meaning(loaded.manifest.reverse)
    logger.info(
        'grade means "%s", and best_guess is the plain estimate. %s',
        meaning,
        state_guarantee(loaded.calibration, loaded.manifest.reverse) if is_certified(loaded.calibration) else "",
    )
    scored = failed = 0

    def predictions() -> Iterator[dict[str, Any]]:
        nonlocal scored, failed
        results = loaded.stream((item for _, item in to_score), batch_size=batch_size)
        for result, (name, item) in zip(results, chain([first], named), strict=True):
            scored += 1
            if result["error"]:
                failed += 1
                logger.warning("%s: %s", name, result["error"])
            yield {**result, "id": name, **(_texts_of(item) if modality == "text" else {})}

    with _open_output(path, overwrite) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* input\(s\) have an error")  # each is named above
        if format == "jsonl" or (not format and path and path.suffix.lower() in (".jsonl", ".ndjson")):
            file.writelines(json.dumps(prediction, ensure_ascii=False) + "\n" for prediction in predictions())
        else:
            header = _csv_header(modality, len(loaded.labels) - 1) + (
                ["text_pair"] if isinstance(first[1], tuple) else []
            )
            write_csv(file, header, ([*map(_flatten(prediction).get, header)] for prediction in predictions()))
    if failed:
        raise ValueError(f"{failed:,} of {scored:,} inputs have an error instead of scores. All others were written.")
    if path:
        logger.info("Wrote %s predictions to %s.", f"{scored:,}", path)


@contextmanager
def _open_output(path: Path | None, overwrite: bool) -> Iterator[TextIO]:
    """A file takes its name only once it is whole. What an interrupted command had scored stays in NAME.partial."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="", encoding="utf-8", errors="backslashreplace")
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    names = (f"{path.name}{f'.{number}' if number else ''}.partial" for number in count())
    partial = next(free for name in names if not os.path.lexists(free := path.with_name(name)))
    with partial.open("x", newline="", encoding="utf-8", errors="backslashreplace") as file:
        yield file
    refuse_existing(path, overwrite)  # another command may have finished meanwhile
    partial.replace(path)


def _csv_header(modality: str, num_cuts: int) -> list[str]:
    per_cut = [f"{prefix}_{cut}" for prefix in ("flag", "cut") for cut in range(num_cuts)]
    last = ["certified", "error", "at_most", "at_most_label", "review", "best_guess", "best_guess_label", "unusual"]
    last += ["truncated"] if modality == "text" else []
    return ["id", *(["text"] if modality == "text" else []), "grade", "grade_label", *per_cut, *last]


def _texts_of(item: Any) -> dict[str, Any]:
    return dict(zip(("text", "text_pair"), item if isinstance(item, tuple) else [item], strict=False))


def _flatten(prediction: Mapping[str, Any]) -> dict[str, Any]:
    flags = {f"flag_{cut}": flag for cut, flag in enumerate(prediction["flags"] or ())}
    return {**prediction, **flags, **{f"cut_{cut}": score for cut, score in enumerate(prediction["scores"] or ())}}
