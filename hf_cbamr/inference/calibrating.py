"""The one route from labelled rows to a ranker's thresholds, which keeps out the rows that the model has learnt."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.splits import read_column
from ..data.subjects import is_switched_off
from ..evidence.scored_rows import ScoredRows, count_repeats
from ..metrics.actions import labels_as_decided
from ..metrics.budget import Budget
from ..metrics.calibration import Calibration, for_float32, with_basis, with_margin
from ..metrics.drift import Reference
from ..metrics.orders import OtherScores
from ..metrics.read_outs import fit_guess_thresholds
from ..metrics.staircase import Staircase
from ..provenance.overlap import Overlap
from ..provenance.seen import KEPT_APART, LEARNT, SET_THRESHOLDS
from .exported import record_rows, seen_by
from .input_statistics import FLOORS, measures_of
from .ranker import Ranker
from .scorer import BATCH_SIZE, DEVICE_ROUNDING, ROUNDING_FACTOR, all_readable, score_all, score_each

if TYPE_CHECKING:
    from datasets import Dataset

_ROWS_TO_RESCORE = 16


def score_rows(ranker: Ranker, dataset: "Dataset", *, batch_size: int = BATCH_SIZE) -> ScoredRows:
    """The rows of a split from `load_data` with the scores that `predict` gives them."""
    if (names := getattr(dataset.features["label"], "names", ranker.labels)) != ranker.labels:
        raise ValueError(f"The data has the classes {names}, but the ranker has {ranker.labels}, in that order.")
    scored = list(all_readable(score_each(ranker.scorer, dataset, batch_size, True, with_statistics=True)))
    rows = ScoredRows.from_dataset(dataset, np.array([one.scores for one in scored]), ranker.labels)
    return (
        rows if scored[0].statistics is None else replace(rows, statistics=np.array([one.statistics for one in scored]))
    )


def as_decided(ranker: Ranker, rows: ScoredRows) -> ScoredRows:
    """The rows as they are, or their subjects if the ranker decides per subject."""
    return rows.per_subject(ranker.manifest.reverse) if ranker.manifest.decide_per == "subject" else rows


def read_by_windows(ranker: Ranker) -> None:
    """Let a new ranker of single texts read long ones to their end. One with thresholds stays as it is."""
    scorer: Any = ranker.scorer
    can_split = scorer.modality == "text" and getattr(ranker.processor, "is_fast", False) and not scorer.takes_pairs
    if can_split and ranker.calibration is None and not scorer.windows:
        seen, ranker.scorer = seen_by(ranker), copy.copy(scorer)
        vars(ranker.scorer)["windows"] = "lowest" if ranker.manifest.reverse else "highest"
        record_rows(ranker, seen)


def refuse_without_subjects(subjects: Sequence[str] | None, subject_column: str | None) -> None:
    if not subjects or is_switched_off(subject_column) or len(set(subjects)) == len(subjects):
        raise ValueError(
            "--decide_per subject needs subjects with several rows. Name their column with --subject_column."
        )


def calibrate_ranker(
    ranker: Ranker,
    dataset: "Dataset",
    budget: Budget,
    *,
    each: str | None = None,
    batch_size: int = BATCH_SIZE,
    quiet: bool = False,
    rows_are_new: bool = False,
    score: Callable[[Ranker, "Dataset"], ScoredRows] | None = None,
) -> ScoredRows:
    """Set the thresholds on the rows that are new to the model and not kept apart, and return these, scored.

    `score` is a quicker way to the scores of `score_rows`.
    """
    read_by_windows(ranker)
    overlap = Overlap.of(seen := seen_by(ranker), dataset)
    basis, is_new = overlap.basis(rows_are_new), rows_for_thresholds(overlap, budget, quiet=quiet)
    staircase = staircase_of(overlap, ranker.manifest.decide_per, ranker.manifest.reverse, len(ranker.labels))
    score = score or partial(score_rows, batch_size=batch_size)
    rows = score(ranker, dataset.select(np.flatnonzero(is_new)))
    rows = replace(rows, staircase=staircase and staircase.select(is_new))
    recurring = recurring_rows(overlap.found.names[:, 1], read_column(dataset, "label"), is_new)
    errors_only = score(ranker, dataset.select(recurring)) if len(recurring) else None
    learnt = np.flatnonzero(~is_new & overlap.among(seen.used_as(LEARNT)))
    # Rows that only chose the model come first, as they score like new ones. Digests shuffle each kind.
    learnt = learnt[np.lexsort((overlap.found.names[learnt, 1], overlap.among(seen.in_split("train"))[learnt]))]
    other_scores = _scores_on_demand(partial(score, ranker), dataset.select(learnt))
    give_thresholds(ranker, rows, budget, basis, each, errors_only, other_scores)
    record_calibration_rows(ranker, overlap, is_new)
    return rows


def record_calibration_rows(ranker: Ranker, overlap: Overlap, is_new: np.ndarray) -> None:
    """Note that these rows, and no others, have set the ranker's thresholds."""
    seen = overlap.seen
    is_setting = np.isin(overlap.seen_numbers, overlap.numbers[is_new])
    uses = np.where(is_setting, seen.uses | SET_THRESHOLDS, seen.uses & ~np.uint8(SET_THRESHOLDS))
    added = overlap.found[is_new & ~np.isin(overlap.found.names[:, 1], seen.names[:, 1])]
    record_rows(ranker, replace(seen, uses=uses) + replace(added, uses=added.uses | SET_THRESHOLDS))


def rows_for_thresholds(overlap: Overlap, budget: Budget, *, quiet: bool) -> np.ndarray:
    """Whether each row may set thresholds. Empirical ones may fall back on rows that only chose the model."""
    barred = overlap.seen.used_as(KEPT_APART | LEARNT) & (overlap.seen.positions_and_shares[0] == 0)
    if budget.confidence is None and overlap.among(barred).all():
        barred &= overlap.seen.in_split("train")
    return overlap.without(barred, quiet=quiet)


def staircase_of(overlap: Overlap, decide_per: str, reverse: bool, num_classes: int) -> Staircase | None:
    """It belongs with `rows_for_thresholds`, whose rows are no random sample without it."""
    labels = np.array(read_column(overlap.dataset, "label"))
    return overlap.staircase(labels_as_decided(labels, overlap.found.names[:, 2], decide_per, reverse), num_classes)


def give_thresholds(
    ranker: Ranker,
    rows: ScoredRows,
    budget: Budget,
    basis: str,
    each: str | None,
    errors_only: ScoredRows | None = None,
    other_scores: OtherScores | None = None,
) -> None:
    if basis == "cross-fitted":  # which certifies nothing, however many rows there are
        budget = replace(budget, if_short="allow")
    units, subject_rows = as_decided(ranker, rows), None
    if units is not rows:
        refuse_without_subjects(rows.subjects, ranker.manifest.subject_column)
        sizes = list(Counter(rows.subjects or ()).values())
        # A few subjects with unusual numbers of rows say little about others like them.
        subject_rows = [int(np.quantile(sizes, 0.01, method="lower")), int(np.quantile(sizes, 0.99, method="higher"))]
    ranker.manifest = replace(ranker.manifest, subject_rows=subject_rows)
    install_thresholds(ranker, units.calibrate(budget, each, errors_only, other_scores), rows, basis, each)
    sample = units.is_random_sample
    if (fitted := fit_guess_thresholds(units.labels[sample], units.cut_scores[sample])) is not None:
        ranker.manifest = replace(ranker.manifest, guess_thresholds=fitted)


def install_thresholds(
    ranker: Ranker, calibration: Calibration, rows: ScoredRows, basis: str, each: str | None = None
) -> None:
    """Give the ranker thresholds that `rows` have set, with a margin for rounding and a reference of inputs."""
    if ranker.scorer.modality == "scores":  # which no batch or device rounds
        calibration = for_float32(calibration) if _were_float32(rows.cut_scores) else calibration
    else:
        measured = 0 if basis == "cross-fitted" else _rounding(ranker, rows)  # whose scores came from other models
        least = DEVICE_ROUNDING * np.abs(rows.cut_scores).max(initial=1)
        calibration = with_margin(calibration, float(max(least, ROUNDING_FACTOR * measured)))
    ranker.calibration = with_basis(calibration, basis)
    groups = rows.groups[each] if each and calibration.each == "group" else None
    ranker.manifest = replace(
        ranker.manifest, group_column=each if groups else None, num_groups=len(set(groups)) if groups else None
    )
    if rows.statistics is not None:
        measures = measures_of(rows.statistics, rows.cut_scores, modality := ranker.scorer.modality)
        reference = Reference.of(rows.statistics, measures[rows.is_random_sample], FLOORS[modality])
        ranker.manifest = replace(ranker.manifest, reference=reference)


def _scores_on_demand(score: Callable[["Dataset"], ScoredRows], dataset: "Dataset") -> OtherScores:
    """Scores the first rows of the classes that are asked for, and none twice."""
    labels, known = read_column(dataset, "label"), dict[int, np.ndarray]()

    def scores_of(classes: range, most: int) -> np.ndarray:
        rows = [row for row, label in enumerate(labels) if label in classes][:most]
        if missing := [row for row in rows if row not in known]:
            known.update(zip(missing, score(dataset.select(missing)).cut_scores, strict=True))
        return np.array([known[row] for row in rows], ndmin=2)[: len(rows)]

    return scores_of


def recurring_rows(contents: np.ndarray, labels: list[int], is_new: np.ndarray) -> np.ndarray:
    """Rows to count as errors, though the model has learnt them: an input that recurs will also recur in service.

    It gets as many rows as it would have among the new ones.
    """
    keys = list(zip(contents.tolist(), labels, strict=True))
    sizes, share = Counter(keys), is_new.mean()
    wanted = np.array([sizes[key] * share if sizes[key] * share >= 2 else 0 for key in keys])
    return np.flatnonzero(~is_new & (count_repeats(keys) < wanted))


def _rounding(ranker: Ranker, rows: ScoredRows) -> float:
    """How far scores move when inputs go through the model alone, without a batch or padding, and on a CPU."""
    assert rows.inputs is not None
    sample = np.unique(np.linspace(0, len(rows.labels) - 1, _ROWS_TO_RESCORE).astype(int))
    scorer = getattr(ranker.scorer, "on_cpu", lambda: ranker.scorer)()
    alone = score_all(scorer, rows.inputs.select(sample), batch_size=1, progress=False)
    return float(np.abs(alone - rows.cut_scores[sample]).max())


def _were_float32(scores: np.ndarray) -> bool:
    """Whether the scores have no more digits than a float32 is written with."""
    sample = scores.ravel()[:: scores.size // 1000 + 1]
    with np.errstate(over="ignore"):
        return bool((sample.astype(np.float32).astype(str).astype(float) == sample).all())
