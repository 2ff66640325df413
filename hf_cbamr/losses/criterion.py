"""CBA-MR for a training loop that calls `criterion(output, target)`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .cbamr import CBAMRLoss
from .heads import find_head

_CALLS = "_cbamr_calls"
_CALLS_TO_KEEP = 4  # a loop may run several views of a batch before it asks for their losses


class CBAMRCriterion(nn.Module):
    """`CBAMRLoss` that takes the embeddings from the model's head itself.

    It follows the model's device and mode, so validation does not change its cache. Its defaults are the Trainer's.

    Args:
        model: Any model whose output is that of a linear head: M - 1 cut scores, or one shared score. It may have
            adapters, or be wrapped for several processes or for compilation.
        num_classes: The number of ordered classes, M.
        fpr: The target false positive rate.
        **options: The other arguments of `CBAMRLoss`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> criterion = CBAMRCriterion(model, num_classes=3, fpr=0.05)
        >>> criterion(model(torch.randn(6, 4)), torch.tensor([0, 0, 1, 1, 2, 2])).backward()
    """

    def __init__(self, model: nn.Module, num_classes: int, fpr: float = 0.01, **options: Any) -> None:
        super().__init__()
        head = find_head(model, widths=(1, num_classes - 1))
        outputs, width = head.weight.shape[:2]
        if outputs not in (1, num_classes - 1):
            raise ValueError(
                f"The model has {outputs} outputs, but {num_classes} classes have {num_classes - 1} cuts. "
                f"Create it with num_classes={num_classes - 1}."
            )
        options = {"rank_by": "score", "pointwise_weight": 4.0, **options}
        self.loss = CBAMRLoss(num_classes, width, fpr, **options)
        self._heads = (head,)  # in a tuple, so that the model's weights do not become this module's
        self._latest_seen: _Call | None = None
        setattr(head, _CALLS, ())
        head.register_forward_hook(_remember_call)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            output: What one of the model's latest calls returned.
            target: Class indices in rank order, or soft labels with a column for each class.

        Returns:
            The loss, as a float32 scalar.
        """
        [head] = self._heads
        self.loss.to(output.device).train(head.training and torch.is_grad_enabled())
        embeddings = self._embeddings_of(output, getattr(head, _CALLS))
        if embeddings is not None:
            return self.loss(output, target, embeddings, head)
        if output.requires_grad:
            raise ValueError(
                "This output is not from the latest calls of the model that the criterion was made for. To train a "
                "copy of that model, give it a criterion of its own."
            )
        return self.loss.within_batch(output, target)  # validation of a copy, such as an EMA

    def _embeddings_of(self, output: Tensor, calls: tuple["_Call", ...]) -> Tensor | None:
        """Those of the call that gave this very tensor. One that was changed on the way belongs to the latest."""
        if not calls:
            return None
        is_new = calls[-1] is not self._latest_seen
        self._latest_seen = calls[-1]
        for call in calls:
            if call.output.data_ptr() == output.data_ptr() and len(call.output) == len(output):
                return call.embeddings
        if is_new and len(calls[-1].output) == len(output):
            return calls[-1].embeddings
        return None


class _Call(NamedTuple):
    embeddings: Tensor
    output: Tensor


def _remember_call(head: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """On the head itself, so that a copy of the model keeps its own."""
    earlier = getattr(head, _CALLS)
    call = _Call(inputs[0].detach().flatten(1), output.detach())
    setattr(head, _CALLS, (*earlier, call)[-_CALLS_TO_KEEP:])
