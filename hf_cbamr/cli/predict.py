"""Score images or texts with a ranker, and write CSV or JSON Lines."""

import argparse
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, tee
from pathlib import Path
from typing import Any, TextIO

from .ranker_flags import add_ranker_arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-cbamr predict", description=__doc__)
    add = parser.add_argument
    add("ranker", help="a run's folder or a Hub id")
    add("inputs", nargs="*", help="images, folders, tables, or text files with a text or path per line; - is stdin")
    add("--text", nargs="+", action="extend", default=[], help="texts to score, as they are")
    add("--input_column", help="a table's column of image paths or texts (default: found by name)")
    add("--output", type=Path, help="the file to write (default: standard output)")
    add("--format", choices=("csv", "jsonl"), help="default: jsonl if --output ends in .jsonl or .ndjson, else csv")
    add("--overwrite", action="store_true", help="replace an existing --output")
    add_ranker_arguments(parser)
    return parser


def main(argv: list[str]) -> None:
    arguments = build_parser().parse_intermixed_args(argv)
    if not arguments.inputs and not arguments.text:
        raise ValueError("There is nothing to score. Name images, folders, tables or text files, or pass --text.")
    from ..data.transforms import modality_of
    from ..hub.predict_files import csv_header, read_inputs, write_predictions
    from ..hub.ranker import Ranker
    from ..hub.staging import refuse_existing

    output = arguments.output
    if output and output.is_dir():
        raise ValueError(f"--output {output} is a folder. Name a file, such as {output / 'predictions.csv'}.")
    if output:
        refuse_existing(output, arguments.overwrite)
    kind = arguments.format or ("jsonl" if output and output.suffix.lower() in (".jsonl", ".ndjson") else "csv")
    ranker = Ranker.from_pretrained(arguments.ranker, revision=arguments.revision, device=arguments.device)
    modality = modality_of(ranker.processor)
    if arguments.text and modality != "text":
        raise ValueError("This ranker reads images, so --text does not apply. Name image files or folders.")
    typed = ((f"text {number}", text) for number, text in enumerate(arguments.text, start=1))
    inputs, to_score = tee(chain(typed, read_inputs(arguments.inputs, modality, arguments.input_column)))
    if (first := next(inputs, None)) is None:  # a wrong table also fails here, before anything is written
        raise ValueError(f"There is nothing to score in {', '.join(arguments.inputs)}.")
    scored = failed = 0

    def predictions() -> Iterator[dict[str, Any]]:
        nonlocal scored, failed
        results = ranker.stream((item for _, item in to_score), batch_size=arguments.batch_size)
        for result, (name, item) in zip(results, chain([first], inputs), strict=True):
            scored += 1
            if result["error"]:
                failed += 1
                print(f"{name}: {result['error']}", file=sys.stderr)
            yield {**result, "id": name, **({"text": item} if modality == "text" else {})}

    with _open_output(output) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* input\(s\) have an error")  # each is named above
        write_predictions(file, predictions(), kind, csv_header(modality, len(ranker.labels) - 1))
    if failed:
        raise ValueError(f"{failed:,} of {scored:,} inputs have an error instead of scores. All others were written.")
    if output:
        print(f"Wrote {scored:,} predictions to {output}.", file=sys.stderr)


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    """A file takes its name only once it is whole. What an interrupted command had scored stays in NAME.partial."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="", encoding="utf-8", errors="backslashreplace")
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        yield file
    partial.replace(path)
