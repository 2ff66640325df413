"""Turn a listing of rows into a DatasetDict: rank the labels, check the inputs, draw the splits, report leaks."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features, Image, Value, concatenate_datasets

from .checks import check_rows
from .fingerprints import first_of_copies, patients_of
from .labels import rank_labels
from .placeholders import find_placeholders
from .rows import Listing, Row, some_of
from .splits import SPLITS, assign_splits, describe_rows, link_subjects, sample_rows
from .subjects import NO_SUBJECTS, is_switched_off

# From the classes, each row's rank and subject, the rows, and the splits that a share would give, to that share.
Planner = Callable[[list[str], list[int], list[str], Listing, Callable[[float], list[str]]], float]


def assemble(
    listing: Listing,
    *,
    labels: Sequence[object] | None = None,
    bins: Sequence[float] | None = None,
    seed: int = 42,
    calibration_size: float | Planner = 0.0,
    link_copies: bool = False,
    numbered: Sequence[str] = (),
    reverse: bool = False,
    skip_unreadable: bool = False,
    split: bool = True,
    keep_leaks: bool = False,
    subject_column: str | None = None,
    max_rows: int | None = None,
    before_reading: Callable[[str], None] | None = None,
) -> DatasetDict:
    """`numbered` are the classes that the numbers 0, 1, ... stand for, where the data has those in place of names.

    `keep_leaks` is for a caller that itself leaves out the held-out rows whose subjects train.
    `before_reading` gets the modality before any input is opened, to fail early.
    """
    if not listing.rows:
        raise ValueError("The data has no rows.")
    if bins is not None and labels is not None and reverse:
        # Only names that spell out their ranges tell, later, in which direction a ranker's classes run.
        raise ValueError("--reverse needs the classes of --bins under their own names. Leave out --labels.")
    names_of = {str(number): name for number, name in enumerate(numbered)}
    is_named = not any(map(str.isdigit, "".join(numbered)))
    if is_named and bins is None and all(row.label in names_of for row in listing.rows):
        listing = replace(listing, rows=[replace(row, label=names_of[row.label]) for row in listing.rows])
    if labels is None and bins is None:
        labels = listing.ordered_labels
    unknown = find_placeholders([row.label for row in listing.rows], labels, bins, skip=skip_unreadable)
    listing = replace(listing, rows=[row for row in listing.rows if row.label not in unknown])
    # Labels first: a mistake there should not wait for every image to be read.
    names, ranks = rank_labels(
        [row.label for row in listing.rows], labels=labels, bins=bins, declared=listing.declared_labels
    )
    rank_of = {row.label: rank for row, rank in zip(listing.rows, ranks, strict=True)}
    if max_rows is not None:
        kept = sample_rows(
            [(row.split, rank_of[row.label]) for row in listing.rows],
            [row.subject or row.id for row in listing.rows],
            max_rows,
            seed,
        )
        listing = replace(listing, rows=[listing.rows[row] for row in kept])
    if before_reading:
        before_reading(listing.modality)
    rows, fingerprints = check_rows(listing, skip_unreadable=skip_unreadable)
    digests = first_of_copies(fingerprints) if link_copies else [found.digest for found in fingerprints]
    ranks = [rank_of[row.label] for row in rows]
    subject_column = listing.subject_column or (NO_SUBJECTS if is_switched_off(subject_column) else None)
    patients = patients_of(fingerprints) if subject_column is None else [None] * len(rows)
    subjects = link_subjects([patient or row.subject for row, patient in zip(rows, patients, strict=True)], digests)
    _report_duplicates(rows, digests, ranks)

    given, ascending = [row.split for row in rows], ranks
    if reverse:
        names, ranks = names[::-1], [len(names) - 1 - rank for rank in ranks]

    def draw(size: float) -> list[str]:
        return assign_splits(ascending, subjects, given, seed=seed, calibration_size=size)

    if callable(calibration_size):
        calibration_size = calibration_size(names, ranks, subjects, replace(listing, rows=rows), draw)
    if split:
        assigned = draw(calibration_size) if keep_leaks else _without_leaks(rows, subjects, draw(calibration_size))
        wanted = [name for name in SPLITS if name != "calibration" or calibration_size or name in assigned]
    else:
        assigned, wanted = ["test"] * len(rows), ["test"]

    splits = DatasetDict()
    for name in wanted:
        members = [index for index, found in enumerate(assigned) if found == name]
        split_ranks = [ranks[index] for index in members]
        if split and (absent := sorted(set(range(len(names))) - set(split_ranks))):
            warnings.warn(
                f"The {name} split has no rows of {some_of(repr(names[rank]) for rank in absent)}. "
                "Add rows from more subjects, or merge rare classes (as in --labels none mild+severe).",
                stacklevel=3,
            )
        splits[name] = _to_dataset(
            listing, names, [rows[i] for i in members], split_ranks, [subjects[i] for i in members]
        )
        splits[name].info.description = describe_rows(reverse, subject_column)
    return splits


def _to_dataset(listing: Listing, names: list[str], rows: list[Row], ranks: list[int], subjects: list[str]) -> Dataset:
    inputs = [row.input for row in rows]
    has_pairs = listing.modality == "text" and any(row.text_pair for row in listing.rows)
    columns: dict[str, Sequence[object]] = {
        listing.modality: inputs if listing.modality == "text" else [{"path": path} for path in inputs],
        **({"text_pair": [row.text_pair or "" for row in rows]} if has_pairs else {}),
        "label": ranks,
        "id": [row.id for row in rows],
        "subject": subjects,
        **{name: [row.groups[index] for row in rows] for index, name in enumerate(listing.group_names)},
    }
    special = {"image": Image(), "label": ClassLabel(names=names)}
    stored = listing.stored_images
    if stored is not None:
        # Annotate every stored image and then select: joining a selection would copy the images' bytes.
        places = {position: place for place, position in enumerate(inputs)}
        order = [places.get(position) for position in range(len(stored))]
        del columns["image"]
        columns = {name: [None if i is None else cells[i] for i in order] for name, cells in columns.items()}
    features = Features({name: special.get(name, Value("string")) for name in columns})
    dataset = Dataset(pa.table(columns, schema=features.arrow_schema), info=DatasetInfo(features=features))
    if stored is None:
        return dataset
    return concatenate_datasets([stored.cast_column("image", Image()), dataset], axis=1).select(inputs)


def _indices_sharing(keys: Sequence[str]) -> list[list[int]]:
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return [group for group in indices.values() if len(group) > 1]


def _report_duplicates(rows: list[Row], digests: list[str], ranks: list[int]) -> None:
    if groups := _indices_sharing(digests):
        conflicts = [group for group in groups if len({ranks[index] for index in group}) > 1]
        example = some_of(rows[index].id for index in (conflicts or groups)[0])
        warnings.warn(
            f"{sum(map(len, groups)):,} rows fall in {len(groups):,} groups of identical inputs, {len(conflicts):,} of "
            f"them with conflicting labels (for example {example}). All are kept, and a split that is drawn "
            "keeps each group together.",
            stacklevel=4,
        )


def _without_leaks(rows: list[Row], subjects: list[str], assigned: list[str]) -> list[str]:
    """Each row's split, or "" if given splits share its subject. The earliest split, train before all, keeps it."""
    first = dict(sorted(zip(subjects, assigned, strict=True), key=lambda pair: -SPLITS.index(pair[1])))
    kept = [split if first[subject] == split else "" for subject, split in zip(subjects, assigned, strict=True)]
    if leaked := [f"{row.id} in {split}" for row, split, own in zip(rows, assigned, kept, strict=True) if not own]:
        if emptied := set(assigned) - set(kept):
            raise ValueError(
                f"The given splits leak: every subject of {' and '.join(sorted(emptied))} is also in an earlier split. "
                "Pool the rows, to have them split by subject."
            )
        warnings.warn(
            f"The given splits leak: {len(leaked):,} held-out rows share a subject or an input with an earlier split, "
            f"and were left out: {some_of(leaked)}.",
            stacklevel=4,
        )
    return kept
