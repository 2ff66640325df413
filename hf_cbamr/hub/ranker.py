"""A trained model with its label order and thresholds."""

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from safetensors import SafetensorError
from tqdm.auto import tqdm

from ..data.rows import some_of
from ..data.transforms import Preprocessor, modality_of
from ..losses import num_outputs, read_out, resolve_head
from ..metrics import Calibration
from ..models.plain import load_saved, save_model
from ..report.evidence import describe, with_calibration
from ..report.guarantee import is_certified, state_guarantee
from .card import write_card_and_results
from .download import locate_export
from .forward import choose_device, compute_logits
from .inputs import name_inputs, prepare_batches
from .metadata import Metadata, read_metadata, read_results
from .push import check_credentials, push_folder
from .staging import RANKER_FILE, staged_export

BATCH_SIZE = 32

Scored = tuple[str | int, torch.Tensor | ValueError]


class Prediction(TypedDict):
    """One input's result. With an `error` there are no scores; without a calibration, no flags and no grade."""

    id: str | int
    grade: int | None
    grade_label: str | None
    flags: list[bool] | None
    scores: list[float] | None
    certified: bool
    error: str | None


class Ranker:
    """Scores inputs at each cut between ordered classes, and flags those above the cut's threshold.

    Args:
        model: An image or sequence classifier from transformers. It runs on the device that it is on.
        processor: Its image processor or tokenizer.
        labels: The class names, lowest first.
        loss: The objective that trained it, which says how its outputs become cut scores.
        head: "per_cut" for a score per cut, "shared" for one score.
        calibration: The result of `calibrate`. It can be set later, and without it there are only scores.

    Example:
        >>> Ranker.from_pretrained("my-ranker").predict(["a.jpg", "b.jpg"])  # doctest: +SKIP
    """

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
        if not hasattr(model, "save_pretrained"):
            raise ValueError(f"model must be a transformers classifier, but is a {type(model).__name__}.")
        self.loss, self.head = loss, resolve_head(loss, head)
        if model.config.num_labels != (needed := num_outputs(loss, len(self.labels), self.head)):
            raise ValueError(
                f"The model has {model.config.num_labels} outputs, but {len(self.labels)} classes with loss {loss!r} "
                f"and head {self.head!r} need {needed}. Pass the labels, loss and head that it was trained with."
            )
        # Half precision would merge close scores.
        self.model = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
        for weight in self.model.parameters():
            if weight.ndim == 4:  # the same values, in the layout that convolutions run fastest on
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self.processor = processor
        self.calibration = calibration
        self._results: dict[str, Any] | None = None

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
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        device: str | torch.device | None = None,
    ) -> "Ranker":
        """Load an export from a folder or a Hub id. The device defaults to the accelerator, if there is one."""
        folder = locate_export(name_or_path, RANKER_FILE, revision=revision, token=token)
        stored = read_metadata(folder)
        device = choose_device(device)
        try:
            model, processor = load_saved(folder)
        except SafetensorError as error:
            raise ValueError(f"The weights in {folder} are damaged ({error}). Copy or download them again.") from None
        ranker = cls(
            model.to(device),
            processor,
            labels=stored.labels,
            loss=stored.loss,
            head=stored.head,
            calibration=stored.calibration,
        )
        ranker._results = read_results(folder)
        return ranker

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint, ranker.json and a card. Evidence that was loaded is kept as far as it is still true."""
        results = with_calibration(self._results or describe(self.labels, None), self.calibration)
        metadata = metadata_of(self)
        with staged_export(folder, RANKER_FILE, metadata.to_dict(), overwrite=overwrite) as staging:
            save_model(self.model, self.processor, staging)
            write_card_and_results(staging, metadata, results)

    def push_to_hub(self, repo_id: str, *, token: str | None = None, private: bool | None = None) -> str:
        """Upload what `save_pretrained` writes as one commit, and return the repository's URL."""
        check_credentials(repo_id, token, private=private)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return push_folder(folder, repo_id, token=token, private=private)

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
        return self._read_out(self._all_logits(inputs, batch_size, progress), self.head)

    def _read_out(self, logits: torch.Tensor, head: str) -> np.ndarray:
        return read_out(self.loss, logits, len(self.labels), head).double().numpy()

    def _predictions(self, inputs: Any, batch_size: int, progress: bool, stacklevel: int) -> Iterator[Prediction]:
        if not is_certified(self.calibration):
            warnings.warn(state_guarantee(self.calibration), stacklevel=stacklevel)
        failed, examples = 0, []
        for name, logits in self._logits(inputs, batch_size, progress):
            prediction = self._prediction(name, logits)
            if prediction["error"]:
                failed += 1
                examples += [name] if failed <= 5 else []
            yield prediction
        if failed:
            warnings.warn(
                f"{failed:,} input(s) have an error instead of scores, among them {some_of(examples)}.",
                stacklevel=stacklevel,
            )

    def _prediction(self, name: str | int, logits: torch.Tensor | ValueError) -> Prediction:
        result = Prediction(id=name, grade=None, grade_label=None, flags=None, scores=None, certified=False, error=None)
        if isinstance(logits, ValueError):
            result["error"] = str(logits)
            return result
        scores = self._read_out(logits[None], self.head)
        result["scores"] = scores[0].tolist()
        if self.calibration is not None:
            result["grade"] = grade = int(self.calibration.grades(scores)[0])
            result["grade_label"] = self.labels[grade]
            result["flags"] = self.calibration.flags(scores)[0].tolist()
            result["certified"] = is_certified(self.calibration)
        return result

    def _all_logits(self, inputs: Any, batch_size: int, progress: bool) -> torch.Tensor:
        rows = []
        for name, logits in self._logits(inputs, batch_size, progress):
            if isinstance(logits, ValueError):
                raise ValueError(f"Input {name!r} has no score. {logits}")
            rows.append(logits.tolist())
        return torch.tensor(rows).reshape(-1, self.model.config.num_labels)

    def _logits(self, inputs: Any, batch_size: int, progress: bool) -> Iterator[Scored]:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, but is {batch_size}.")
        preprocessor = Preprocessor(self.processor)
        named, total = name_inputs(inputs, preprocessor.modality)
        # On a CPU the decoders compete with the model for cores.
        num_workers = min(8, max(1, torch.get_num_threads() // (4 if self.model.device.type == "cpu" else 1)))
        with tqdm(total=total, desc="Scoring", delay=2, leave=False, disable=None if progress else True) as bar:
            for batch in prepare_batches(named, preprocessor, batch_size, num_workers):
                readable = [item for _, item in batch if not isinstance(item, ValueError)]
                rows = iter(compute_logits(self.model, preprocessor.batch(readable)) if readable else ())
                for name, item in batch:
                    yield name, item if isinstance(item, ValueError) else _finite(next(rows))
                bar.update(len(batch))


def metadata_of(ranker: Ranker) -> Metadata:
    return Metadata(ranker.labels, ranker.loss, ranker.head, modality_of(ranker.processor), ranker.calibration)


def _finite(logits: torch.Tensor) -> torch.Tensor | ValueError:
    return logits if logits.isfinite().all() else ValueError("The model's output is not finite; it may have diverged.")
