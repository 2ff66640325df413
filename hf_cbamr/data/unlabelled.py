"""The inputs of `hf-cbamr predict`, read a piece at a time."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .encodings import open_text
from .files import TABLE_SUFFIXES, is_image, is_image_file, list_files
from .labels import column_key
from .paths import locate_images
from .rows import some_of

logger = logging.getLogger(__name__)

Input = tuple[str, Any]  # The id to report, and what the ranker reads.


def read_inputs(
    sources: Sequence[str], modality: str, input_column: str | None = None, takes_pairs: bool = False
) -> Iterator[Input]:
    """The inputs in images, folders, tables and text files, or on standard input for "-"."""
    for source in sources:  # before the first is scored, so that a typing mistake does not wait for hours
        if source != "-" and not os.path.exists(source) and not (modality == "image" and is_image(source)):
            hint = " To score a text itself, pass it with --text." if modality == "text" else ""
            raise FileNotFoundError(f"There is no file or folder {source}.{hint}")
        if modality == "text" and (os.path.isdir(source) or is_image(source)):
            raise ValueError(f"This ranker reads text, and cannot score {source}. Give a table or a text file.")
    return (item for source in sources for item in _read_source(source, modality, input_column, takes_pairs))


def _read_source(source: str, modality: str, input_column: str | None, takes_pairs: bool) -> Iterator[Input]:
    path, suffix = Path(source), Path(source).suffix.lower()
    if source == "-":
        yield from _read_lines(sys.stdin, "stdin", modality, "")
    elif path.is_dir():
        yield from _read_folder(source)
    elif suffix in TABLE_SUFFIXES:
        yield from _read_table(path, modality, input_column, takes_pairs)
    elif suffix == ".txt" or modality == "text":
        with open_text(path) as file:
            yield from _read_lines(file, source, modality, os.path.dirname(source))
    else:
        yield source, source


def _read_table(path: Path, modality: str, input_column: str | None, takes_pairs: bool) -> Iterator[Input]:
    import pandas as pd  # not part of the light install

    from .tables import stream_table

    of_paths: list[Any] = []
    for frame in stream_table(path, expected=expected_columns(input_column), verbatim=True):
        by_key = {column_key(name): name for name in frame}
        cells = frame[_choose_column(list(frame), path, modality, input_column)]
        rows = pd.DataFrame({"id": frame[by_key["id"]] if "id" in by_key else "", "input": cells})
        if takes_pairs and "textpair" in by_key:
            rows["input"] = list(zip(cells, frame[by_key["textpair"]], strict=True))
        if modality == "image" and (of_paths or all(isinstance(cell, str) for cell in cells)):
            of_paths.append(rows)  # Where the images lie is settled once: a part of the table could find namesakes.
        else:
            yield from _name_cells(rows, path, modality)
    if of_paths:
        yield from _name_cells(pd.concat(of_paths), path, modality)


def _read_folder(folder: str) -> Iterator[Input]:
    names = list_files(folder)
    images = [name for name in names if is_image(name) or is_image_file(os.path.join(folder, name))]
    others = sorted(set(names) - set(images))
    if len(others) == len(names):
        raise FileNotFoundError(f"There are no images in {folder}.")
    if others:
        logger.warning("Passed over %d file(s) in %s that are not images: %s", len(others), folder, some_of(others))
    return ((path := os.path.join(folder, name), path) for name in images)


def _read_lines(lines: Iterable[str], name: str, modality: str, base: str) -> Iterator[Input]:
    try:
        for number, line in enumerate(lines, start=1):
            if line := line.strip():
                yield (f"{name}:{number}", line) if modality == "text" else (line, os.path.join(base, line))
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def expected_columns(input_column: str | None) -> list[str]:
    from .columns import IMAGE_NAMES, TEXT_NAMES

    return ["id", *([input_column] if input_column else [*IMAGE_NAMES, *TEXT_NAMES])]


def _choose_column(columns: list[str], path: Path, modality: str, wanted: str | None) -> str:
    from .columns import IMAGE_NAMES, TEXT_NAMES

    keys = {column_key(name) for name in ([wanted] if wanted else IMAGE_NAMES if modality == "image" else TEXT_NAMES)}
    found = [column for column in columns if column_key(column) in keys]
    if len(found) != 1:
        raise ValueError(f"Name the column of {modality}s with --input_column: {path} has {some_of(columns, 30)}.")
    return found[0]


def _name_cells(rows: Any, path: Path, modality: str) -> Iterator[Input]:
    """Rows are named by their `id` cell, else by the image's path as it is written, else by their line."""
    cells = rows["input"].tolist()
    written, items = [None] * len(cells), cells
    if modality == "image" and all(isinstance(cell, str | None) for cell in cells):
        written, items = cells, locate_images([cell or "" for cell in cells], path.parent, path.name)
    for own, image, line, item in zip(rows["id"], written, rows.index, items, strict=True):
        yield next((str(name) for name in (own, image) if name not in (None, "")), f"{path}:{line}"), item
