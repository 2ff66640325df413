"""Two-sample U-statistics over workers that see only their own share of the data (Vogel et al., 2019)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..metrics.inputs import to_numpy
from .items import check_count, check_features
from .scoring import BLOCK_SIZE


def partitioned_mean(
    kernel: Callable[[np.ndarray, np.ndarray], Any],
    first: Any,
    second: Any,
    *,
    num_workers: int = 1,
    num_partitions: int = 1,
    pairs_per_worker: int | None = None,
    seed: int = 0,
    accelerator: Any = None,
) -> float:
    """An unbiased estimate of the mean of `kernel(x, z)` over all x in `first` and z in `second`.

    Both samples are dealt out among the workers, each averages the kernel over its own pairs, and the result is the
    mean over workers and partitions. The defaults give the complete statistic.

    Args:
        kernel: Maps two arrays of n items to the n values of their pairs; `np.greater` gives an AUC.
        first: The first sample, with one item per row.
        second: The second sample.
        num_workers: The number of shares. It need not equal the number of processes.
        num_partitions: How many times the data are dealt afresh.
        pairs_per_worker: Draw this many of a worker's pairs with replacement, instead of taking all.
        seed: Seeds partitions and pairs. The result does not depend on the number of processes.
        accelerator: An `accelerate.Accelerator`, whose processes then divide the workers among them. Every process
            must call with the same arguments, and every one gets the result.
    """
    first, second = to_numpy(first, "first"), to_numpy(second, "second")
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise ValueError("The samples hold NaN or infinite values. Drop those rows.")
    _check_design(len(first), len(second), num_workers, num_partitions, pairs_per_worker)
    rng, total = np.random.default_rng(seed), 0.0
    for _ in range(num_partitions):
        first_order, second_order = rng.permutation(len(first)), rng.permutation(len(second))
        pair_seed = rng.integers(2**63)
        for worker in _own_workers(num_workers, accelerator):
            x, z = first[first_order[worker::num_workers]], second[second_order[worker::num_workers]]
            total += _local_mean(kernel, x, z, pairs_per_worker, [int(pair_seed), worker])
    mean = float(_sum_over_processes(np.array(total), accelerator)) / (num_workers * num_partitions)
    if not np.isfinite(mean):
        raise ValueError("kernel returned NaN or infinite values. Return a finite value for every pair.")
    return mean


def partitioned_variance(
    components: tuple[float, float, float],
    sizes: tuple[int, int],
    *,
    num_workers: int = 1,
    num_partitions: int = 1,
    pairs_per_worker: int | None = None,
) -> float:
    """The variance of `partitioned_mean` over fresh samples; exact when the workers divide both sizes.

    Args:
        components: The variances of E[h | X], of E[h | Z] and of the kernel h itself.
        sizes: The lengths of the two samples.
    """
    (v1, v2, v), (n, m) = components, sizes
    _check_design(n, m, num_workers, num_partitions, pairs_per_worker)
    if not (v1 >= 0 and v2 >= 0 and v1 + v2 <= v * (1 + 1e-9)):
        raise ValueError(f"components must be variances (v1, v2, v) with v1 + v2 <= v, but are {components}.")
    interaction = (v - v1 - v2) / (n * m)
    complete, lost_pairs = v1 / n + v2 / m + interaction, (num_workers - 1) * interaction
    variance = complete + lost_pairs / num_partitions
    if pairs_per_worker is not None:
        variance += (v / num_workers - complete - lost_pairs) / (num_partitions * pairs_per_worker)
    return variance


def partitioned_sgd(
    positives: Any,
    negatives: Any,
    *,
    num_workers: int = 100,
    pairs_per_worker: int = 100,
    repartition_every: int | None = 25,
    num_steps: int = 5000,
    learning_rate: float = 0.01,
    momentum: float = 0.9,
    penalty: float = 0.025,
    seed: int = 0,
    accelerator: Any = None,
) -> np.ndarray:
    """The weights w of a linear score that ranks `positives` above `negatives`.

    Each step averages the workers' gradients of max(0, 1 - w.x + w.z) + penalty |w|^2 on pairs of their own rows.
    The rows are drawn afresh, with replacement, every `repartition_every` steps; None keeps the first draw.
    `accelerator` works as in `partitioned_mean`.
    """
    samples = check_features(positives, "positives"), check_features(negatives, "negatives")
    if samples[0].shape[1] != samples[1].shape[1]:
        raise ValueError(f"positives has {samples[0].shape[1]} features and negatives {samples[1].shape[1]}.")
    _check_design(len(samples[0]), len(samples[1]), num_workers, 1, pairs_per_worker)
    check_count(num_steps, "num_steps")
    period = num_steps if repartition_every is None else check_count(repartition_every, "repartition_every")
    rng, own = np.random.default_rng(seed), np.array(_own_workers(num_workers, accelerator), dtype=np.int64)
    weights, velocity = np.zeros((2, samples[0].shape[1]))
    for step in range(num_steps):
        if step % period == 0:
            shares = [rng.integers(len(rows), size=(num_workers, len(rows) // num_workers)) for rows in samples]
        picks = [rng.integers(share.shape[1], size=(num_workers, pairs_per_worker))[own] for share in shares]
        x, z = (
            rows[share[own[:, None], pick].ravel()] for rows, share, pick in zip(samples, shares, picks, strict=True)
        )
        gaps = x - z
        hinge = _sum_over_processes(-gaps[gaps @ weights < 1].sum(axis=0), accelerator)
        velocity = momentum * velocity + hinge / (num_workers * pairs_per_worker) + 2 * penalty * weights
        weights = weights - learning_rate * velocity
    return weights


def _check_design(n: int, m: int, num_workers: int, num_partitions: int, pairs_per_worker: int | None) -> None:
    if check_count(num_workers, "num_workers") > min(n, m):
        raise ValueError(
            f"Samples of {n} and {m} items leave some of {num_workers} workers no pair. Use fewer workers."
        )
    check_count(num_partitions, "num_partitions")
    if pairs_per_worker is not None:
        check_count(pairs_per_worker, "pairs_per_worker")


def _local_mean(
    kernel: Callable[..., Any], x: np.ndarray, z: np.ndarray, sampled: int | None, seed: list[int]
) -> float:
    count, total = sampled or len(x) * len(z), 0.0
    rng = np.random.default_rng(seed) if sampled else None
    step = max(1, BLOCK_SIZE // max(x[0].size, z[0].size))
    for start in range(0, count, step):
        pairs = np.arange(start, min(count, start + step))
        if rng is not None:
            pairs = rng.integers(len(x) * len(z), size=len(pairs))
        values = to_numpy(kernel(x[pairs // len(z)], z[pairs % len(z)]), "kernel's result")
        if values.shape != pairs.shape:
            raise ValueError(f"kernel returned shape {values.shape} for {len(pairs)} pairs: return one value each.")
        total += values.sum(dtype=np.float64)
    return total / count


def _own_workers(num_workers: int, accelerator: Any) -> range:
    if accelerator is None:
        return range(num_workers)
    return range(accelerator.process_index, num_workers, accelerator.num_processes)


def _sum_over_processes(values: np.ndarray, accelerator: Any) -> np.ndarray:
    if accelerator is None or accelerator.num_processes == 1:
        return values
    import torch  # not at the top: one process needs only NumPy

    return accelerator.reduce(torch.as_tensor(values, device=accelerator.device), "sum").cpu().numpy()
