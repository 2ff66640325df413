"""The loss's forward and backward pass with a full cache, against the one matrix product that it needs."""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from _timing import print_table, time_in_turn, waiter
from torch import nn

from hf_cbamr import CBAMRLoss

WIDTH = 2560


def full_loss(classes: int, width: int, device: str, **options: object) -> CBAMRLoss:
    loss = CBAMRLoss(classes, width, **options).to(device)
    loss.cache.embeddings.normal_()
    loss.cache.norms.copy_(loss.cache.embeddings.norm(dim=1))
    loss.cache.pushed.fill_(loss.cache.size)
    return loss


def step(loss: Callable, device: str, batch: int = 64, classes: int = 7, outputs: int = 6) -> Callable[[], None]:
    head = nn.Linear(WIDTH, outputs, device=device)
    embeddings = torch.randn(batch, WIDTH, device=device, requires_grad=True)
    labels = torch.arange(batch, device=device) % classes
    return lambda: loss(head(embeddings), labels, embeddings, head).backward()


def libauc_loss(device: str) -> Callable:
    from libauc.losses import pAUC_DRO_Loss

    cuts = [pAUC_DRO_Loss(64, device=device) for _ in range(6)]
    index = torch.arange(64, device=device)
    return lambda scores, labels, *_: sum(
        loss(scores[:, cut].sigmoid(), (labels > cut).float(), index) for cut, loss in enumerate(cuts)
    )


def peak_megabytes(device: str, classes: int, batch: int, cache_size: int) -> tuple[float, float]:
    """The memory before the loss exists, and its peak over two steps. Run it in a new process."""

    def peak() -> float:
        if device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return torch.accelerator.max_memory_allocated() / 2**20

    before = peak()
    run = step(full_loss(classes, WIDTH, device, cache_size=cache_size), device, batch, classes, classes - 1)
    for _ in range(2):
        run()
    return before, peak()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device

    rows = []
    for classes, batch, cache_size in ((7, 64, 1024), (7, 64, 10240), (100, 256, 1024)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, after = pool.submit(peak_megabytes, device, classes, batch, cache_size).result()
        rows.append([classes, batch, cache_size, f"{after - before:.0f}", f"{after:.0f}"])
    print_table(["Classes", "Batch", "Cache", "MB for the loss", "MB for the process"], rows)

    left = torch.randn(64, WIDTH, device=device)
    right = torch.randn(6144, WIDTH, device=device)
    seconds = time_in_turn(
        {
            "64 x 2560 x 6144 product": lambda: left @ right.T,
            "CBA-MR, shared score": step(full_loss(7, WIDTH, device), device, outputs=1),
            "CBA-MR, score per cut": step(full_loss(7, WIDTH, device), device),
            "CBA-MR, score per cut, ten times the cache": step(full_loss(7, WIDTH, device, cache_size=10240), device),
            "CBA-MR, the trainer's default": step(
                full_loss(7, WIDTH, device, rank_by="score", pointwise_weight=4), device
            ),
            "LibAUC's pAUC, per cut": step(libauc_loss(device), device),
        },
        rounds=20,
        wait=waiter(device),
    )
    product = next(iter(seconds.values()))
    print_table(
        ["Loss", "ms", "Times the product"], ([k, f"{1e3 * v:.1f}", f"{v / product:.2f}"] for k, v in seconds.items())
    )


if __name__ == "__main__":
    main()
