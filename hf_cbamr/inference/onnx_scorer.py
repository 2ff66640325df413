"""An ONNX file with its preprocessing, as a scorer. It needs no torch, transformers or timm."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.digests import digest_of_file, digest_of_json
from ..artifacts.staging import check_version, read_json
from ..data.texts import MOST_CHARACTERS, score_by_windows, whole_text
from .input_statistics import of_pixels, of_text
from .light_preprocessing import ImageSteps, TextSteps

ONNX_FILE, STEPS_FILE, TOKENIZER_FILE = "model.onnx", "preprocessing.json", "tokenizer.json"
WEIGHTS_FILE = f"{ONNX_FILE}.data"  # where the weights go if they are too large for one file
FORMAT_VERSION = 1
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class OnnxScorer:
    """The graph gives cut scores. The thresholds stay outside it. `windows` is as in `CutScorer`."""

    windows: str | None = None

    def __init__(self, folder: Path, device: Any = None) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise ValueError("An ONNX ranker needs `pip install onnxruntime`.") from None
        settings = read_json(folder / STEPS_FILE)
        check_version(settings, folder / STEPS_FILE, FORMAT_VERSION)
        self.modality, self.takes_pairs = settings["modality"], settings.get("text_pairs", False)
        is_text = self.modality == "text"
        self._steps = TextSteps(settings, folder / TOKENIZER_FILE) if is_text else ImageSteps(settings)
        self._files = {name: (folder / name).read_bytes() for name in (STEPS_FILE, *[TOKENIZER_FILE][:is_text])}
        self._path, large = folder / ONNX_FILE, [WEIGHTS_FILE] * (folder / WEIGHTS_FILE).is_file()
        self._digests = {name: digest_of_file(folder / name) for name in (ONNX_FILE, *large)}

        if (provider := _PROVIDERS.get(str(device or "cpu"))) not in onnxruntime.get_available_providers():
            raise ValueError(f"The device {device!r} is not available to this ONNX Runtime. Use cpu.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # between runs, the decoders need the cores
        try:
            self._session = onnxruntime.InferenceSession(
                self._path, options, [(provider, {"use_tf32": 0} if "CUDA" in str(provider) else {})]
            )
        except Exception as error:  # its errors share no base class
            raise ValueError(f"{self._path} is damaged ({error}). Copy or download it again.") from None
        self.width, self.num_workers = settings["width"], min(8, max(1, (os.cpu_count() or 1) // 4))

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
