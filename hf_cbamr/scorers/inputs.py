"""Turn whatever a user passes to `predict` into batches, decoding images while the model works."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..data.files import list_images
from ..data.options import DataOptions
from ..data.readers.folders import is_saved_dataset
from ..data.readers.sources import Reader
from ..data.subjects import NO_SUBJECTS

if TYPE_CHECKING:
    from .scorer import Scorer

Named = tuple[str | int, Any]


def reader_for(
    scorer: "Scorer", data: DataOptions = DataOptions(subject_column=NO_SUBJECTS), labels: str = "none"
) -> Reader:
    """The reader of a scorer's inputs, with `labels` as in `Columns`."""
    return data.reader(modality=scorer.modality, scores=tuple(getattr(scorer, "columns", ())), labels=labels)


def name_inputs(inputs: Any, scorer: "Scorer") -> tuple[Iterable[Named], int | None]:
    """Each input with its id (a table's own, a path, or else its position), and their number if it is known."""
    modality, is_dataset = scorer.modality, hasattr(inputs, "select_columns") and not isinstance(inputs, Mapping)
    if (hasattr(inputs, "iloc") and hasattr(inputs, "columns")) or (is_dataset and modality == "scores"):
        rows = enumerate(reader_for(scorer).stream(inputs) if len(inputs) else ())
        return ((position if row.named_by == "line" else row.id, row.item) for position, row in rows), len(inputs)
    if is_dataset:
        named = _read_dataset(inputs, modality, getattr(scorer, "takes_pairs", False))
        return named, len(inputs) if isinstance(inputs, Sized) else None
    if isinstance(inputs, Mapping) and not (
        modality == "scores" or inputs.keys() <= {"path", "bytes"} or isinstance(inputs.get("text_pair"), str)
    ):
        raise ValueError(f"Got a {type(inputs).__name__} of {list(inputs)[:8]}. Pass one split, or one column.")
    if hasattr(inputs, "columns"):
        raise ValueError(f"Got a table with the columns {list(inputs.columns)}. Pass the column of {modality}s.")
    may_be_path = isinstance(inputs, os.PathLike) or (isinstance(inputs, str) and modality != "text")
    if may_be_path and is_saved_dataset(Path(inputs)):
        return ((row.id, row.item) for row in reader_for(scorer).stream(inputs)), None
    if modality == "image" and isinstance(inputs, str | os.PathLike) and os.path.isdir(inputs):
        folder, inputs = inputs, list_images(os.fspath(inputs))
        if not inputs:
            raise FileNotFoundError(f"There are no images in {folder}.")
    elif isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        inputs = [inputs]
    items = (
        (os.fspath(item) if modality == "image" and isinstance(item, str | os.PathLike) else position, item)
        for position, item in enumerate(inputs)
    )
    return items, len(inputs) if isinstance(inputs, Sized) else None


def _read_dataset(dataset: Any, modality: str, takes_pairs: bool) -> Iterator[Named]:
    columns = dataset.column_names or []  # a streamed data set may not know them
    wanted = [modality, "text_pair"] if takes_pairs else [modality]
    if dataset.column_names and not set(wanted) <= set(columns):
        raise ValueError(f"This ranker reads the columns {wanted}, but there are {columns}. Use rename_column.")
    # As Arrow, rows skip the data set's transform and its image decoding, which differs from training's.
    tables = dataset.select_columns([*wanted, *({"id"} & set(columns))]).with_format("arrow")
    rows = (row for table in tables.iter(64) for row in table.to_pylist())
    return ((row.get("id", position), row if takes_pairs else row[modality]) for position, row in enumerate(rows))


def prepare_batches(
    inputs: Iterable[Named], scorer: "Scorer", batch_size: int, total: int | None
) -> Iterator[list[Named]]:
    """Yield lists of (id, prepared input or ValueError) in order, working one batch ahead."""

    def prepare(item: Any) -> Any:
        if isinstance(item, str) and not item.strip():
            return ValueError(f"The {'path' if scorer.modality == 'image' else 'text'} is empty.")
        try:
            return scorer.prepare(item)
        except ValueError as error:
            return ValueError(str(error))  # without the traceback, which holds the image

    is_alone = total == 1  # with nothing to overlap, a thread would only take time to start

    def start(item: Any) -> Any:
        # A PIL image is the caller's, who may close or reuse it as soon as we ask for the next.
        is_file = scorer.modality == "image" and not isinstance(item, Image.Image)
        return pool.submit(prepare, item) if is_file and not is_alone else prepare(item)

    pool = ThreadPoolExecutor(scorer.num_workers, thread_name_prefix="hf-cbamr-decode")
    started = ((name, start(item)) for name, item in inputs)
    try:
        following = list(islice(started, batch_size))
        while following:
            batch, following = following, list(islice(started, batch_size))
            yield [(name, item.result() if isinstance(item, Future) else item) for name, item in batch]
    finally:
        pool.shutdown(cancel_futures=True)
