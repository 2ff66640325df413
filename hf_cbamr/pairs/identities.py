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
from ..data.rows import Row, some_of
from ..data.split_groups import link_subjects
from ..modalities.fingerprints import SKETCH_SIDE, first_of_copies, stack_sketches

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
    return archives[0] if len(archives) == 1 and not (path / "s1").is_dir() else path


def load_identities(
    source: str | os.PathLike[str],
    *,
    validation_size: float = 0.2,
    test_size: float = 0.3,
    calibration_size: float = 0.0,
    seed: int = 42,
    skip_unreadable: bool = False,
) -> DatasetDict:
    """Load a folder or archive with one folder of images per identity.

    The sizes are shares of the identities. "calibration" is there only when asked for, and comes out of train, so the
    other splits stay the same. The columns are `image`, `label` (the identity) and `id` (the relative path).
    """
    shares = {"test": test_size, "validation": validation_size}
    shares |= {"calibration": calibration_size} if calibration_size else {}
    if not (min(shares.values()) > 0 and sum(shares.values()) < 1):
        raise ValueError(f"The splits' sizes must be positive shares with a sum below 1, but are {shares}.")
    rows = _read_rows(Path(source), skip_unreadable)
    sizes = Counter(row.label for row in rows)
    members = _split_identities(sizes, shares, seed)
    features = Features({"image": Image(), "label": ClassLabel(names=sorted(sizes)), "id": Value("string")})
    numbers = {name: number for number, name in enumerate(sorted(sizes))}

    def build(names: set[str]) -> Dataset:
        own = [row for row in rows if row.label in names]
        columns = {"image": [r.input for r in own], "label": [numbers[r.label] for r in own], "id": [r.id for r in own]}
        return Dataset.from_dict(columns, features=features)

    return DatasetDict({split: build(names) for split, names in members.items()})


def _read_rows(path: Path, skip_unreadable: bool) -> list[Row]:
    if not path.exists():
        raise FileNotFoundError(f"There is nothing at {path}. Pass a folder with one folder of images per identity.")
    listing = Reader().read(path)
    if listing.modality != "image" or listing.stored_images is not None:
        raise ValueError(f"{path} holds no image files. Pass a folder with one folder of images per identity.")
    folders = {
        (row.label, row.id.rpartition("/")[0].split("/", 1)[-1] if row.split else row.id.rpartition("/")[0])
        for row in listing.rows
    }
    if len(folders) > len({label for label, _ in folders}) and all(
        name.startswith(f"{label}/") for label, name in folders
    ):
        raise ValueError(
            f"The images in {path} lie in subfolders, such as {min(folders)[1]}, so either level could be the "
            "identity. Give each identity one folder, with its images directly in it."
        )
    if any(row.split for row in listing.rows):
        warnings.warn(f"The splits in {path} are pooled and drawn again, by identity.", stacklevel=3)
    rows, fingerprints = check_rows(listing, skip_unreadable=skip_unreadable)
    # Nearly blank pictures pass for copies of each other, and a wrong merge would corrupt the labels.
    has_detail = stack_sketches(fingerprints)[:, : SKETCH_SIDE**2].std(axis=1) > _LEAST_CONTRAST
    pictures = np.where(has_detail, first_of_copies(fingerprints), [found.content for found in fingerprints])
    people = link_subjects([row.label for row in rows], pictures.tolist())
    if merged := sorted({f"{row.label} into {own}" for row, own in zip(rows, people, strict=True) if row.label != own}):
        warnings.warn(f"Identities that share a picture are one person. Merged {some_of(merged)}.", stacklevel=3)
    rows = [replace(row, label=person) for row, person in zip(rows, people, strict=True)]
    digests = [found.content for found in fingerprints]
    # A copy would be a free true positive within an identity.
    originals: dict[str, Row] = {}
    if copies := [row.id for row, key in zip(rows, digests, strict=True) if originals.setdefault(key, row) is not row]:
        warnings.warn(f"Left out {len(copies):,} exact copies of other images: {some_of(copies)}.", stacklevel=3)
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
    bounds = np.cumsum([0, *counts]).tolist()
    members = {"train": set(names[bounds[-1] :])}
    members |= {split: set(names[start:stop]) for split, start, stop in zip(shares, bounds, bounds[1:], strict=False)}
    for split, own in members.items():
        if split != "calibration" and all(sizes[name] < 2 for name in own):
            raise ValueError(
                f"The {split} split has no positive pair: each of its {len(own)} identities has one image. "
                "Add more images per identity, or draw another split."
            )
    return members
