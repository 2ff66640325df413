"""What earlier searches on the same rows and options found, kept in the cache."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...artifacts.digests import digest_of_json
from ...artifacts.staging import to_json
from ...data.files import cache_entry

# Raise it when the policy or an entry's layout changes.
_VERSION = 2
# These change the thresholds or the files, but not which model is best.
_AFTER_TRAINING = (
    *("target_fnr", "cuts", "confidence", "certify_each", "rate_per", "prevalence", "thumbnails", "output_dir"),
    *("overwrite", "resume_from_checkpoint", "push_to_hub", "hub_model_id", "hub_token", "hub_private_repo"),
    *("allow_uncertified", "rows_are_new"),
)


class Memo:
    """An entry that is absent or damaged reads as None."""

    def __init__(self, key: Any) -> None:
        self._key = digest_of_json(to_json([_VERSION, key]))

    @classmethod
    def for_options(cls, given: Mapping[str, Any], machine: str) -> "Memo":
        ignored = {*_AFTER_TRAINING, *(() if given.keys() & {"loss", "fairness"} else ["target_fpr"])}
        return cls([{name: given[name] for name in sorted(given.keys() - ignored)}, machine])

    def about(self, *facts: Any) -> "Memo":
        return Memo([self._key, facts])

    def read(self) -> Any:
        try:
            return json.loads(self._path(".json").read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, value: Any) -> None:
        self._path(".json").write_text(json.dumps(value), encoding="utf-8")

    def read_weights(self) -> dict[str, Tensor] | None:
        try:
            return load_file(self._path(".safetensors"))
        except (OSError, SafetensorError):
            return None

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        save_file(
            {name: one.cpu().contiguous() for name, one in weights.items()}, partial := self._path(f".{os.getpid()}")
        )
        partial.replace(self._path(".safetensors"))

    def _path(self, suffix: str) -> Path:
        return cache_entry("auto", self._key).with_suffix(suffix)
