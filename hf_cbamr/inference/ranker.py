"""A trained model with its label order and thresholds."""

import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..artifacts.manifest import Manifest, read_manifest
from ..artifacts.staging import RANKER_FILE, SPLIT_LIST_FILE, read_marker
from ..data.rows import some_of
from ..evidence.guarantee import state_guarantee
from ..evidence.results import Results, read_results
from ..evidence.shortfalls import stale_grades_advice
from ..metrics.calibration import Calibration, is_certified, undecided
from ..metrics.read_outs import best_guesses
from .column_scorer import ColumnScorer
from .exported import Exported, adopt_results, in_service, staged
from .onnx_scorer import ONNX_FILE, OnnxScorer
from .scorer import BATCH_SIZE, score_all, score_each
from .table_folder import holds_table_ranker, read_table_ranker, staged_table_ranker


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


class Ranker(Exported):
    """Scores inputs at each cut between ordered classes, and flags those above the cut's threshold.

    Args:
        model: A classifier from transformers, a timm model, which is copied, or any other `Scorer` of cuts. It runs on
            the device that it is on.
        processor: Its image processor or tokenizer. A timm model takes its own data config, or the one that you pass.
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
        processor: Any = None,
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
            scorer = model
        else:
            from ..losses import output_names
            from ..models.plain import as_transformers_model
            from .torch_scorer import CutScorer

            model, processor = as_transformers_model(model, processor, output_names(loss, self.labels, head))
            scorer = CutScorer(model, processor, len(self.labels), loss, head)
        self.loss, self.head = loss, getattr(scorer, "head", head)
        self.manifest = Manifest(self.labels, loss, self.head, scorer.modality, None)
        self._folder: Path | None = None
        super().__init__(scorer, calibration)

    def __repr__(self) -> str:
        return f"<Ranker of {' < '.join(self.labels)}. {state_guarantee(self.calibration, self.manifest.reverse)}>"

    @property
    def results(self) -> Results:
        """The evidence that was loaded, as far as it is still true."""
        known = self._evidence() or Results(self.labels, None, reverse=self.manifest.reverse)
        return replace(known.with_calibration(self.calibration), ranker=self)

    @property
    def folder(self) -> Path | None:
        """Where it was loaded from or last saved, as long as the evidence there is that of this model."""
        known, stored = self._evidence(), self._folder and self._folder.is_dir() and read_results(self._folder)
        return self._folder if not stored or (known and known.to_dict() == stored.to_dict()) else None

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        device: Any = None,
    ) -> "Ranker":
        """Load a ranker from a folder or a Hub id. The device defaults to the accelerator, if there is one."""
        if not holds_table_ranker(folder := Path(name_or_path).expanduser()):
            return super().from_pretrained(name_or_path, revision=revision, token=token, device=device)
        scorer, manifest, is_intact = read_table_ranker(folder)
        ranker = cls(scorer, labels=manifest.labels, loss=manifest.loss, calibration=manifest.calibration)
        ranker.manifest, ranker._folder = manifest, folder.absolute()
        adopt_results(ranker, ranker._read_results(folder) if is_intact else None)
        if not is_intact:
            ranker._void(f"In {folder}, the thresholds were edited after calibration")
        return ranker

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint, ranker.json, a card, the record of seen rows, and the evidence that is still true."""
        is_in_place = (own := self.folder) is not None and own.resolve() == Path(folder).resolve()
        with staged_ranker(self, Path(folder), self.results, overwrite=overwrite) as staging:
            if is_in_place and Path(folder, SPLIT_LIST_FILE).is_file():
                shutil.copy(Path(folder, SPLIT_LIST_FILE), staging)

    def predict(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> list[Prediction]:
        """One result per input, in order.

        Args:
            inputs: Paths, PIL images or texts, singly or in any iterable; a folder of images; a `DataFrame`; or a
                `Dataset` with an `image` or `text` column. A ranker of score columns takes rows of those.
            batch_size: The number of inputs that the model sees at once.
            progress: Whether to show a bar on a terminal or in a notebook, after the first seconds.

        Returns:
            Dicts with `id`, `scores` and `flags` (one per cut), `certified` and `error`, and three class indices, each
            with its `_label`: the input is at least `grade` and at most `at_most`, and the model's plain estimate is
            `best_guess`. `review` says that the bounds leave open a cut at which misses are capped. An `unusual` input
            is unlike the calibration rows. A `truncated` text was longer than the model takes, and is not certified.
            An unreadable input has only `id` and `error`.
        """
        return list(self._predictions(inputs, batch_size, progress, stacklevel=3))

    def stream(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> Iterator[Prediction]:
        """`predict` as an iterator, which holds a bounded number of batches however many inputs there are."""
        return self._predictions(inputs, batch_size, progress, stacklevel=2)

    def score(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> np.ndarray:
        """The cut scores of `inputs`, shape (N, cuts), for `calibrate` and the metrics. Unreadable inputs raise."""
        self.scorer.state()  # picks up a replaced processor
        return score_all(self.scorer, inputs, batch_size, progress)

    def _predictions(self, inputs: Any, batch_size: int, progress: bool, stacklevel: int) -> Iterator[Prediction]:
        if not is_certified(calibration := in_service(self)):
            warnings.warn(state_guarantee(self.calibration, self.manifest.reverse), stacklevel=stacklevel)
        failed, examples = 0, []
        reference = self.manifest.reference
        scored = score_each(self.scorer, inputs, batch_size, progress, with_traits=bool(reference))
        for name, scores, traits, is_truncated in scored:
            prediction = self._prediction(name, scores, calibration)
            if not prediction["error"]:
                prediction["truncated"] = is_truncated
                prediction["certified"] &= not is_truncated
            if reference and traits is not None and not prediction["error"]:
                prediction["unusual"] = bool(reference.is_unusual(traits[None])[0])
            if prediction["error"]:
                failed += 1
                examples += [name] if failed <= 5 else []
            yield prediction
        if failed:
            warnings.warn(
                f"{failed:,} input(s) have an error instead of scores, among them {some_of(examples)}.",
                stacklevel=stacklevel,
            )

    def _prediction(
        self, name: str | int, scores: np.ndarray | ValueError, calibration: Calibration | None
    ) -> Prediction:
        result: Any = dict.fromkeys(Prediction.__annotations__) | {"id": name, "certified": False}
        if isinstance(scores, ValueError):
            return result | {"error": str(scores)}
        classes = {"best_guess": best_guesses(scores[None], self.manifest.guess_thresholds)}
        if calibration is not None:
            classes["grade"], classes["at_most"] = bounds = calibration.grade_bounds(scores[None])
            result["flags"] = calibration.flags(scores[None])[0].tolist()
            result |= {"review": bool(undecided(calibration, *bounds).any()), "certified": is_certified(calibration)}
        for key, [index] in classes.items():
            result |= {key: int(index), f"{key}_label": self.labels[index]}
        return result | {"scores": scores.tolist()}

    @classmethod
    def _load(cls, folder: Path, device: Any) -> "Ranker":
        stored = read_manifest(folder)
        options = {"loss": stored.loss, "head": stored.head}
        if ONNX_FILE in read_marker(folder, RANKER_FILE)["files"]:
            scorer: Any = OnnxScorer(folder, device)
        else:
            from ..models.plain import load_saved
            from .torch_scorer import CutScorer

            (model, processor), how = load_saved(folder, device), {"reduced_jpegs": stored.reduced_jpegs}
            scorer = CutScorer(
                model, processor, len(stored.labels), stored.loss, stored.head, mirror=stored.mirror, **how
            )
        ranker = cls(scorer, None, labels=stored.labels, calibration=stored.calibration, **options)
        ranker.manifest, ranker._folder = stored, folder.absolute()
        for advice in stale_grades_advice(stored.calibration, stored.labels):
            warnings.warn(advice, stacklevel=3)
        return ranker

    def _read_results(self, folder: Path) -> Results | None:
        results = read_results(folder)
        return results and replace(results, reverse=self.manifest.reverse)

    def _check_fits(self, calibration: Calibration | None) -> None:
        if calibration is not None and len(calibration.thresholds) != len(self.labels) - 1:
            raise ValueError(
                f"The calibration has {len(calibration.thresholds)} thresholds, but {len(self.labels)} classes have "
                f"{len(self.labels) - 1} cuts. Calibrate on this ranker's scores."
            )

    def _state(self) -> Any:
        return [self.scorer.state(), list(self.labels), self.loss, self.head]


def open_ranker(ranker: Any, *, revision: str | None = None, device: Any = None) -> Ranker:
    """The ranker in a folder or on the Hub, or the one that is given."""
    if not isinstance(ranker, Ranker | str | os.PathLike):
        raise ValueError(f"Expected a Ranker, its folder or its Hub id, but got a {type(ranker).__name__}.")
    return ranker if isinstance(ranker, Ranker) else Ranker.from_pretrained(ranker, revision=revision, device=device)


@contextmanager
def staged_ranker(ranker: Ranker, folder: Path, results: Results, *, overwrite: bool) -> Iterator[Path]:
    """Export a ranker with its card and results, together with whatever is written into the yielded folder."""
    from ..evidence.card import write_card_and_results  # the Hub's client is slow to import, and predicting needs none

    manifest = replace(ranker.manifest, labels=ranker.labels, calibration=ranker.calibration)
    manifest = replace(manifest, mirror=getattr(ranker.scorer, "mirror", manifest.mirror))
    if isinstance(ranker.scorer, ColumnScorer):
        with staged_table_ranker(ranker.scorer, manifest, folder, results, overwrite=overwrite) as staging:
            yield staging
    else:
        with staged(ranker, folder, manifest.to_dict(), overwrite=overwrite) as staging:
            write_card_and_results(staging, manifest, results, is_onnx=isinstance(ranker.scorer, OnnxScorer))
            yield staging
    adopt_results(ranker, results)
    ranker._folder = folder.absolute()
