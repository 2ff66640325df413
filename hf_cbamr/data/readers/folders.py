"""Work out what a folder holds: class folders, split folders or tables."""

import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

from ...modalities.texts import fold
from ..files import SHEET_SUFFIXES, TABLE_SUFFIXES, is_image, is_image_file, list_files
from ..rows import Row, some_of
from ..splits import split_in_name, split_named

_NOTES = re.compile(r"(^|/)(readme|licen[cs]e|citation|dataset_infos?|sample_?submission)[^/]*$", re.IGNORECASE)


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder, for a Dataset or a DatasetDict."""
    has_one_split = os.path.isfile(path / "state.json") and os.path.isfile(path / "dataset_info.json")
    return has_one_split or os.path.isfile(path / "dataset_dict.json")


class Folder:
    """A folder's files, from below any folders that hold only one other folder, as archives often have."""

    def __init__(self, path: Path, labels: Sequence[object] | None) -> None:
        self._classes = {fold(str(label)) for label in labels or ()}
        files = [name for name in list_files(path) if is_image(name) or not _NOTES.search(name)]
        while len(tops := {name.partition("/")[0] for name in files}) == 1 and "/" in files[0]:
            top, inner = tops.pop(), [name.partition("/")[2] for name in files]
            if fold(top) in self._classes or all(is_image(name) and "/" not in name for name in inner):
                break
            path, files = path / top, inner
        self.path, self.files = path, files
        self.images = [name for name in files if is_image(name) or is_image_file(path / name)]

    def tables(self, *, has_named_columns: bool) -> dict[str, str | None]:
        """The tables that list the rows, each with the split that its name gives. Class folders have none."""
        tables = [name for name in self.files if name.lower().endswith(TABLE_SUFFIXES)]
        tables = [name for name in tables if Path(name).stem.lower() == "metadata"] or tables
        # A spreadsheet beside a CSV file of the same name is its original.
        stems = {name.rpartition(".")[0] for name in tables if not name.lower().endswith(SHEET_SUFFIXES)}
        tables = [
            one for one in tables if not (one.lower().endswith(SHEET_SUFFIXES) and one.rpartition(".")[0] in stems)
        ]
        splits = {name: split_in_name(name.rpartition(".")[0]) for name in tables}
        folders = {fold(place[1]) for name in self.images if (place := _place_of(name))}
        are_classes = bool(folders) and (folders <= self._classes or (len(folders) > 1 and not any(splits.values())))
        if are_classes and not has_named_columns and not any(Path(one).stem.lower() == "metadata" for one in tables):
            return {}
        if len(tables) == 1:
            return dict.fromkeys(tables)
        if tables and len({Path(name).suffix.lower() for name in tables if splits[name]}) != 1:
            raise ValueError(
                f"{self.path} holds several tables: {some_of(tables)}. Pass one, or keep one format and name them "
                "train, validation and test."
            )
        return splits

    def image_rows(self, *, needs_labels: bool) -> list[Row]:
        """A row for each image, labelled by its folder."""
        if not self.images:
            found = f"only {some_of(self.files)}" if self.files else "nothing"
            raise ValueError(f"{self.path} holds no images or tables ({found}). Pass class folders, or a table.")
        if ignored := sorted(set(self.files) - set(self.images)):
            message = f"Ignored {len(ignored):,} files in {self.path} that are not images: {some_of(ignored)}."
            warnings.warn(message, stacklevel=2)
        rows = [
            Row(unicodedata.normalize("NFC", name), f"{self.path}/{name}", label, split=split, named_by="path")
            for name in self.images
            for split, label in [_place_of(name) or (None, "")]
        ]
        if needs_labels and (loose := [row.id for row in rows if not row.label]):
            raise ValueError(
                f"{len(loose):,} images in {self.path} are in no class folder: {some_of(loose)}. Put each in a folder "
                "named after its class, or pass a table of paths and labels."
            )
        outside = sorted({row.id.partition("/")[0] for row in rows if row.split is None})
        if needs_labels and outside and any(row.split for row in rows):
            raise ValueError(f"{self.path} has split folders, and beside them {some_of(outside)}. Move those into one.")
        return rows


def _place_of(image: str) -> tuple[str | None, str] | None:
    """The split, if any, and the class that an image's folders give it. Either folder may be the outer one."""
    *folders, _ = image.split("/")
    for level, name in enumerate(folders[:2]):
        # `train_images` is a split only above a class, as it could otherwise be a class itself.
        if split := split_named(name) or (level == 0 and len(folders) > 1 and split_in_name(name, is_folder=True)):
            return (split, others[0]) if (others := folders[:level] + folders[level + 1 :]) else None
    return (None, folders[0]) if folders else None
