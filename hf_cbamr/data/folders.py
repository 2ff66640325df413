"""Work out what a file or folder holds: class folders, split folders, tables, or a saved data set."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset, load_from_disk

from .archives import extract, is_archive
from .columns import Columns, Table, list_tables
from .files import SHEET_SUFFIXES, TABLE_SUFFIXES, cache_entry, is_image, is_image_file, list_files
from .from_datasets import holds_image_bytes, table_of, tables_of
from .labels import fold
from .rows import Listing, Row, some_of
from .splits import split_named
from .subjects import RememberedColumn, find_subject_column
from .tables import ordered_columns, parquet_schema, read_table

_NOTES = re.compile(r"(^|/)(readme|licen[cs]e|citation|dataset_infos?)[^/]*$", re.IGNORECASE)


def list_path(path: Path, columns: Columns, *, labels: Sequence[object] | None, data_dir: Path | None) -> Listing:
    if path.is_file() and not is_archive(path):
        if is_image(path.name) or path.suffix.lower() in (".npz", ".npy", ".arrow"):
            raise ValueError(f"{path} is not a table. Pass a folder of class folders, an archive of one, or a table.")
        return list_tables([_open_table(path.parent, path.name, None, columns, data_dir)], columns)
    folder = extract(path) if path.is_file() else path
    folder, files = _skip_wrappers(folder, [name for name in list_files(folder) if not _is_note(name)], labels)
    if "dataset_dict.json" in files or "state.json" in files:
        return list_tables(tables_of(load_from_disk(str(folder)), data_dir or folder), columns)

    images = [name for name in files if is_image(name) or is_image_file(folder / name)]
    tables = [name for name in files if name.lower().endswith(TABLE_SUFFIXES)]
    tables = [name for name in tables if not name.lower().endswith(SHEET_SUFFIXES)] or tables
    classes = {place[1] for name in images if (place := _place_of(name))}
    metadata = [name for name in tables if Path(name).stem.lower() == "metadata"]
    if tables and (metadata or columns.named or not _are_classes(classes, labels, tables)):
        chosen = _choose_tables(path, metadata or tables)
        return list_tables([_open_table(folder, *table, columns, data_dir) for table in chosen.items()], columns)
    find_subject_column((), columns.subject if isinstance(columns.subject, RememberedColumn) else None, str(path))
    if columns.named or data_dir:
        raise ValueError(
            f"{path} holds no table, so column names and --data_dir do not apply. List its files in a table."
        )
    if not images:
        found = f"only {some_of(files)}" if files else "nothing"
        raise ValueError(f"{path} holds no images or tables ({found}). Pass class folders, a table, or one archive.")
    if ignored := sorted(set(files) - set(images)):
        warnings.warn(
            f"Ignored {len(ignored):,} files in {path} that are not images: {some_of(ignored)}.", stacklevel=2
        )
    return _list_class_folders(folder, images)


def _is_note(name: str) -> bool:
    return not is_image(name) and bool(_NOTES.search(name))


def _skip_wrappers(folder: Path, files: list[str], labels: Sequence[object] | None) -> tuple[Path, list[str]]:
    """Go down through folders that hold only one other folder, as archives often do."""
    classes = {fold(str(label)) for label in labels or ()}
    while len(tops := {name.partition("/")[0] for name in files}) == 1 and "/" in files[0]:
        top, inner = tops.pop(), [name.partition("/")[2] for name in files]
        is_class = fold(top) in classes or all(is_image(name) and "/" not in name for name in inner)
        if is_class:
            break
        folder, files = folder / top, inner
    return folder, files


def _place_of(image: str) -> tuple[str | None, str] | None:
    """The split, if any, and the class that an image's folders give it."""
    *folders, _ = image.split("/")
    split = split_named(folders[0]) if folders else None
    folders = folders[bool(split) :]
    return (split, folders[0]) if folders else None


def _are_classes(folders: set[str], labels: Sequence[object] | None, tables: list[str]) -> bool:
    """Whether image folders that lie beside tables are classes, rather than where the tables' images are kept."""
    if labels and folders and {fold(name) for name in folders} <= {fold(str(label)) for label in labels}:
        return True
    return len(folders) > 1 and not any(_split_of_table(name) for name in tables)


def _list_class_folders(folder: Path, images: list[str]) -> Listing:
    rows, loose = [], []
    for name in images:
        if place := _place_of(name):
            rows.append(Row(unicodedata.normalize("NFC", name), f"{folder}/{name}", place[1], split=place[0]))
        else:
            loose.append(name)
    if loose:
        raise ValueError(
            f"{len(loose):,} images in {folder} are in no class folder: {some_of(loose)}. Put each in a folder named "
            "after its class, or pass a table of paths and labels."
        )
    outside = {row.id.partition("/")[0] for row in rows if row.split is None}
    if outside and any(row.split for row in rows):
        raise ValueError(
            f"{folder} has split folders, and beside them {some_of(sorted(outside))}. Move those into one."
        )
    return Listing(rows)


def _split_of_table(name: str) -> str | None:
    """The split named in train.csv, sst_dev.tsv, train-00000-of-00002.parquet or test/metadata.csv."""
    named = {split_named(word) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.rpartition(".")[0])} - {None}
    return named.pop() if len(named) == 1 else None


def _choose_tables(path: Path, names: list[str]) -> dict[str, str | None]:
    if len(names) == 1:
        return {names[0]: None}
    chosen: dict[str, str | None] = {name: split for name in names if (split := _split_of_table(name))}
    if not chosen or len({Path(name).suffix.lower() for name in chosen}) > 1:
        raise ValueError(
            f"{path} holds several tables: {some_of(names)}. Pass one, or keep one format and name them train, "
            "validation and test."
        )
    if others := [name for name in names if name not in chosen]:
        warnings.warn(f"Ignored tables in {path} whose names give no split: {some_of(others)}.", stacklevel=2)
    return chosen


def _open_table(folder: Path, name: str, split: str | None, columns: Columns, data_dir: Path | None) -> Table:
    path = folder / name
    base = data_dir or path.parent
    if path.suffix.lower() == ".parquet":
        schema = parquet_schema(path)
        # Only `datasets` knows its own class names, and can keep stored images on disk.
        if b"huggingface" in (schema.metadata or {}) or any(holds_image_bytes(field.type) for field in schema):
            dataset = Dataset.from_parquet(str(path), cache_dir=str(cache_entry("tables", str(path))))
            return table_of(dataset, name, base, split)
    prefix = name.removesuffix(path.name)
    frame = read_table(path, expected=columns.expected)
    return Table(name, frame, base, split, ordered_names=ordered_columns(path), id_prefix=prefix)
