"""An ONNX file with its preprocessing, as a scorer. It needs no torch, transformers or timm."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..artifacts.digests import digest_of_file, digest_of_json
from ..artifacts.staging import check_version, read_json
from ..metrics.calibration import Calibration
from ..modalities.input_statistics import of_pixels, of_text
from ..modalities.texts import MOST_CHARACTERS, score_by_windows, whole_text
from ..models.cores import usable_cores
from .light_preprocessing import ImageSteps, TextSteps
from .onnx_sessions import gpu_index, open_session
from .scorer import check_device_scores

ONNX_FILE = "model.onnx"
STEPS_FILE = "preprocessing.json"
TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = f"{ONNX_FILE}.data"  # where the weights go if they are too large for one file
FORMAT_VERSION = 1
_MOST_DECODERS = 8


class OnnxScorer:
    """The graph gives cut scores. The thresholds stay outside it. `windows` is as in `CutScorer`."""

    windows: str | None = None

    def __init__(self, folder: Path, device: Any = None, calibration: Calibration | None = None) -> None:
        """On a GPU, it must score as on the CPU, within what the `calibration` allows."""
        settings = read_json(folder / STEPS_FILE)
        check_version(settings, folder / STEPS_FILE, FORMAT_VERSION)
        self.modality = settings["modality"]
        self.takes_pairs = settings.get("text_pairs", False)
        self.width = settings["width"]
        self.num_workers = min(_MOST_DECODERS, max(1, usable_cores() // 4))
        self._files = {STEPS_FILE: (folder / STEPS_FILE).read_bytes()}
        self._steps: ImageSteps | TextSteps
        if self.modality == "text":
            self._steps = TextSteps(settings, folder / TOKENIZER_FILE)
            self._files[TOKENIZER_FILE] = (folder / TOKENIZER_FILE).read_bytes()
        else:
            self._steps = ImageSteps(settings)

        self._path = folder / ONNX_FILE
        weights = {}
        if (folder / WEIGHTS_FILE).is_file():
            weights[WEIGHTS_FILE] = (folder / WEIGHTS_FILE).read_bytes()
        self._digests = {name: digest_of_file(folder / name) for name in (ONNX_FILE, *weights)}

        self._gpu = gpu_index(device)
        self._session = open_session(self._path, weights)
        if self._gpu is not None:
            example = self._steps.batch([self._steps.prepare(item) for item in self._example_inputs()])
            expected = self._run(example)
            self._session = open_session(self._path, weights, self._gpu)
            check_device_scores(self._run(example), expected, f"cuda:{self._gpu}", calibration)

    def _example_inputs(self) -> list[Any]:
        if self.modality == "image":
            return [Image.linear_gradient("L"), Image.radial_gradient("L")]
        texts = ["One.", "And a longer one."]
        return [(text, "Two.") for text in texts] if self.takes_pairs else list(texts)

    def require_device(self, device: Any) -> None:
        if gpu_index(device) != self._gpu:
            raise ValueError(
                f"The ranker was loaded for another device than {device!r}. Pass its folder instead, or load it with "
                f"Ranker.from_pretrained(folder, device={device!r})."
            )

    def is_truncated(self, prepared: Any) -> bool:
        if self.windows:
            return len(prepared) > MOST_CHARACTERS
        return isinstance(self._steps, TextSteps) and self._steps.is_truncated(prepared)

    def prepare(self, item: Any) -> Any:
        return whole_text(item) if self.windows else self._steps.prepare(item)

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        batches = [[one] for one in prepared] if self._steps.settings.get("one_at_a_time") else [prepared]
        return np.concatenate([*map(self._score, batches)], dtype=np.float64)

    def _score(self, prepared: Sequence[Any]) -> np.ndarray:
        if self.windows and isinstance(self._steps, TextSteps):
            return score_by_windows(*self._steps.windows(prepared), self._run, self.windows)
        return self._run(self._steps.batch(prepared))

    def _run(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run(None, batch)[0]

    def statistics(self, prepared: Any) -> np.ndarray:
        return of_text(prepared) if self.modality == "text" else of_pixels(prepared)

    def state(self) -> str:
        return digest_of_json([*self._digests.values(), self._steps.settings]) + (self.windows or "")

    def save(self, folder: Path) -> None:
        for name, digest in self._digests.items():
            if digest_of_file(shutil.copyfile(self._path.with_name(name), folder / name)) != digest:
                raise ValueError(f"{self._path} has changed since it was loaded. Load the ranker again.")
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
