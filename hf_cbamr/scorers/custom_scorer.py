"""An object of the user's own, as a scorer. Only here is an object asked which members it has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..artifacts.manifest import Manifest
from ..modalities.modality import Modality, modality_named
from .scorer import Scorer

_REQUIRED = ("modality", "width", "prepare", "__call__", "state")


class CustomScorer(Scorer):
    """Fills in the defaults of `Scorer` for an object that does not inherit them."""

    def __init__(self, wrapped: Any) -> None:
        _require_members(wrapped)
        self.wrapped = wrapped
        self.modality = modality_named(wrapped.modality)
        self.width = wrapped.width
        self.takes_pairs = getattr(wrapped, "takes_pairs", False)
        self.columns = getattr(wrapped, "columns", ())

    def __call__(self, prepared: Sequence[Any]) -> np.ndarray:
        return self.wrapped(prepared)

    def state(self) -> str:
        return self.wrapped.state()

    def prepare(self, item: Any) -> Any:
        return self.wrapped.prepare(item)

    def statistics(self, prepared: Any) -> np.ndarray | None:
        return self.wrapped.statistics(prepared) if hasattr(self.wrapped, "statistics") else None

    def is_truncated(self, prepared: Any) -> bool:
        return self.wrapped.is_truncated(prepared) if hasattr(self.wrapped, "is_truncated") else False

    @property
    def num_workers(self) -> int:
        return getattr(self.wrapped, "num_workers", 1)

    def save(self, folder: Path) -> None:
        if hasattr(self.wrapped, "save"):
            self.wrapped.save(folder)

    @classmethod
    def load(cls, folder: Path, manifest: Manifest, device: Any) -> Self:
        """No code is stored. Reading its files as another kind would put the thresholds on other scores."""
        raise ValueError(
            f"The ranker in {folder} has a scorer of your own, which only your code can build. Pass that to "
            "Ranker(scorer, labels=..., calibration=Calibration.from_dict(...)), with those keys of ranker.json."
        )


def as_scorer(model: Any) -> Scorer | None:
    """The scorer that `model` is, or None for a model that still needs its preprocessing."""
    if not isinstance(model, Scorer):
        return CustomScorer(model) if hasattr(model, "prepare") else None
    _require_members(model)
    if not isinstance(model.modality, Modality):
        model.modality = modality_named(model.modality)
    return model


def _require_members(scorer: Any) -> None:
    missing = [name for name in _REQUIRED if not hasattr(scorer, name)]
    if missing:
        raise ValueError(
            f"A scorer needs {', '.join(_REQUIRED)}, and this {type(scorer).__name__} lacks {', '.join(missing)}."
        )
