"""A transformers model with its preprocessing, as a scorer."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..artifacts.digests import digest_of_json
from ..losses import num_outputs, read_out, resolve_head
from ..losses.registry import outputs_are_scores
from ..memory import is_out_of_memory
from ..metrics.calibration import Calibration
from ..modalities.input_statistics import of_pixels, of_text
from ..modalities.texts import MOST_CHARACTERS, score_by_windows, whole_text
from ..models.devices import choose_device, decoding_threads, require_device, without_hub_kernels
from ..models.digests import WeightChecksum, describe_config
from ..models.forward import compute_logits
from ..models.lora import has_adapters, merged_copy
from ..models.plain import lay_out, save_model
from ..models.preprocessing import Preprocessor, describe_processor, modality_of
from ..models.processors import prepare_tokenizer
from .scorer import check_device_scores


class ModelScorer:
    """Gives the model's own outputs, computed in float32 on the device that the model is on.

    With `mirror`, they are the mean of those for an image and for its mirror image.
    """

    grey_bytes = True  # as in `Preprocessor`: a stored model of one channel was calibrated so

    def __init__(self, model: Any, processor: Any, *, reduced_jpegs: bool = False, mirror: bool = False) -> None:
        self.mirror = mirror
        model = merged_copy(model) if has_adapters(model) else model
        if not hasattr(model, "save_pretrained"):
            raise ValueError(f"model must be a transformers classifier, but is a {type(model).__name__}.")
        # Half precision would merge close scores.
        self.model = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
        if modality_of(processor) == "text":
            prepare_tokenizer(processor, self.model.config)
        lay_out(self.model, torch.channels_last)
        without_hub_kernels(self.model)
        self.processor = processor
        self.reduced_jpegs = reduced_jpegs
        self._watch = WeightChecksum()
        self._follow_processor()
        self.modality = self._preprocessor.modality
        self.width = model.config.num_labels

    def _follow_processor(self) -> None:
        self._preprocessor = Preprocessor(self.processor, reduced_jpegs=self.reduced_jpegs, grey_bytes=self.grey_bytes)
        self._described = repr(describe_processor(self.processor))

    @property
    def num_workers(self) -> int:
        return decoding_threads(self.model.device)

    @property
    def takes_pairs(self) -> bool:
        return self._preprocessor.takes_pairs

    def is_truncated(self, prepared: Any) -> bool:
        return self._preprocessor.is_truncated(prepared)

    def state(self) -> str:
        described = repr(describe_processor(self.processor))
        if described != self._described or self._preprocessor.processor is not self.processor:
            self._follow_processor()
        return digest_of_json([self._watch(self.model), describe_config(self.model.config), described, self.mirror])

    def prepare(self, item: Any) -> Any:
        return self._preprocessor.prepare(item)

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        batch = self._preprocessor.batch(prepared)
        outputs = self._outputs(batch)
        if self.mirror:
            outputs = (outputs + self._outputs({name: pixels.flip(-1) for name, pixels in batch.items()})) / 2
        return outputs.numpy()

    def _outputs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return compute_logits(self.model, batch)

    def move_to(self, device: Any, calibration: Calibration | None) -> None:
        """Move from the CPU to a device, the accelerator by default, if it scores there as the thresholds need."""
        device = choose_device(device)
        if device.type == "cpu":
            return
        batch = self._preprocessor.example(torch.device("cpu"))
        expected = self._outputs(batch)
        try:
            self.model.to(device)
            found = self._outputs(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(f"The model does not fit in the memory of {device}. Use --device cpu.") from error
        check_device_scores(found.numpy(), expected.numpy(), device, calibration)

    def require_device(self, device: Any) -> None:
        require_device(self.model.device, device)

    def on_cpu(self) -> Self:
        """This scorer, or a copy of it if the model is on an accelerator."""
        if self.model.device.type == "cpu":
            return self
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model).cpu()
        return twin

    def statistics(self, prepared: Any) -> np.ndarray:
        return of_text(prepared) if self.modality == "text" else of_pixels(self._preprocessor.levels(prepared))

    def save(self, folder: Path) -> None:
        save_model(self.model, self.processor, folder)


class CutScorer(ModelScorer):
    """Reads the outputs as cut scores, in the way of the objective that trained them.

    With `windows`, a long text is read in overlapping parts, and gets their "highest" or "lowest" scores.
    """

    windows: str | None = None

    def __init__(
        self, model: Any, processor: Any, num_classes: int, loss: str, head: str | None, **options: Any
    ) -> None:
        super().__init__(model, processor, **options)
        self.loss = loss
        self.head = resolve_head(loss, head)
        needed = num_outputs(loss, num_classes, self.head)
        if self.width != needed:
            raise ValueError(
                f"The model has {self.width} outputs, but {num_classes} classes with loss {loss!r} "
                f"and head {self.head!r} need {needed}. Pass the labels, loss and head that it was trained with."
            )
        self.width = num_classes - 1

    def prepare(self, item: Any) -> Any:
        return whole_text(item) if self.windows else super().prepare(item)

    def is_truncated(self, prepared: Any) -> bool:
        return len(prepared) > MOST_CHARACTERS if self.windows else super().is_truncated(prepared)

    def state(self) -> str:
        return super().state() + (self.windows or "")

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        if not self.windows:
            return self._read_out(torch.from_numpy(super().__call__(prepared)))
        batch, owners = self._preprocessor.windows(prepared)
        return score_by_windows(batch, owners, lambda part: self._read_out(self._outputs(part)), self.windows)

    def _read_out(self, logits: torch.Tensor) -> np.ndarray:
        return read_out(self.loss, logits, self.width + 1, self.head).double().numpy()

    def save(self, folder: Path) -> None:
        # `pipeline` applies no sigmoid or softmax to a regression, so its scores then fit the thresholds.
        config = self.model.config
        before = config.problem_type
        config.problem_type = "regression" if outputs_are_scores(self.loss, self.head) else before
        try:
            super().save(folder)
        finally:
            config.problem_type = before
