"""A trained model with its label order and thresholds."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..artifacts.manifest import Manifest, read_manifest
from ..artifacts.staging import RANKER_FILE, staged_export
from ..data.rows import some_of
from ..evidence.card import write_card_and_results
from ..evidence.guarantee import is_certified, state_guarantee
from ..evidence.results import Results, read_results
from ..metrics import Calibration
from .exported import Exported
from .scorer import BATCH_SIZE, score_all, score_each


class Prediction(TypedDict):
    """One input's result. With an `error` there are no scores; without a calibration, no flags and no grade."""

    id: str | int
    grade: int | None
    grade_label: str | None
    flags: list[bool] | None
    scores: list[float] | None
    certified: bool
    error: str | None


class Ranker(Exported):
    """Scores inputs at each cut between ordered classes, and flags those above the cut's threshold.

    Args:
        model: An image or sequence classifier from transformers. It runs on the device that it is on.
        processor: Its image processor or tokenizer. With None, `model` is any other `Scorer` of cuts.
        labels: The class names, lowest first.
        loss: The objective that trained it, which says how its outputs become cut scores.
        head: "per_cut" for a score per cut, "shared" for one score.
        calibration: The result of `calibrate`. It can be set later, and without it there are only scores.

    Example:
        >>> Ranker.from_pretrained("my-ranker").predict(["a.jpg", "b.jpg"])  # doctest: +SKIP
    """

    _MARKER = RANKER_FILE

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        labels: Sequence[str],
        loss: str = "cbamr",
        head: str = "per_cut",
        calibration: Calibration | None = None,
    ) -> None:
        self.labels = [str(label) for label in labels]
        if isinstance(labels, str) or len(set(self.labels)) < max(len(self.labels), 2):
            raise ValueError(f"labels must name two or more distinct classes, lowest first, but is {labels!r}.")
        if processor is None and hasattr(model, "prepare"):
            self.scorer = model
        else:
            from .torch_scorer import CutScorer

            self.scorer = CutScorer(model, processor, len(self.labels), loss, head)
        self.loss, self.head = loss, getattr(self.scorer, "head", head)
        self.calibration = calibration
        self._results = Results(self.labels, None)

    @property
    def results(self) -> Results:
        """The evidence that was loaded, as far as it is still true."""
        return self._results.with_calibration(self.calibration)

    @property
    def calibration(self) -> Calibration | None:
        return self._calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        if calibration is not None and len(calibration.thresholds) != len(self.labels) - 1:
            raise ValueError(
                f"The calibration has {len(calibration.thresholds)} thresholds, but {len(self.labels)} classes have "
                f"{len(self.labels) - 1} cuts. Calibrate on this ranker's scores."
            )
        self._calibration = calibration

    def __repr__(self) -> str:
        return f"<Ranker of {' < '.join(self.labels)}. {state_guarantee(self.calibration)}>"

    @classmethod
    def _load(cls, folder: Path, device: Any) -> "Ranker":
        from ..models.plain import load_saved

        stored = read_manifest(folder)
        model, processor = load_saved(folder, device)
        options = {"loss": stored.loss, "head": stored.head}
        ranker = cls(model, processor, labels=stored.labels, calibration=stored.calibration, **options)
        ranker._results = read_results(folder) or ranker._results
        return ranker

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint, ranker.json and a card. Evidence that was loaded is kept as far as it is still true."""
        with staged_ranker(self, Path(folder), self.results, overwrite=overwrite):
            pass

    def predict(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> list[Prediction]:
        """One result per input, in order.

        Args:
            inputs: Paths, PIL images or texts, singly or in any iterable; a folder of images; or a `Dataset` with an
                `image` or `text` column.
            batch_size: The number of inputs that the model sees at once.
            progress: Whether to show a bar on a terminal or in a notebook, after the first seconds.

        Returns:
            Dicts with `id`, `scores` and `flags` (one per cut), `grade` (the number of cuts passed before the first
            that is not), `grade_label`, `certified` and `error`. An unreadable input has only `id` and `error`.
        """
        return list(self._predictions(inputs, batch_size, progress, stacklevel=3))

    def stream(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> Iterator[Prediction]:
        """`predict` as an iterator, which holds two batches at a time however many inputs there are."""
        return self._predictions(inputs, batch_size, progress, stacklevel=2)

    def score(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> np.ndarray:
        """The cut scores of `inputs`, shape (N, cuts), for `calibrate` and the metrics. Unreadable inputs raise."""
        return score_all(self.scorer, inputs, batch_size, progress)

    def _predictions(self, inputs: Any, batch_size: int, progress: bool, stacklevel: int) -> Iterator[Prediction]:
        if not is_certified(self.calibration):
            warnings.warn(state_guarantee(self.calibration), stacklevel=stacklevel)
        failed, examples = 0, []
        for name, scores in score_each(self.scorer, inputs, batch_size, progress):
            prediction = self._prediction(name, scores)
            if prediction["error"]:
                failed += 1
                examples += [name] if failed <= 5 else []
            yield prediction
        if failed:
            warnings.warn(
                f"{failed:,} input(s) have an error instead of scores, among them {some_of(examples)}.",
                stacklevel=stacklevel,
            )

    def _prediction(self, name: str | int, scores: np.ndarray | ValueError) -> Prediction:
        result = Prediction(id=name, grade=None, grade_label=None, flags=None, scores=None, certified=False, error=None)
        if isinstance(scores, ValueError):
            result["error"] = str(scores)
            return result
        result["scores"] = scores.tolist()
        if self.calibration is not None:
            result["grade"] = grade = int(self.calibration.grades(scores[None])[0])
            result["grade_label"] = self.labels[grade]
            result["flags"] = self.calibration.flags(scores[None])[0].tolist()
            result["certified"] = is_certified(self.calibration)
        return result


@contextmanager
def staged_ranker(ranker: Ranker, folder: Path, results: Results, *, overwrite: bool) -> Iterator[Path]:
    """Export a ranker with its card and results, together with whatever is written into the yielded folder."""
    manifest = Manifest(ranker.labels, ranker.loss, ranker.head, ranker.scorer.modality, ranker.calibration)
    with staged_export(folder, RANKER_FILE, manifest.to_dict(), overwrite=overwrite) as staging:
        ranker.scorer.save(staging)
        write_card_and_results(staging, manifest, results)
        yield staging
