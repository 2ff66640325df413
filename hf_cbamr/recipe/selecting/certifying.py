"""One round of certifying a ranker from the top of a pool: ask for more labels, or set the thresholds."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...artifacts.staging import REPORT_FILE
from ...data.label_sheet import SHEET_FILE
from ...data.labels import fold, named_by_numbers, rank_labels
from ...data.options import DataOptions
from ...data.placeholders import find_placeholders
from ...data.rows import SKIP
from ...evidence.guarantee import percent
from ...evidence.page import write_report
from ...evidence.results import Results, TopLabels
from ...inference.calibrating import install_thresholds, record_calibration_rows, recurring_rows
from ...inference.ranker import Ranker, staged_ranker
from ...metrics.budget import Budget, per_cut
from ...metrics.from_the_top import NOT_ASKED, SAMPLE_SIZE, SKIPPED, PoolBudget, descend, merge_wanted
from ...provenance.seen import KEPT_APART, LEARNT
from .pool import Pool, identity_of
from .state import Session, State

RANKER_FOLDER = "ranker"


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
    rates, confidence = per_cut(budget.fpr, len(ranker.labels) - 1), budget.confidence or 0.95
    stored_rates = [None if math.isnan(rate) else rate for rate in rates.tolist()]
    wanted = State(pool.digest, identity_of(ranker), stored_rates, confidence, int(min(SAMPLE_SIZE, max_labels / 2)))
    state = (session := Session(folder, pool, wanted, data.encoding)).state
    labels = _typed_ranks(session, ranker, data)

    overlap, basis = pool.compare_with(ranker, rows_are_new)
    is_new = overlap.without(overlap.seen.used_as(KEPT_APART | LEARNT)) if overlap else np.ones(len(labels), dtype=bool)
    new_rows = pool.order[is_new[pool.order]]
    starts = np.unique(pool.places[new_rows], return_index=True)[1]
    sample, starts = new_rows[starts[: state.sample_size]], np.append(starts[state.sample_size :], len(new_rows))

    if len(state.rounds) and _is_unfinished(session):
        return Progress(session)
    if not state.rounds:
        everyone = np.zeros(state.sample_size, dtype=np.int64)
        _refuse_small_pool(PoolBudget.of_sample(rates, confidence, everyone), len(starts) - 1, ranker.labels)
        session.ask(sample.tolist())
        if _is_unfinished(session):  # unless the labels were copied from another selection
            return Progress(session)
    asked = np.array([pool.row_of[name] for name in state.asked])
    labels[np.isin(pool.inputs, pool.inputs[asked]) & (labels == NOT_ASKED)] = SKIPPED

    allowed = PoolBudget.of_sample(rates, confidence, labels[sample])
    _refuse_small_pool(allowed, state.pool_size or len(starts) - 1, ranker.labels)
    share = allowed.share_above_thresholds(pool.score(ranker, sample, batch_size).cut_scores, labels[sample])
    labels_left = max(0, max_labels - len(asked))
    rows_per_subject = len(new_rows) / (len(starts) - 1 + state.sample_size)
    size = state.pool_size or allowed.choose_pool_size(len(starts) - 1, share * rows_per_subject, labels_left)
    state.pool_size, members = size, new_rows[starts[0] : starts[size]]

    is_member = np.isin(np.arange(len(labels)), members)
    recurring = recurring_rows(pool.inputs, [0] * len(labels), is_member) if overlap else members[:0]
    scored = pool.score(ranker, rows := np.concatenate([members, recurring]), batch_size)
    events = np.concatenate([pool.events[members], len(labels) + np.arange(len(recurring))])
    descents = [
        descend(scored.cut_scores[:, cut], labels[rows], events, cut, errors, share * len(members) + errors + 1)
        for cut, errors in zip(allowed.cuts.tolist(), allowed.errors(size).tolist(), strict=True)
    ]
    further = rows[merge_wanted(descents)]
    further = further[np.sort(np.unique(pool.inputs[further], return_index=True)[1])]
    if len(further) and labels_left:
        session.ask(further[: int(min(labels_left, len(further)))].tolist())
        likely = min(labels_left, max(len(further), *(one.likely_needed for one in descents)))
        return Progress(session, int(likely) - len(state.rounds[-1]))

    known = ranker.results
    if known.calibration and (known.calibration.misses or known.calibration.each):
        warnings.warn(
            "The ranker's cap on misses, or its rate for each group or class, needs a random sample. The new ranker "
            "caps only the false positives of all inputs together.",
            stacklevel=3,
        )
    install_thresholds(ranker, allowed.calibration(size, [one.threshold for one in descents]), scored, basis)
    if overlap:
        record_calibration_rows(ranker, overlap, is_member | np.isin(pool.places, pool.places[sample]))
    counts = _count_flags(ranker, scored.cut_scores[: len(members)], labels[members])
    skipped = int(np.sum(labels[asked] == SKIPPED))
    top = TopLabels(len(members), state.sample_size, len(asked), skipped, len(further) > 0, *counts)
    results = replace(known.with_calibration(ranker.calibration), top_labels=top, ranker=ranker)
    with staged_ranker(ranker, folder / RANKER_FOLDER, results, overwrite=state.is_certified) as staging:
        write_report(staging / REPORT_FILE, results, None, title=f"Certified on {Path(data.name).name}")
    state.is_certified = True
    return Progress(session, results=results)


def _typed_ranks(session: Session, ranker: Ranker, data: DataOptions) -> np.ndarray:
    """Each row's class, from what was typed for it or for an identical input. Of several, the lowest counts."""
    pool, typed, is_reversed = session.pool, session.state.labels, ranker.manifest.reverse
    classes = ranker.labels[:: -1 if is_reversed else 1]
    with warnings.catch_warnings(action="ignore"):
        skips = find_placeholders(list(typed.values()), classes, data.bins, skip=True)
    skips |= {value for value in typed.values() if fold(value) == SKIP and SKIP not in map(fold, classes)}
    known = sorted(set(typed.values()) - skips)
    try:
        named = named_by_numbers(known, classes if data.bins is None else ())
        ranks = dict(zip(known, rank_labels(named, labels=classes, bins=data.bins)[1], strict=True))
    except ValueError as error:
        raise ValueError(f"In {session.folder / SHEET_FILE}: {error} Nothing was changed.") from None
    of_input = np.full(len(pool.ids), len(classes))
    for name, value in typed.items():
        rank = SKIPPED if value in skips else len(classes) - 1 - ranks[value] if is_reversed else ranks[value]
        number = pool.inputs[pool.row_of[name]]
        of_input[number] = min(of_input[number], rank)
    return np.where(of_input == len(classes), NOT_ASKED, of_input)[pool.inputs]


def _is_unfinished(session: Session) -> bool:
    """A few empty cells are skipped rows. If most of the last round is empty, its labeller is still at work."""
    last = session.state.rounds[-1]
    return sum(name not in session.state.labels for name in last) > len(last) / 2


def _refuse_small_pool(allowed: PoolBudget, size: int, labels: list[str]) -> None:
    for cut in allowed.cuts[allowed.least_shares == 0].tolist():
        raise ValueError(
            f'None of the {allowed.sample_size} random rows is labelled below "{labels[cut + 1]}", so that cut cannot '
            "be certified from the top. Leave it out with --cuts, in another --output_dir, or calibrate on random rows."
        )
    if allowed.errors(size).min() < 0:
        raise ValueError(
            f"The pool is too small for {percent(np.nanmin(allowed.rates))}: beside the random sample, it has {size:,} "
            f"new subjects, and needs at least {allowed.pool_size_for(0):,}. Add unlabelled rows, or name a higher "
            "--fpr."
        )


def _count_flags(ranker: Ranker, scores: np.ndarray, labels: np.ndarray) -> list[list[int]]:
    """For each cut: the rows that it flags, the right and the wrong ones, and those that a lower cut stops."""
    assert ranker.calibration
    flags, cuts = ranker.calibration.flags(scores), np.arange(scores.shape[1])
    is_right, is_stopped = labels[:, None] > cuts, ranker.calibration.grades(scores)[:, None] <= cuts
    kinds = (True, is_right, (labels[:, None] >= 0) & ~is_right, is_stopped)
    return [(flags & kind).sum(axis=0).tolist() for kind in kinds]
