"""The error rate that a user can bear, as a value."""

from dataclasses import dataclass

from .inputs import check_rate


@dataclass(frozen=True)
class Budget:
    """A false positive rate to keep at every cut, with probability `confidence`; with None, only empirically."""

    fpr: float = 0.01
    confidence: float | None = 0.95

    def __post_init__(self) -> None:
        object.__setattr__(self, "fpr", check_rate(self.fpr, "fpr"))
        if self.confidence is not None:
            object.__setattr__(self, "confidence", check_rate(self.confidence, "confidence"))
