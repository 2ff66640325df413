"""Thresholds from releases 1 to 3 do not record what the user asked for. Tell it from what was stored beside them.

They decide as they always did. Only their next calibration, and a warning on loading, use what is found here.
"""

import math
import warnings
from dataclasses import replace

import numpy as np

from ..metrics.actions import withholds_passes
from ..metrics.budget import DEFAULT_FPR, Asked, as_rates, distinct_rates
from ..metrics.calibration import Calibration, cuts_in_use, is_certified, rates_of
from .guarantee import percent
from .results import Results

_RENEW = "Renew the thresholds with `hf-cbamr calibrate RANKER --dataset DATA --overwrite`."


def with_recovered_choices(results: Results, *, keeps_rates: bool, keeps_cuts: bool) -> Calibration | None:
    """A ranker's calibration with what the user asked for, and a warning where that had to be guessed.

    Args:
        results: The ranker's.
        keeps_rates: The new calibration takes the rates over, as the user names none.
        keeps_cuts: Likewise for the cuts.
    """
    calibration = results.calibration
    if calibration is None or calibration.asked is not None or calibration.fpr is None:
        return calibration
    asked = _recover_asked(results, calibration)
    if _training_command(results) is None and calibration.confidence is not None:
        if keeps_rates:
            _warn_of_guessed_rates(calibration, asked)
        if keeps_cuts:
            _warn_of_guessed_cuts(results, calibration)
    return replace(calibration, asked=asked)


def warn_of_unsafe_passes(results: Results, *, can_miss_blank_frames: bool) -> None:
    """For a ranker that is being loaded: say if it can give a certified pass that today's thresholds would not.

    Args:
        can_miss_blank_frames: It reads images, and has no reference of usual ones.
    """
    calibration = results.calibration
    if calibration is None or calibration.asked is not None or not is_certified(calibration):
        return
    if can_miss_blank_frames:
        warnings.warn(
            f"This ranker has no record of what usual inputs look like, so it can certify a blank frame as a pass. "
            f"{_RENEW}",
            stacklevel=3,
        )
    if calibration.fpr is None:
        return
    recovered = replace(calibration, asked=_recover_asked(results, calibration))
    if withholds_passes(recovered, results.reverse):
        names = _names_of(results, _lacked_rows(results, calibration))
        warnings.warn(
            f"The cut at {names} seems to be off for lack of rows, so this ranker can certify a case as a pass. Get "
            f"rows of every class. {_RENEW}",
            stacklevel=3,
        )


def _recover_asked(results: Results, calibration: Calibration) -> Asked:
    command = _training_command(results)
    is_named = not _are_fallbacks(calibration) if command is None else "--target_fpr" in command
    rates = rates_of(calibration).copy()
    rates[_lacked_rows(results, calibration)] = np.nanmin(rates)
    if not is_named:
        rates[~np.isnan(rates)] = DEFAULT_FPR
    return Asked(as_rates(rates), is_named)


def _training_command(results: Results) -> list[str] | None:
    """The words of the command that set these very thresholds, if that was `train`."""
    if results.run is None or results.outcome is None or results.recalibrated_on is not None:
        return None
    words = results.run.command.split()
    return words if words[:2] == ["hf-cbamr", "train"] else None


def _lacked_rows(results: Results, calibration: Calibration) -> np.ndarray:
    """Whether each cut is off although, as far as can be told, the user did not switch it off."""
    is_off = np.isnan(rates_of(calibration))
    command = _training_command(results)
    if command is not None:
        chose_cuts = "--cuts" in command or "--cut_weights" in command
        return np.zeros_like(is_off) if chose_cuts else is_off
    if results.ranking is None:
        return np.zeros_like(is_off)
    rows_just_below = np.array(results.ranking.class_rows[:-1])
    return is_off & (rows_just_below == 0)


def _are_fallbacks(calibration: Calibration) -> bool:
    """Whether the rates are the default, except for some that are as low as their cuts' few negatives allow."""
    rates = rates_of(calibration)
    has_risen = rates > DEFAULT_FPR
    if calibration.confidence is None or not has_risen.any() or (rates < DEFAULT_FPR).any():
        return False
    num_rates = len(rates)
    if calibration.misses is not None:
        num_rates += int(cuts_in_use(calibration.misses).sum())
    equal_share = (1 - calibration.confidence) / num_rates
    next_lower = np.array([_next_lower_round_rate(rate) for rate in rates[has_risen]])
    least_risks = (1 - next_lower) ** calibration.negatives[has_risen]
    return bool(calibration.certified[has_risen].all() and (least_risks > equal_share).all())


def _next_lower_round_rate(rate: float) -> float:
    """Fallbacks were rounded up to two digits."""
    just_below = rate * (1 - 1e-9)
    second_digit = 10 ** (math.floor(math.log10(just_below)) - 1)
    return rate - second_digit


def _warn_of_guessed_rates(calibration: Calibration, asked: Asked) -> None:
    rates = distinct_rates(calibration.fpr)
    if rates[-1] <= DEFAULT_FPR:
        return
    shown = ", ".join(map(percent, rates))
    if asked.is_named:
        choice = "It is kept. If it was only a fallback for lack of rows, name the rate that you want with --fpr."
    else:
        choice = (
            f"It is as low as its few rows allowed, so it is taken for a fallback, and the aim is "
            f"{percent(DEFAULT_FPR)} again. To keep it, name it with --fpr."
        )
    warnings.warn(f"The ranker does not record whether you chose its rate of {shown}. {choice}", stacklevel=4)


def _warn_of_guessed_cuts(results: Results, calibration: Calibration) -> None:
    comes_back = _lacked_rows(results, calibration)
    stays_off = ~cuts_in_use(calibration) & ~comes_back
    choices = [(comes_back, "It lacked rows, so it is wanted again"), (stays_off, "It stays off")]
    for is_meant, choice in choices:
        if is_meant.any():
            warnings.warn(
                f"The ranker does not record whether you switched off the cut at {_names_of(results, is_meant)}. "
                f"{choice}. Name the cuts that you want with --cuts.",
                stacklevel=4,
            )


def _names_of(results: Results, is_meant: np.ndarray) -> str:
    return ", ".join(repr(results.labels[cut + 1]) for cut in np.flatnonzero(is_meant).tolist())
