"""From an input's scores to its grade and its action, for single rows and for subjects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from ..artifacts.manifest import Manifest
from ..metrics.actions import ACTIONS, actions_of, goes_to_review
from ..metrics.calibration import Calibration, is_certified
from ..metrics.inputs import mirrored_scores
from ..metrics.read_outs import best_guesses
from ..scorers.scorer import Scored, Scorer


class Prediction(TypedDict):
    """One input's result. With an `error` there are no scores; without valid thresholds, no flags and no grade."""

    id: str | int
    grade: int | None
    grade_label: str | None
    flags: list[bool] | None
    scores: list[float] | None
    certified: bool
    error: str | None
    at_most: int | None
    at_most_label: str | None
    review: bool | None
    best_guess: int | None
    best_guess_label: str | None
    unusual: bool | None
    truncated: bool | None
    action: Literal["pass", "review", "flag"]
    rows: NotRequired[int]


_EMPTY = dict.fromkeys(name for name in Prediction.__annotations__ if name != "rows")
_MOST_PATTERNS = 4096


@dataclass(frozen=True)
class Decider:
    """Decides by a ranker's `calibration` as it is in service."""

    labels: list[str]
    manifest: Manifest
    calibration: Calibration | None
    _by_flags: dict[bytes, dict[str, Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def of_row(self, scored: Scored) -> Prediction:
        """A ranker that decides per subject makes no promise for a row alone."""
        return self._decide(scored, self._is_unusual(scored), is_covered=self.manifest.decide_per == "row")

    def of_subjects(self, rows: Iterable[tuple[Any, Scored]]) -> Iterator[Prediction]:
        """One result for each subject, in the order in which they first appear, by its highest scores."""
        subjects: dict[Any, tuple[Scored, bool | None, int]] = {}
        highest = np.minimum if self.manifest.reverse else np.maximum
        for subject, row in rows:
            so_far, is_unusual, count = subjects.get(subject, (row, None, 0))
            if isinstance(row.scores, ValueError):
                scores: Any = ValueError(f"{row.id}: {row.scores}")
            else:
                scores = so_far.scores if isinstance(so_far.scores, ValueError) else highest(so_far.scores, row.scores)
            joined = Scored(subject, scores, None, so_far.is_truncated or row.is_truncated)
            subjects[subject] = joined, is_unusual or self._is_unusual(row), count + 1
        for joined, is_unusual, count in subjects.values():
            yield self._decide(joined, is_unusual, self.covers_subject(count)) | {"rows": count}

    def covers_subject(self, rows: int) -> bool:
        """Whether the promise holds for a subject of so many rows. More give more false alarms, fewer more misses."""
        fewest, most = self.manifest.subject_rows or (1, 1)
        caps_misses = self.calibration is not None and (self.calibration.misses or self.manifest.reverse)
        return rows <= most and (rows >= fewest or not caps_misses)

    def _is_unusual(self, scored: Scored) -> bool | None:
        reference = self.manifest.reference
        return (
            None
            if not reference or scored.statistics is None
            else bool(reference.is_unusual(scored.statistics[None])[0])
        )

    def _decide(self, scored: Scored, is_unusual: bool | None, is_covered: bool) -> Prediction:
        result: Any = _EMPTY | {"id": scored.id, "certified": False, "action": "review"}
        if isinstance(scored.scores, ValueError):
            return result | {"error": str(scored.scores)}
        scores, is_ordinary = scored.scores[None], is_covered and not (is_unusual or scored.is_truncated)
        if (calibration := self.calibration) is not None:
            flags = calibration.flags(scores)
            cleared = calibration.misses.flags(mirrored_scores(scores)).tobytes() if calibration.misses else b""
            if not (graded := self._by_flags.get(key := flags.tobytes() + cleared)):
                graded = self._graded(calibration, scores)
                if len(self._by_flags) < _MOST_PATTERNS:  # few patterns are common, and NumPy is slow on single rows
                    self._by_flags[key] = graded
            result |= graded | {"flags": flags[0].tolist()}
            if not is_ordinary:
                result |= {"review": True, "certified": False, "action": "review"}
        result |= self._named(best_guess=best_guesses(scores, self.manifest.guess_thresholds))
        return result | {"scores": scored.scores.tolist(), "unusual": is_unusual, "truncated": scored.is_truncated}

    def _graded(self, calibration: Calibration, scores: np.ndarray) -> dict[str, Any]:
        """The part of a prediction that follows from an ordinary input's flags."""
        low, high = calibration.grade_bounds(scores)
        return self._named(grade=low, at_most=high) | {
            "review": bool(goes_to_review(calibration, low, high, self.manifest.reverse)[0]),
            "certified": is_certified(calibration),
            "action": ACTIONS[actions_of(calibration, low, high, self.manifest.reverse)[0]],
        }

    def _named(self, **classes: np.ndarray) -> dict[str, Any]:
        indices = {key: int(index) for key, [index] in classes.items()}
        return indices | {f"{key}_label": self.labels[index] for key, index in indices.items()}


def columns_of(labels: list[str], scorer: Scorer, manifest: Manifest) -> dict[str, type]:
    """The columns of a table of predictions, with their types."""
    is_text, cuts = scorer.modality == "text", range(len(labels) - 1)
    columns: dict[str, type] = {"id": str, **({"text": str} if is_text else {}), "grade": int, "grade_label": str}
    columns |= {f"flag_{cut}": bool for cut in cuts} | {f"cut_{cut}": float for cut in cuts}
    columns |= {"certified": bool, "error": str, "at_most": int, "at_most_label": str, "review": bool}
    columns |= {"best_guess": int, "best_guess_label": str, "unusual": bool} | ({"truncated": bool} if is_text else {})
    columns |= ({"text_pair": str} if getattr(scorer, "takes_pairs", False) else {}) | {"action": str}
    if manifest.decide_per == "subject":
        return {name: kind for name, kind in columns.items() if not name.startswith("text")} | {"rows": int}
    return columns


def flattened(prediction: Mapping[str, Any]) -> dict[str, Any]:
    flags = {f"flag_{cut}": flag for cut, flag in enumerate(prediction["flags"] or ())}
    return dict(prediction) | flags | {f"cut_{cut}": score for cut, score in enumerate(prediction["scores"] or ())}
