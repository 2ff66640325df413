"""From a model's outputs to a score for each cut. The torch scorer and the exported graph share this step."""

from dataclasses import dataclass

from torch import Tensor

from ..losses import num_outputs, read_out, resolve_head
from ..losses.registry import outputs_are_scores


@dataclass(frozen=True)
class ReadOut:
    """Reads the outputs in the way of the objective that trained them."""

    loss: str
    head: str
    num_classes: int

    @classmethod
    def of(cls, loss: str, head: str | None, num_classes: int) -> "ReadOut":
        """The head defaults to the objective's own."""
        return cls(loss, resolve_head(loss, head), num_classes)

    @property
    def num_cuts(self) -> int:
        return self.num_classes - 1

    @property
    def leaves_outputs_unchanged(self) -> bool:
        return outputs_are_scores(self.loss, self.head)

    def require_outputs(self, count: int) -> None:
        needed = num_outputs(self.loss, self.num_classes, self.head)
        if count != needed:
            raise ValueError(
                f"The model has {count} outputs, but {self.num_classes} classes with loss {self.loss!r} "
                f"and head {self.head!r} need {needed}. Pass the labels, loss and head that it was trained with."
            )

    def __call__(self, outputs: Tensor) -> Tensor:
        """The cut scores, of shape (N, cuts)."""
        return read_out(self.loss, outputs, self.num_classes, self.head)
