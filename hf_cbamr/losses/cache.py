"""A first-in first-out store of embeddings for each class."""

import torch
from torch import Tensor, nn


class EmbeddingCache(nn.Module):
    """The latest `size` embeddings of classes 0 to `num_classes` - 1.

    Every shape is fixed and no value is read on the host, so a GPU never waits. Rows that are not to be kept are
    written, as zeros, to one spare slot at the end.
    """

    embeddings: Tensor
    norms: Tensor
    pushed: Tensor

    def __init__(self, num_classes: int, size: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.size = size
        self.spare_slot = num_classes * size
        self.register_buffer("embeddings", torch.zeros(self.spare_slot + 1, embedding_dim))
        self.register_buffer("norms", torch.zeros(self.spare_slot + 1))
        self.register_buffer("pushed", torch.zeros(num_classes, dtype=torch.long))

    def filled(self) -> Tensor:
        """Which slots hold an embedding, shape (classes, size)."""
        return torch.arange(self.size, device=self.pushed.device) < self.pushed[:, None]

    @torch.no_grad()
    def push(self, embeddings: Tensor, labels: Tensor, accept: Tensor) -> Tensor:
        """Store the rows where `accept` holds and whose class is cached. Returns each row's slot."""
        member = (labels[:, None] == torch.arange(self.num_classes, device=labels.device)) & accept[..., None]
        arrival = self.pushed + member.cumsum(0) - 1
        self.pushed += member.sum(0)
        # A batch may hold more rows of a class than the cache does; its latest win.
        kept = member & (arrival >= self.pushed - self.size)
        is_kept = kept.any(1)
        slots = torch.where(is_kept, labels * self.size + (arrival * kept).sum(1) % self.size, self.spare_slot)
        rows = torch.where(is_kept[:, None], embeddings, 0).to(self.embeddings.dtype)
        self.embeddings.index_copy_(0, slots, rows)
        self.norms.index_copy_(0, slots, rows.norm(dim=1))
        return slots
