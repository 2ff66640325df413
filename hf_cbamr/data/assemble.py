"""From a listing to splits: rank the labels, check the inputs, link copies, draw the splits and report leaks."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features, Image, Value, concatenate_datasets

from .checks import check_rows
from .fingerprints import first_of_copies, patients_of
from .labels import named_by_numbers, rank_labels
from .placeholders import find_placeholders
from .rows import Listing, Row, some_of
from .splits import (
    CHOSEN,
    NEGATIVES,
    RECORDED_SPLITS,
    SPLITS,
    assign_splits,
    describe_rows,
    link_subjects,
    positions_in_strata,
    sample_rows,
)
from .subjects import NO_SUBJECTS, is_switched_off

if TYPE_CHECKING:
    from .options import DataOptions


@dataclass(frozen=True)
class LabelledRows:
    """Readable rows, each with its unit of independence and its rank among `names`, in the ranker's direction."""

    listing: Listing
    names: list[str]
    ranks: list[int]
    subjects: list[str]
    reverse: bool = False
    seed: int = 42

    def assign(self, calibration_size: float, validates: bool = True) -> list[str]:
        """Each row's split. It does not depend on the direction."""
        given, how = [row.split for row in self.listing.rows], {"seed": self.seed, "validates": validates}
        return assign_splits(self._ascending, self.subjects, given, calibration_size=calibration_size, **how)  # type: ignore[arg-type]

    def hold_out_more(
        self, assigned: list[str], shares: Sequence[float], labels: np.ndarray
    ) -> tuple[list[str], dict[str, tuple[float, float]]]:
        """Move training subjects to `NEGATIVES`, up to the share of their lowest class among `labels`.

        Returns:
            Each row's split, and the position and the share of each subject that was free to be drawn.
        """
        rows = self.listing.rows
        free = [row for row in range(len(rows)) if rows[row].split in (None, "train")]
        if len(set(shares)) < 2:
            return assigned, {}
        ranks, subjects = np.take(self._ascending, free).tolist(), [self.subjects[row] for row in free]
        positions = positions_in_strata(ranks, subjects, [assigned[row] == "train" for row in free], self.seed)
        lowest = dict(sorted(zip(subjects, labels[free].tolist(), strict=True), key=lambda pair: -pair[1]))
        places, moved = {}, list(assigned)
        for row, subject in zip(free, subjects, strict=True):
            position, share = round(shares[-1] + positions.get(subject, 1), 9), shares[lowest[subject]]
            moved[row] = NEGATIVES if position < share else assigned[row]
            places[subject] = position * (position < share), share
        return moved, places

    @property
    def _ascending(self) -> list[int]:
        return [len(self.names) - 1 - rank for rank in self.ranks] if self.reverse else self.ranks

    def draw_splits(self, calibration_size: float) -> DatasetDict:
        """A split for each name. Held-out rows that share a subject with an earlier split are left out."""
        assigned = _without_leaks(self.listing.rows, self.subjects, self.assign(calibration_size))
        return self.as_splits(assigned, {"validation", *["calibration"] * bool(calibration_size)})

    def as_splits(self, assigned: list[str], expected: Collection[str]) -> DatasetDict:
        """Train, test and the `expected` splits are there even if they are empty."""
        splits = DatasetDict()
        for name in (name for name in RECORDED_SPLITS if name in {"train", "test", *expected, *assigned}):
            splits[name] = self._select(members := [row for row, split in enumerate(assigned) if split == name])
            absent = sorted(set(range(len(self.names))) - {self.ranks[row] for row in members})
            if absent and name != NEGATIVES:
                warnings.warn(
                    f"The {name} split has no rows of {some_of(repr(self.names[rank]) for rank in absent)}. "
                    "Add rows from more subjects, or merge rare classes (as in --labels none mild+severe).",
                    stacklevel=3,
                )
        return splits

    def as_one_split(self) -> DatasetDict:
        return DatasetDict(test=self._select(range(len(self.ranks))))

    def _select(self, members: Sequence[int]) -> Dataset:
        rows, ranks, subjects = ([one[i] for i in members] for one in (self.listing.rows, self.ranks, self.subjects))
        dataset = _to_dataset(self.listing, self.names, rows, ranks, subjects)  # type: ignore[arg-type]
        vars(dataset.info).update(
            self.listing.info, description=describe_rows(self.reverse, self.listing.subject_column)
        )
        return dataset


def label_rows(
    listing: Listing,
    options: "DataOptions",
    *,
    link_copies: bool = True,
    numbered: Sequence[str] = (),
    max_rows: int | None = None,
    random_only: bool = False,
    before_reading: Callable[[str], None] | None = None,
) -> LabelledRows:
    """Rank a listing's labels, check its inputs, and link the rows that are not independent.

    Args:
        numbered: The classes that the numbers 0, 1, ... stand for, where the data has those in place of names.
        random_only: Leave out the rows that `select` has chosen for training.
        before_reading: Gets the modality before any input is opened, to fail early.
    """
    labels, bins = options.labels, options.bins
    if not listing.rows:
        raise ValueError("The data has no rows.")
    listing = _without(listing, "have no label", lambda row: not row.label)
    if random_only:
        listing = _without(listing, "were chosen by a model, and are no random sample", lambda row: row.split == CHOSEN)
    if bins is not None and labels is not None and options.reverse:
        # Only names that spell out their ranges tell, later, in which direction a ranker's classes run.
        raise ValueError("--reverse needs the classes of --bins under their own names. Leave out --labels.")
    labels = listing.ordered_labels if labels is None and bins is None else labels
    values = named_by_numbers([row.label for row in listing.rows], numbered if bins is None else ())
    unknown = find_placeholders(values, labels, bins, skip=options.skip_unreadable)
    # Labels first: a mistake there should not wait for every image to be read.
    known = {row.label: value for row, value in zip(listing.rows, values, strict=True) if value not in unknown}
    rows = [row for row in listing.rows if row.label in known]
    names, ranks = rank_labels(
        [known[r.label] for r in rows], labels=labels, bins=bins, declared=listing.declared_labels
    )
    rank_of = {row.label: rank for row, rank in zip(rows, ranks, strict=True)}
    if max_rows is not None:
        strata = [(row.split, rank_of[row.label]) for row in rows]
        rows = [rows[i] for i in sample_rows(strata, [r.subject or r.id for r in rows], max_rows, options.split_seed)]
    if before_reading:
        before_reading(listing.modality)
    rows, fingerprints = check_rows(replace(listing, rows=rows), skip_unreadable=options.skip_unreadable)

    digests = first_of_copies(fingerprints) if link_copies else [found.digest for found in fingerprints]
    ranks = [len(names) - 1 - rank_of[row.label] if options.reverse else rank_of[row.label] for row in rows]
    column = listing.subject_column or (NO_SUBJECTS if is_switched_off(options.subject_column) else None)
    patients = patients_of(fingerprints) if column is None else [None] * len(rows)
    subjects = link_subjects([patient or row.subject for row, patient in zip(rows, patients, strict=True)], digests)
    _report_duplicates(rows, digests, ranks)
    listing, names = replace(listing, rows=rows, subject_column=column), names[:: -1 if options.reverse else 1]
    return LabelledRows(listing, names, ranks, subjects, options.reverse, options.split_seed)


def _without(listing: Listing, reason: str, is_left_out: Callable[[Row], bool]) -> Listing:
    if not (kept := [row for row in listing.rows if not is_left_out(row)]):
        raise ValueError(f"All {len(listing.rows):,} rows {reason}.")
    if len(kept) < len(listing.rows):
        warnings.warn(f"Left out {len(listing.rows) - len(kept):,} rows that {reason}.", stacklevel=3)
    return replace(listing, rows=kept)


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
