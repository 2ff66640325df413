"""CBA-MR for a training loop that calls `criterion(output, target)`."""

from typing import Any

import torch
from torch import Tensor, nn

from .cbamr import CBAMRLoss
from .heads import find_head

_SEEN = "_cbamr_embeddings"


class CBAMRCriterion(nn.Module):
    """`CBAMRLoss` that takes the embeddings from the model's head itself.

    It follows the model's device and mode, so validation does not change its cache. Its defaults are the Trainer's.

    Args:
        model: Any model whose output is that of a linear head: M - 1 cut scores, or one shared score. It may have
            adapters, or be wrapped for several processes or for compilation.
        num_classes: The number of ordered classes, M.
        fpr: The target false positive rate.
        **options: The other arguments of `CBAMRLoss`.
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
        head.register_forward_pre_hook(_remember_input)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of the model's latest `output`, for class indices in rank order or soft labels."""
        [head] = self._heads
        embeddings = vars(head).pop(_SEEN, None)
        if embeddings is None or len(embeddings) != len(output):
            raise ValueError(
                "This output is not from the latest call of the model that the criterion was made for. Call that model "
                "once before each call of the criterion, and give a copy, such as an EMA, a criterion of its own."
            )
        self.loss.to(output.device).train(head.training and torch.is_grad_enabled())
        return self.loss(output, target, embeddings, head)


def _remember_input(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """On the head itself, so that a copy of the model keeps its own."""
    setattr(head, _SEEN, inputs[0].detach().flatten(1))
