"""Folders of identities, split so that nobody is in two splits."""

import os
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, Value

from ..data.checks import check_rows
from ..data.readers.archives import is_archive
from ..data.readers.sources import Reader
from ..data.rows import Listing, Row, some_of
from ..data.split_groups import link_subjects
from ..modalities.fingerprints import SKETCH_SIDE, Fingerprint, first_of_copies, stack_sketches

_LEAST_CONTRAST = 16  # in grey levels


def locate(dataset: str, data_dir: str | os.PathLike[str] | None) -> Path:
    """The folder or archive that `--dataset` names: "orl" or a path."""
    if dataset != "orl":
        if data_dir is not None:
            raise ValueError("--data_dir is only for --dataset orl. Pass your own folder as --dataset.")
        return Path(dataset)
    if data_dir is None and not os.environ.get("HF_CBAMR_DATA"):
        raise FileNotFoundError(
            "Pass the ORL faces (folders s1 to s40, or their archive) as --data_dir, or put them in $HF_CBAMR_DATA/orl."
        )
    path = Path(data_dir or Path(os.environ["HF_CBAMR_DATA"], "orl"))
    archives = [entry for entry in path.glob("*") if is_archive(entry)]
    is_unpacked = (path / "s1").is_dir()
    return archives[0] if len(archives) == 1 and not is_unpacked else path


def load_identities(
    source: str | os.PathLike[str],
    *,
    validation_size: float = 0.2,
    test_size: float = 0.3,
    calibration_size: float = 0.0,
    seed: int = 42,
    skip_unreadable: bool = False,
) -> DatasetDict:
    """Load images of identities, split so that nobody is in two splits.

    Identities that share a picture are merged, and exact copies are left out, each with a warning.

    Args:
        source: A folder or archive with one folder of images per identity.
        validation_size: The share of the identities for choosing settings.
        test_size: The share of the identities for measuring.
        calibration_size: The share of the identities for setting a threshold. They come out of train, so the other
            splits stay the same.
        seed: Chooses the splits.
        skip_unreadable: Leave out unreadable images, with a warning.

    Returns:
        `train`, `validation`, `test` and, if it was asked for, `calibration`. The columns are `image`, `label` (the
        identity) and `id` (the relative path).

    Examples:
        ```python
        splits = load_identities("people/", test_size=0.2)
        names = splits["train"].features["label"].names
        ```
    """
    shares = {"test": test_size, "validation": validation_size}
    if calibration_size:
        shares["calibration"] = calibration_size
    if not (min(shares.values()) > 0 and sum(shares.values()) < 1):
        raise ValueError(f"The splits' sizes must be positive shares with a sum below 1, but are {shares}.")
    rows = _read_rows(Path(source), skip_unreadable)
    sizes = Counter(row.label for row in rows)
    members = _split_identities(sizes, shares, seed)
    splits = DatasetDict()
    for split, names in members.items():
        splits[split] = _to_dataset([row for row in rows if row.label in names], sorted(sizes))
    return splits


def _to_dataset(rows: list[Row], all_names: list[str]) -> Dataset:
    numbers = {name: number for number, name in enumerate(all_names)}
    columns = {
        "image": [row.input for row in rows],
        "label": [numbers[row.label] for row in rows],
        "id": [row.id for row in rows],
    }
    features = Features({"image": Image(), "label": ClassLabel(names=all_names), "id": Value("string")})
    return Dataset.from_dict(columns, features=features)


def _read_rows(path: Path, skip_unreadable: bool) -> list[Row]:
    if not path.exists():
        raise FileNotFoundError(f"There is nothing at {path}. Pass a folder with one folder of images per identity.")
    listing = Reader().read(path)
    if listing.modality != "image" or listing.stored_images is not None:
        raise ValueError(f"{path} holds no image files. Pass a folder with one folder of images per identity.")
    _refuse_subfolders(listing, path)
    if any(row.split for row in listing.rows):
        warnings.warn(f"The splits in {path} are pooled and drawn again, by identity.", stacklevel=3)
    rows, fingerprints = check_rows(listing, skip_unreadable=skip_unreadable)
    rows = _merge_by_shared_pictures(rows, fingerprints)
    return _without_exact_copies(rows, fingerprints)


def _refuse_subfolders(listing: Listing, path: Path) -> None:
    folders = {(row.label, _folder_below_split(row)) for row in listing.rows}
    labels = {label for label, _ in folders}
    are_all_nested = all(folder.startswith(f"{label}/") for label, folder in folders)
    if are_all_nested and len(folders) > len(labels):
        _, example = min(folders)
        raise ValueError(
            f"The images in {path} lie in subfolders, such as {example}, so either level could be the "
            "identity. Give each identity one folder, with its images directly in it."
        )


def _folder_below_split(row: Row) -> str:
    folder = row.id.rpartition("/")[0]
    return folder.split("/", 1)[-1] if row.split else folder


def _merge_by_shared_pictures(rows: list[Row], fingerprints: list[Fingerprint]) -> list[Row]:
    # Nearly blank pictures pass for copies of each other, and a wrong merge would corrupt the labels.
    grey_sketches = stack_sketches(fingerprints)[:, : SKETCH_SIDE**2]
    has_detail = grey_sketches.std(axis=1) > _LEAST_CONTRAST
    contents = [fingerprint.content for fingerprint in fingerprints]
    pictures = np.where(has_detail, first_of_copies(fingerprints), contents)
    labels = [row.label for row in rows]
    people = link_subjects(labels, pictures.tolist())
    merges = {f"{label} into {person}" for label, person in zip(labels, people, strict=True) if label != person}
    if merges:
        listed = some_of(sorted(merges))
        warnings.warn(f"Identities that share a picture are one person. Merged {listed}.", stacklevel=4)
    return [replace(row, label=person) for row, person in zip(rows, people, strict=True)]


def _without_exact_copies(rows: list[Row], fingerprints: list[Fingerprint]) -> list[Row]:
    """A copy would be a free true positive within an identity."""
    originals: dict[str, Row] = {}
    copies = []
    for row, fingerprint in zip(rows, fingerprints, strict=True):
        if fingerprint.content in originals:
            copies.append(row.id)
        else:
            originals[fingerprint.content] = row
    if copies:
        warnings.warn(f"Left out {len(copies):,} exact copies of other images: {some_of(copies)}.", stacklevel=4)
    return list(originals.values())


def _split_identities(sizes: Counter[str], shares: dict[str, float], seed: int) -> dict[str, set[str]]:
    names = np.random.default_rng(seed).permutation(sorted(sizes)).tolist()
    counts = [max(2, round(share * len(names))) for share in shares.values()]
    if len(names) < sum(counts) + 2:
        found = "only one identity" if len(names) == 1 else f"{len(names)} identities"
        raise ValueError(
            f"Found {found}, but train, {', '.join(shares)} each need two for a negative pair. "
            "Add identities, or hold out smaller shares."
        )
    members = {"train": set(names[sum(counts) :])}
    start = 0
    for split, count in zip(shares, counts, strict=True):
        members[split] = set(names[start : start + count])
        start += count
    for split, own in members.items():
        if split != "calibration" and all(sizes[name] < 2 for name in own):
            raise ValueError(
                f"The {split} split has no positive pair: each of its {len(own)} identities has one image. "
                "Add more images per identity, or draw another split."
            )
    return members
