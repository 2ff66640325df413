"""A trained model with its label order and thresholds."""

import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..artifacts.launcher import is_first_process
from ..artifacts.manifest import Manifest, read_manifest
from ..artifacts.staging import RANKER_FILE, SPLIT_LIST_FILE, read_marker
from ..data.rows import some_of
from ..evidence.guarantee import state_guarantee
from ..evidence.results import Results, read_results
from ..evidence.shortfalls import stale_grades_advice
from ..metrics.calibration import Calibration, cuts_in_use, is_certified
from ..scorers.column_scorer import ColumnScorer
from ..scorers.inputs import name_inputs
from ..scorers.onnx_scorer import ONNX_FILE, OnnxScorer
from ..scorers.scorer import BATCH_SIZE, score_all, score_each
from .decisions import Decider, Prediction, columns_of, flattened
from .exported import Exported, adopt_results, in_service, staged
from .subjects import paired_with_subjects, subjects_of_inputs
from .table_folder import holds_table_ranker, read_table_ranker, staged_table_ranker

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..report.explanation import Explanation


class Ranker(Exported):
    """Scores inputs at each cut between ordered classes, and flags those above the cut's threshold.

    Args:
        model: A classifier from transformers, a timm model, which is copied, or any other `Scorer` of cuts. It runs on
            the device that it is on.
        processor: Its image processor or tokenizer. A timm model also takes its data config. Without one, the
            whole image is resized to the model's own size.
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
            from ..models.conversion import as_transformers_model
            from ..scorers.torch_scorer import CutScorer

            model, processor = as_transformers_model(model, processor, output_names(loss, self.labels, head))
            scorer = CutScorer(model, processor, len(self.labels), loss, head)
        self.loss = loss
        self.head = getattr(scorer, "head", head)
        self.manifest = Manifest(self.labels, loss, self.head, scorer.modality, None)
        self._folder: Path | None = None
        super().__init__(scorer, calibration)

    def __repr__(self) -> str:
        return f"<Ranker of {' < '.join(self.labels)}. {state_guarantee(self.calibration, self.manifest.reverse)}>"

    @property
    def results(self) -> Results:
        """The evidence that was loaded, as far as it is still true."""
        known = self._evidence() or Results(self.labels, None, reverse=self.manifest.reverse)
        return replace(known.with_calibration(self.calibration), ranker=self, decide_per=self.manifest.decide_per)

    @property
    def folder(self) -> Path | None:
        """Where it was loaded from or last saved, as long as the evidence there is that of this model."""
        if self._folder is None or not self._folder.is_dir():
            return self._folder
        stored = read_results(self._folder)
        known = self._evidence()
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
        folder = Path(name_or_path).expanduser()
        if not holds_table_ranker(folder):
            return super().from_pretrained(name_or_path, revision=revision, token=token, device=device)
        scorer, manifest, is_intact = read_table_ranker(folder)
        ranker = cls(scorer, labels=manifest.labels, loss=manifest.loss, calibration=manifest.calibration)
        ranker.manifest = manifest
        ranker._folder = folder.absolute()
        adopt_results(ranker, ranker._read_results(folder) if is_intact else None)
        if not is_intact:
            ranker._void(f"In {folder}, the thresholds were edited after calibration")
        return ranker

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint, ranker.json, a card, the record of seen rows, and the evidence that is still true."""
        if not is_first_process():
            return
        own = self.folder
        is_in_place = own is not None and own.resolve() == Path(folder).resolve()
        with staged_ranker(self, Path(folder), self.results, overwrite=overwrite) as staging:
            if is_in_place and Path(folder, SPLIT_LIST_FILE).is_file():
                shutil.copy(Path(folder, SPLIT_LIST_FILE), staging)

    def predict(
        self, inputs: Any, *, subjects: Any = None, batch_size: int = BATCH_SIZE, progress: bool = True
    ) -> list[Prediction]:
        """One result per input, in order; or one per subject, if the ranker decides per subject.

        Args:
            inputs: Paths, PIL images or texts, singly or in any iterable; a folder of images; a `DataFrame`; or a
                `Dataset` with an `image` or `text` column. A ranker of score columns takes rows of those.
            subjects: For a ranker that decides per subject: whose each input is, unless a table's column says so.
            batch_size: The number of inputs that the model sees at once.
            progress: Whether to show a bar on a terminal or in a notebook, after the first seconds.

        Returns:
            Dicts with `id`, `scores` and `flags` (one per cut), `certified` and `error`, and three class indices, each
            with its `_label`: the input is at least `grade` and at most `at_most`, and the model's plain estimate is
            `best_guess`. The `action` is "pass", "review" or "flag". An input that is `unusual` (unlike the calibration
            rows), `truncated` or unreadable is not certified, and goes to review.
        """
        return list(self._predictions(inputs, subjects, batch_size, progress, stacklevel=3))

    def stream(
        self, inputs: Any, *, subjects: Any = None, batch_size: int = BATCH_SIZE, progress: bool = True
    ) -> Iterator[Prediction]:
        """`predict` as an iterator, which holds a bounded number of batches however many inputs there are."""
        return self._predictions(inputs, subjects, batch_size, progress, stacklevel=2)

    def predict_frame(self, inputs: Any, **options: Any) -> "DataFrame":
        """`predict` for a `DataFrame` or a `Series`, as a table with its index; or with a row for each subject."""
        import pandas as pd

        if not isinstance(inputs, pd.DataFrame | pd.Series):
            raise ValueError(f"predict_frame takes a DataFrame or a Series, but got a {type(inputs).__name__}.")
        predictions = self.predict(inputs, **options)
        columns = columns_of(self.labels, self.scorer, self.manifest)
        kinds = {str: "string", int: "Int64", float: "float64", bool: "boolean"}
        own = {name: kinds[kind] for name, kind in columns.items() if name not in ("id", "text", "text_pair")}
        is_per_row = self.manifest.decide_per == "row"
        index = inputs.index if is_per_row else pd.Index([one["id"] for one in predictions], name="subject")
        return pd.DataFrame([*map(flattened, predictions)], index, list(own)).astype(own)

    def explain(self, item: Any, cut: int | str | None = None) -> "Explanation":
        """Show which parts of an image, or which words of a text, make it a case.

        Args:
            item: One image, text or pair of texts.
            cut: Its index, or the lowest class that it flags. By default that of the input's grade.

        Returns:
            Its `weights` have the image's shape, or an entry for each of its `words`. `plot()` draws them.
        """
        from .occlusion import explain_image, explain_text

        if self.scorer.modality == "scores":
            raise ValueError("A ranker of score columns has no input to explain.")
        is_pair = getattr(self.scorer, "takes_pairs", False) and isinstance(item, tuple)
        named, _ = name_inputs([item] if is_pair else item, self.scorer)
        items = [one for _, one in islice(named, 2)]
        if len(items) != 1:
            raise ValueError("explain takes one input at a time.")
        scores = self.score(items, progress=False)
        # With `reverse`, the classes run from the highest down, and a low score makes a case.
        flagged = self.labels[:-1] if self.manifest.reverse else self.labels[1:]
        if cut is None:
            cut = self._cut_of_grade(scores)
        index = flagged.index(cut) if isinstance(cut, str) and cut in flagged else cut
        if index not in range(len(flagged)):
            raise ValueError(f"cut is an index from 0, or one of {', '.join(flagged)}; found {cut!r}.")
        explain = explain_image if self.scorer.modality == "image" else explain_text
        explanation = explain(self.scorer, items[0], int(index), flagged[int(index)])
        if self.manifest.reverse:
            return replace(explanation, weights=-explanation.weights, score=-explanation.score)
        return explanation

    def _cut_of_grade(self, scores: np.ndarray) -> int:
        """The most severe cut at which the input is a case, or else the mildest cut in use."""
        calibration = in_service(self)
        if calibration is None:
            return len(self.labels) - 2 if self.manifest.reverse else 0
        grade = calibration.grades(scores)[0]
        in_use = np.flatnonzero(cuts_in_use(calibration))
        if self.manifest.reverse:
            return int(min(in_use[in_use >= grade], default=in_use[-1]))
        return int(max(grade - 1, in_use[0]))

    def score(self, inputs: Any, *, batch_size: int = BATCH_SIZE, progress: bool = True) -> np.ndarray:
        """The cut scores of `inputs`, shape (N, cuts), for `calibrate` and the metrics. Unreadable inputs raise."""
        self.scorer.state()  # picks up a replaced processor
        return score_all(self.scorer, inputs, batch_size, progress)

    def _predictions(
        self, inputs: Any, subjects: Any, batch_size: int, progress: bool, stacklevel: int
    ) -> Iterator[Prediction]:
        decider = decider_of(self)
        if not is_certified(decider.calibration):
            warnings.warn(state_guarantee(self.calibration, self.manifest.reverse), stacklevel=stacklevel)
        scored = score_each(self.scorer, inputs, batch_size, progress, with_statistics=bool(self.manifest.reference))
        if self.manifest.decide_per == "subject":
            owners = subjects_of_inputs(inputs, subjects, self.scorer, self.manifest.subject_column)
            predictions = decider.of_subjects(paired_with_subjects(owners, scored))
        elif subjects is None:
            predictions = map(decider.of_row, scored)
        else:
            raise ValueError("This ranker decides per row. To grade subjects, calibrate it with --decide_per subject.")
        failed = 0
        examples = []
        for prediction in predictions:
            if prediction["error"]:
                failed += 1
                if failed <= 5:
                    examples.append(prediction["id"])
            yield prediction
        if failed:
            warnings.warn(
                f"{failed:,} input(s) have an error instead of scores, among them {some_of(examples)}.",
                stacklevel=stacklevel,
            )

    @classmethod
    def _load(cls, folder: Path, device: Any) -> "Ranker":
        stored = read_manifest(folder)
        options = {"loss": stored.loss, "head": stored.head}
        if ONNX_FILE in read_marker(folder, RANKER_FILE)["files"]:
            scorer: Any = OnnxScorer(folder, device, stored.calibration)
        else:
            from ..models.plain import load_saved
            from ..scorers.torch_scorer import CutScorer

            model, processor = load_saved(folder)
            reading = {"mirror": stored.mirror, "reduced_jpegs": stored.reduced_jpegs}
            scorer = CutScorer(model, processor, len(stored.labels), stored.loss, stored.head, **reading)
            scorer.move_to(device, stored.calibration)
        scorer.windows = stored.windows
        ranker = cls(scorer, None, labels=stored.labels, calibration=stored.calibration, **options)
        ranker.manifest = stored
        ranker._folder = folder.absolute()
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


def decider_of(ranker: Ranker) -> Decider:
    return Decider(ranker.labels, ranker.manifest, in_service(ranker))


def open_ranker(ranker: Any, *, revision: str | None = None, device: Any = None) -> Ranker:
    """The ranker in a folder or on the Hub, or the one that is given."""
    if not isinstance(ranker, Ranker | str | os.PathLike):
        raise ValueError(f"Expected a Ranker, its folder or its Hub id, but got a {type(ranker).__name__}.")
    if not isinstance(ranker, Ranker):
        return Ranker.from_pretrained(ranker, revision=revision, device=device)
    scorer: Any = ranker.scorer
    if device is not None and (ranker.model is not None or isinstance(scorer, OnnxScorer)):
        scorer.require_device(device)
    return ranker


@contextmanager
def staged_ranker(ranker: Ranker, folder: Path, results: Results, *, overwrite: bool) -> Iterator[Path]:
    """Export a ranker with its card and results, together with whatever is written into the yielded folder."""
    from ..report.card import write_card_and_results  # the Hub's client is slow to import, and predicting needs none

    manifest = replace(ranker.manifest, labels=ranker.labels, calibration=ranker.calibration)
    manifest = replace(
        manifest,
        mirror=getattr(ranker.scorer, "mirror", manifest.mirror),
        windows=getattr(ranker.scorer, "windows", None),
    )
    if isinstance(ranker.scorer, ColumnScorer):
        with staged_table_ranker(ranker.scorer, manifest, folder, results, overwrite=overwrite) as staging:
            yield staging
    else:
        with staged(ranker, folder, manifest.to_dict(), overwrite=overwrite) as staging:
            write_card_and_results(staging, manifest, results, is_onnx=isinstance(ranker.scorer, OnnxScorer))
            yield staging
    adopt_results(ranker, results)
    ranker._folder = folder.absolute()
