"""One round of certifying a ranker from the top of a pool: ask for more labels, or set the thresholds."""

import math
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..artifacts.staging import REPORT_FILE
from ..data.files import is_clutter
from ..data.label_sheet import SHEET_FILE
from ..data.labels import named_by_numbers, rank_labels
from ..data.options import DataOptions
from ..data.placeholders import find_placeholders
from ..data.rows import SKIP
from ..evidence.guarantee import percent
from ..evidence.results import Results, TopLabels
from ..metrics.budget import Budget, per_cut
from ..metrics.from_the_top import NOT_ASKED, SAMPLE_SIZE, SKIPPED, PoolBudget, descend, merge_wanted
from ..modalities.texts import fold
from ..ranker.calibrating import attach_calibration
from ..ranker.exported import record_rows
from ..ranker.ranker import Ranker, staged_ranker
from ..report.page import write_report
from .draws import Draws
from .pool import Pool, identity_of
from .session import Session
from .state import State

RANKER_FOLDER = "ranker"
_DEFAULT_CONFIDENCE = 0.95


class Progress(NamedTuple):
    """The labels that are likely still needed after the open ones, or else the certified ranker's `results`."""

    session: Session
    likely_needed: int | None = None
    results: Results | None = None


def certify_from_pool(
    ranker: Ranker,
    pool: Pool,
    budget: Budget,
    data: DataOptions,
    folder: Path,
    *,
    max_labels: float,
    rows_are_new: bool,
    batch_size: int,
) -> Progress:
    """Take in the labels that were typed. Then add a round of rows to the session, or write the certified ranker."""
    rates = per_cut(budget.fpr, len(ranker.labels) - 1)
    confidence = budget.confidence or _DEFAULT_CONFIDENCE
    wanted = State(
        pool=pool.digest,
        model=identity_of(ranker),
        rates=[None if math.isnan(rate) else rate for rate in rates.tolist()],
        confidence=confidence,
        sample_size=int(min(SAMPLE_SIZE, max_labels / 2)),
    )
    session = Session(folder, pool, wanted, data.encoding, partial(_ranks_by_label, ranker=ranker, data=data))
    state = session.state
    labels = _typed_ranks(session, ranker, data)
    usable = pool.usable_for(ranker, rows_are_new, batch_size)
    draws = Draws.of(pool, usable, state.sample_size)

    # The first round is a random sample, which bounds the share of negatives.
    if not state.rounds:
        all_negative = np.zeros(state.sample_size, dtype=np.int64)
        _refuse_small_pool(PoolBudget.of_sample(rates, confidence, all_negative), draws.available, ranker.labels)
        session.ask(draws.sample.tolist())
    if session.is_unfinished:  # A first round is finished at once if its labels were copied from another selection.
        return Progress(session)
    asked = np.array([pool.row_of[name] for name in state.asked])
    was_asked = np.isin(pool.inputs, pool.inputs[asked])
    labels[was_asked & (labels == NOT_ASKED)] = SKIPPED
    labels_left = max(0, max_labels - len(asked))

    # The sample decides how much of the pool is used, and how many errors each cut may make in it.
    allowed = PoolBudget.of_sample(rates, confidence, draws.labels_of_sample(labels))
    sample_scores = pool.score(ranker, draws.sample, batch_size).cut_scores
    if state.pool_size:  # Fewer subjects may count than when it was chosen, if the ranker's record has grown.
        state.pool_size = min(state.pool_size, draws.available)
    _refuse_small_pool(allowed, state.pool_size or draws.available, ranker.labels)
    share = allowed.share_above_thresholds(sample_scores, labels[draws.sample])
    if state.pool_size is None:
        state.pool_size = allowed.choose_pool_size(draws.available, share * draws.rows_per_subject, labels_left)
    members = draws.members(state.pool_size)

    # Each cut descends from its highest score, until it has met those errors.
    scored = pool.score(ranker, members, batch_size)
    descents = []
    for cut, errors in zip(allowed.cuts.tolist(), allowed.errors(state.pool_size).tolist(), strict=True):
        depth = share * len(members) + errors + 1
        descents.append(descend(scored.cut_scores[:, cut], labels[members], pool.places[members], cut, errors, depth))
    further = pool.distinct(members[merge_wanted(descents)])
    if len(further) and labels_left:
        count = int(min(labels_left, len(further)))
        session.ask(further[:count].tolist())
        likely_needed = max(len(further), *(descent.likely_needed for descent in descents))
        return Progress(session, int(min(labels_left, likely_needed)) - count)

    earlier_results = ranker.results
    calibration = allowed.calibration(state.pool_size, [descent.threshold for descent in descents])
    # A rate over subjects also holds for one row of each, and thresholds that borrow nothing suit either grading.
    calibration = replace(calibration, rate_per=budget.rate_per, grading=budget.grading)
    attach_calibration(ranker, calibration, scored, usable.basis if usable else "assumed")
    if usable:
        used_rows = np.concatenate([draws.sample, members])
        is_used = np.isin(pool.places, pool.places[used_rows])
        record_rows(ranker, usable.record_after_calibration(is_used & usable.is_new))
    counts = _count_flags(ranker, scored.cut_scores, labels[members])
    skipped = int(np.sum(labels[asked] == SKIPPED))
    is_capped = len(further) > 0
    top = TopLabels(len(members), len(draws.sample), len(asked), skipped, is_capped, *counts)
    # Labels from the top measure no ranking, and the earlier one is of other rows.
    results = replace(earlier_results.with_calibration(ranker.calibration), ranking=None, top_labels=top, ranker=ranker)
    _write_ranker(session, ranker, results, title=f"Certified on {Path(data.name).name}")
    return Progress(session, results=results)


def classes_as_typed(ranker: Ranker) -> list[str]:
    """The classes in the user's order, which a reversed ranker has turned round."""
    return ranker.labels[::-1] if ranker.manifest.reverse else ranker.labels


def _write_ranker(session: Session, ranker: Ranker, results: Results, title: str) -> None:
    """The state claims the ranker's folder first, so that a run which stops halfway may write there again."""
    folder = session.folder / RANKER_FOLDER
    if not session.state.is_certified:
        if folder.is_dir() and not all(is_clutter(path.name) for path in folder.iterdir()):
            raise FileExistsError(f"{folder} is not known to be this selection's. Move it away, and run this again.")
        session.state.is_certified = True
        session.state.save(session.folder)
    with staged_ranker(ranker, folder, results, overwrite=True) as staging:
        write_report(staging / REPORT_FILE, results, None, title=title)


def _typed_ranks(session: Session, ranker: Ranker, data: DataOptions) -> np.ndarray:
    """Each row's class, from what was typed for it or for an identical input. Of several, the lowest counts."""
    pool = session.pool
    typed = session.labels
    try:
        rank_of = _ranks_by_label(list(typed.values()), ranker, data)
    except ValueError as error:
        # The labels were stored without this check, by a run with other classes. Show them where they can be changed.
        session.store.write_sheet()
        raise ValueError(f"In {session.folder / SHEET_FILE}: {error}") from None
    unlabelled = len(ranker.labels)  # above every class
    of_input = np.full(len(pool.ids), unlabelled)
    for row, label in typed.items():
        number = pool.inputs[row]
        of_input[number] = min(of_input[number], rank_of[label])
    of_input[of_input == unlabelled] = NOT_ASKED
    return of_input[pool.inputs]


def _ranks_by_label(labels: list[str], ranker: Ranker, data: DataOptions) -> dict[str, int]:
    """The rank of each typed label, or `SKIPPED`. It raises if one is no class of the ranker."""
    classes = classes_as_typed(ranker)
    with warnings.catch_warnings(action="ignore"):
        skips = find_placeholders(labels, classes, data.bins, skip=True)
    if SKIP not in map(fold, classes):
        skips |= {label for label in labels if fold(label) == SKIP}
    known = sorted(set(labels) - skips)
    named = named_by_numbers(known, classes if data.bins is None else ())
    _, ranks = rank_labels(named, labels=classes, bins=data.bins)
    if ranker.manifest.reverse:
        ranks = [len(classes) - 1 - rank for rank in ranks]
    return dict(zip(known, ranks, strict=True)) | dict.fromkeys(skips, SKIPPED)


def _refuse_small_pool(allowed: PoolBudget, size: int, labels: list[str]) -> None:
    without_negatives = allowed.cuts[allowed.least_shares == 0].tolist()
    if without_negatives:
        cut = without_negatives[0]
        raise ValueError(
            f'None of the {allowed.sample_size} random rows is labelled below "{labels[cut + 1]}", so that cut cannot '
            "be certified from the top. Leave it out with --cuts, in another --output_dir, or calibrate on random rows."
        )
    if allowed.errors(size).min() < 0:
        raise ValueError(
            f"The pool is too small for {percent(np.nanmin(allowed.rates))}: beside the random sample, it has {size:,} "
            f"new subjects, and needs at least {allowed.pool_size_for(0):,}. Copies of an input count once here. Add "
            "unlabelled rows, or name a higher --fpr."
        )


def _count_flags(ranker: Ranker, scores: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """For each cut: the rows that it flags, the right and the wrong ones, and those that a lower cut stops."""
    assert ranker.calibration
    flags = ranker.calibration.flags(scores)
    cuts = np.arange(scores.shape[1])
    is_right = labels[:, None] > cuts
    is_wrong = (labels[:, None] >= 0) & ~is_right
    is_stopped = ranker.calibration.grades(scores)[:, None] <= cuts
    return [counted.sum(axis=0).tolist() for counted in (flags, flags & is_right, flags & is_wrong, flags & is_stopped)]
