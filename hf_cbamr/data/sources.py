"""Load a benchmark or a user's own data as a DatasetDict whose `label` is a ClassLabel in rank order."""

import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, ReadInstruction, concatenate_datasets

from .archives import is_archive
from .assemble import assemble
from .benchmarks import BENCHMARKS
from .benchmarks.locate import list_benchmark
from .columns import Columns, list_tables
from .files import TABLE_SUFFIXES
from .folders import list_path
from .from_datasets import load_from_hub, tables_of
from .subjects import is_switched_off


def load_benchmark(
    name: str,
    data_dir: str | Path | None = None,
    *,
    split: str | Sequence[str] | None = None,
    seed: int = 42,
    calibration_size: float = 0.0,
    reverse: bool = False,
    skip_unreadable: bool = False,
) -> DatasetDict | Dataset | list[Dataset]:
    """Load ``utkface``, ``dr``, ``nsfw``, ``age_prediction``, ``elpv`` or ``retinamnist``.

    ``data_dir`` is the publisher's folder or archive, and may be read-only. Without it the data is looked for in
    ``$HF_CBAMR_DATA/<name>``, and then downloaded if there is a public copy. ``split`` is as in ``load_dataset``,
    such as ``"test"`` or ``"train[:10%]"``. The other options and the result are those of :func:`load_data`.
    """
    if name not in BENCHMARKS:
        raise ValueError(f"There is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}, or use load_data.")
    splits = load_splits(
        name,
        data_dir=data_dir,
        seed=seed,
        calibration_size=calibration_size,
        reverse=reverse,
        skip_unreadable=skip_unreadable,
    )
    if split is None:
        return splits
    return [_slice(splits, one) for one in split] if isinstance(split, list | tuple) else _slice(splits, str(split))


def _slice(splits: DatasetDict, wanted: str) -> Dataset:
    parts = ReadInstruction.from_spec("+".join(splits) if wanted == "all" else wanted).to_absolute(splits.num_rows)
    return concatenate_datasets([splits[part.splitname].select(range(part.from_, part.to)) for part in parts])


def load_data(
    source: str | Path | Dataset | DatasetDict,
    *,
    labels: Sequence[object] | None = None,
    bins: Sequence[float] | None = None,
    label_column: str | None = None,
    input_column: str | None = None,
    subject_column: str | None = None,
    group_columns: Sequence[str] | None = None,
    data_dir: str | Path | None = None,
    seed: int = 42,
    calibration_size: float = 0.0,
    reverse: bool = False,
    skip_unreadable: bool = False,
    split: bool = True,
    link_copies: bool = False,
) -> DatasetDict:
    """Load graded images or text, in stratified splits that keep subjects and identical inputs together.

    Args:
        source: Class folders (inside split folders or not), an archive of them, a CSV, TSV, JSON Lines, Parquet or
            Excel table, a folder of tables named after splits, a Hub id, a Dataset, a DatasetDict or a DataFrame.
        labels: The classes, lowest first. Needed unless numbers in the names give the order. Numeric labels fall into
            classes named as ranges, such as ``0-3`` or ``61+``. ``mild+moderate`` merges two classes.
        bins: Increasing edges that turn numbers into classes; each edge is where a class starts.
        label_column: The column of grades, if its name is not a usual one.
        input_column: The column of images, image paths or text, likewise.
        subject_column: Rows that share this column stay in one split. By default it is a column such as
            ``patient_id``, or DICOM's patient id; ``"none"`` makes each row a subject of its own.
        group_columns: Columns to keep, to report results by.
        data_dir: Where a table's relative image paths start, if not beside it; for a Hub id, a folder in it.
        seed: Chooses the splits.
        calibration_size: The share of all rows to move from train to a ``calibration`` split.
        reverse: Rank from the highest class down, so that the capped error is a missed case.
        skip_unreadable: Leave out unreadable images, empty texts and placeholders for labels, with a warning.
        split: If False, all rows form one ``test`` split: new data for a ranker, whose ``labels`` you pass.
        link_copies: Also keep in one split an image's resized and re-encoded copies, and texts that differ only in
            case or spacing. `hf-cbamr train` does.

    Returns:
        ``train``, ``validation`` and ``test`` (70/15/15 unless the source has its own), with the columns ``image`` or
        ``text``, ``label``, ``id``, ``subject``, and the group columns.
    """
    return _load_own(
        source,
        labels=labels,
        bins=bins,
        label_column=label_column,
        input_column=input_column,
        subject_column=subject_column,
        group_columns=group_columns,
        data_dir=data_dir,
        seed=seed,
        calibration_size=calibration_size,
        reverse=reverse,
        skip_unreadable=skip_unreadable,
        split=split,
        link_copies=link_copies,
    )


def _load_own(
    source: Any,
    *,
    labels: Any = None,
    label_column: str | None = None,
    input_column: str | None = None,
    subject_column: str | None = None,
    group_columns: Sequence[str] | None = None,
    data_dir: str | Path | None = None,
    **options: Any,
) -> DatasetDict:
    _check_options(options.get("seed", 0), options.get("calibration_size", 0))
    groups = [group_columns] if isinstance(group_columns, str) else group_columns or ()
    columns = Columns(input_column, label_column, subject_column, tuple(dict.fromkeys(groups)))
    labels = labels if labels is None or isinstance(labels, str | set) else list(labels)
    path = Path(source).expanduser().absolute() if isinstance(source, str | os.PathLike) and source else None
    if path and not path.exists():
        listing = list_tables(tables_of(load_from_hub(_hub_id(source), data_dir), Path.cwd()), columns)
    else:
        base = Path(data_dir).expanduser().absolute() if data_dir else None
        if base and not base.is_dir():
            raise FileNotFoundError(f"--data_dir {data_dir} is not a folder.")
        if path:
            listing = list_path(path, columns, labels=labels, data_dir=base)
        else:
            listing = list_tables(tables_of(source, base or Path.cwd()), columns)
    return assemble(listing, labels=labels, subject_column=subject_column, **options)


def load_splits(dataset: Any, *, data_dir: str | Path | None = None, **options: Any) -> DatasetDict:
    """Load what ``--dataset`` names: a benchmark, a path or a Hub id, with the options of `load_data`."""
    if not isinstance(dataset, str) or dataset not in BENCHMARKS:
        return _load_own(dataset, data_dir=data_dir, **options)
    benchmark = BENCHMARKS[dataset]
    _check_options(options.get("seed", 0), options.get("calibration_size", 0))
    for flag in ("label_column", "input_column", "subject_column"):
        if (name := options.pop(flag, None)) and not is_switched_off(name):
            raise ValueError(
                f"--{flag} does not apply to the benchmark {dataset}. For a folder of yours, write ./{dataset}"
            )
    if unknown := set(options.pop("group_columns", None) or ()) - set(benchmark.groups):
        raise ValueError(f"{dataset} has no group {min(unknown)!r}; it has {', '.join(benchmark.groups) or 'none'}.")
    if options.get("labels") is not None and tuple(options["labels"]) == benchmark.labels[::-1]:
        options.update(labels=None, reverse=not options.get("reverse"))
    if options.get("labels") is None and options.get("bins") is None:
        options["labels"] = benchmark.labels
    splits = assemble(list_benchmark(dataset, data_dir), **options)
    for rows in splits.values():
        rows.info.license, rows.info.citation, rows.info.homepage = (
            benchmark.terms,
            benchmark.citation,
            benchmark.homepage,
        )
    return splits


def _check_options(seed: int, calibration_size: float) -> None:
    if not hasattr(seed, "__index__"):
        raise ValueError(f"The seed must be a whole number; found {seed!r}.")
    if not callable(calibration_size) and not 0 <= calibration_size < 1:
        raise ValueError(f"calibration_size is a share of the rows, such as 0.1; found {calibration_size}.")


def _hub_id(source: object) -> str:
    """The source, which is not on disk, if it could be a Hub id rather than a mistyped path or benchmark."""
    name = str(source)
    is_path = name.lower().endswith(TABLE_SUFFIXES) or is_archive(name) or Path(name.partition("/")[0]).is_dir()
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", name) and not is_path:
        return name
    if name in BENCHMARKS:
        advice = f"For the benchmark, call load_benchmark({name!r})."
    elif close := get_close_matches(name.lower(), BENCHMARKS, n=1):
        advice = f"Did you mean the benchmark {close[0]}?"
    else:
        advice = f"Pass a path, a Hub id (owner/name), or one of {', '.join(BENCHMARKS)}."
    raise FileNotFoundError(f"There is no file or folder {name}. {advice}")
