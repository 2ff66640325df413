"""Decision directed acyclic graphs: a binary classifier, or duel, for each pair of classes.

Output d is the log-odds that the higher class wins the d-th pair in `torch.triu_indices` order. A walk through the
graph starts at (lowest, highest) and drops the loser until one class is left.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cuts import normalized


def _duel(low: int | Tensor, high: int | Tensor, num_classes: int) -> int | Tensor:
    return low * (2 * num_classes - low - 1) // 2 + high - low - 1


class DuelLoss(nn.Module):
    """The mean, over the duels with a row in the batch, of the binary cross-entropy on their two classes."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        low, high = torch.triu_indices(self.num_classes, self.num_classes, 1, device=labels.device)
        is_high = labels == high[:, None]
        takes_part = is_high | (labels == low[:, None])
        losses = functional.binary_cross_entropy_with_logits(logits.float().T, is_high.float(), reduction="none")
        of_duels = (losses * normalized(takes_part)).sum(-1)
        return (of_duels * normalized(takes_part.any(-1))).sum()


def walk_score(logits: Tensor, num_classes: int) -> Tensor:
    """CR-DDAG: the class that the walk ends at, plus the last duel's probability to order ties."""
    low = torch.zeros(len(logits), 1, dtype=torch.long, device=logits.device)
    for span in range(num_classes - 1, 0, -1):
        duel = logits.gather(1, torch.as_tensor(_duel(low, low + span, num_classes)))
        low = low + (duel > 0)
    return (low + duel.sigmoid())[:, 0]


def flow_log_probabilities(logits: Tensor, num_classes: int) -> Tensor:
    """PR-DDAG: each class's log-probability when probability flows down both branches of every duel."""
    reach = logits.new_zeros(len(logits), 1)
    for span in range(num_classes - 1, 0, -1):
        low = torch.arange(num_classes - span, device=logits.device)
        duels = logits[:, _duel(low, low + span, num_classes)]
        keep_low = reach + functional.logsigmoid(-duels)
        drop_low = reach + functional.logsigmoid(duels)
        between = torch.logaddexp(keep_low[:, 1:], drop_low[:, :-1])
        reach = torch.cat([keep_low[:, :1], between, drop_low[:, -1:]], dim=1)
    return reach
