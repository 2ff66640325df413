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

    Returns:
        The estimate.

    Examples:
        >>> partitioned_mean(np.greater, [2, 4], [1, 3])
        0.75
    """
    first = to_numpy(first, "first")
    second = to_numpy(second, "second")
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        raise ValueError("The samples hold NaN or infinite values. Drop those rows.")
    _check_design(len(first), len(second), num_workers, num_partitions, pairs_per_worker)
    rng = np.random.default_rng(seed)
    total = 0.0
    for _ in range(num_partitions):
        first_order = rng.permutation(len(first))
        second_order = rng.permutation(len(second))
        pair_seed = int(rng.integers(2**63))
        for worker in _own_workers(num_workers, accelerator):
            first_share = first[first_order[worker::num_workers]]
            second_share = second[second_order[worker::num_workers]]
            total += _local_mean(kernel, first_share, second_share, pairs_per_worker, seed=[pair_seed, worker])
    total = float(_sum_over_processes(np.array(total), accelerator))
    mean = total / (num_workers * num_partitions)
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
        num_workers: The number of shares.
        num_partitions: How many times the data are dealt afresh.
        pairs_per_worker: The number of pairs that a worker draws with replacement. None takes all.

    Returns:
        The variance.

    Examples:
        Ten workers see a tenth of all pairs, and dealing the data nine times wins most of that back.

        >>> for num_partitions in (1, 9):
        ...     variance = partitioned_variance((0, 0, 1), (10, 10), num_workers=10, num_partitions=num_partitions)
        ...     print(round(variance, 3))
        0.1
        0.02
    """
    first_variance, second_variance, kernel_variance = components
    first_size, second_size = sizes
    _check_design(first_size, second_size, num_workers, num_partitions, pairs_per_worker)
    fit_in_kernel = first_variance + second_variance <= kernel_variance * (1 + 1e-9)
    if not (first_variance >= 0 and second_variance >= 0 and fit_in_kernel):
        raise ValueError(f"components must be variances (v1, v2, v) with v1 + v2 <= v, but are {components}.")
    interaction = (kernel_variance - first_variance - second_variance) / (first_size * second_size)
    complete = first_variance / first_size + second_variance / second_size + interaction
    from_lost_pairs = (num_workers - 1) * interaction
    variance = complete + from_lost_pairs / num_partitions
    if pairs_per_worker is not None:
        from_one_drawn_pair = kernel_variance / num_workers - complete - from_lost_pairs
        variance += from_one_drawn_pair / (num_partitions * pairs_per_worker)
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
    """Learn a linear score that ranks `positives` above `negatives`, with workers that pair only their own rows.

    Each step averages the workers' gradients of max(0, 1 - w.x + w.z) + penalty |w|^2.

    Args:
        positives: The rows x, of shape (n, D).
        negatives: The rows z, of shape (m, D).
        num_workers: The number of shares. It need not equal the number of processes.
        pairs_per_worker: The pairs that each worker draws in a step.
        repartition_every: Draw the workers' rows afresh, with replacement, after this many steps. None keeps the
            first draw.
        num_steps: The number of gradient steps.
        learning_rate: The size of a step.
        momentum: The share of the last step that the next one keeps.
        penalty: The weight of the squared norm of w.
        seed: Seeds shares and pairs. The result does not depend on the number of processes.
        accelerator: An `accelerate.Accelerator`, as in `partitioned_mean`.

    Returns:
        The weights w, of shape (D,).

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> positives = rng.normal(loc=[1, -1], size=(100, 2))
        >>> negatives = rng.normal(size=(100, 2))
        >>> np.sign(partitioned_sgd(positives, negatives, num_workers=4, num_steps=100)).tolist()
        [1.0, -1.0]
    """
    positives = check_features(positives, "positives")
    negatives = check_features(negatives, "negatives")
    width = positives.shape[1]
    if negatives.shape[1] != width:
        raise ValueError(f"positives has {width} features and negatives {negatives.shape[1]}.")
    _check_design(len(positives), len(negatives), num_workers, 1, pairs_per_worker)
    check_count(num_steps, "num_steps")
    period = num_steps if repartition_every is None else check_count(repartition_every, "repartition_every")

    rng = np.random.default_rng(seed)
    own_workers = np.array(_own_workers(num_workers, accelerator), dtype=np.int64)
    weights = np.zeros(width)
    velocity = np.zeros(width)
    for step in range(num_steps):
        if step % period == 0:
            positive_shares = _draw_shares(len(positives), num_workers, rng)
            negative_shares = _draw_shares(len(negatives), num_workers, rng)
        positive_rows = _draw_from_shares(positive_shares, pairs_per_worker, own_workers, rng)
        negative_rows = _draw_from_shares(negative_shares, pairs_per_worker, own_workers, rng)
        differences = positives[positive_rows] - negatives[negative_rows]
        is_within_margin = differences @ weights < 1
        summed_gradients = _sum_over_processes(-differences[is_within_margin].sum(axis=0), accelerator)
        hinge_gradient = summed_gradients / (num_workers * pairs_per_worker)
        velocity = momentum * velocity + hinge_gradient + 2 * penalty * weights
        weights = weights - learning_rate * velocity
    return weights


def _draw_shares(num_rows: int, num_workers: int, rng: np.random.Generator) -> np.ndarray:
    """Each worker's row numbers, drawn with replacement."""
    return rng.integers(num_rows, size=(num_workers, num_rows // num_workers))


def _draw_from_shares(shares: np.ndarray, count: int, own_workers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`count` row numbers from each of this process's shares. All workers draw, so that processes stay in step."""
    num_workers, share_size = shares.shape
    positions = rng.integers(share_size, size=(num_workers, count))
    return shares[own_workers[:, None], positions[own_workers]].ravel()


def _check_design(
    first_size: int, second_size: int, num_workers: int, num_partitions: int, pairs_per_worker: int | None
) -> None:
    if check_count(num_workers, "num_workers") > min(first_size, second_size):
        raise ValueError(
            f"Samples of {first_size} and {second_size} items leave some of {num_workers} workers no pair. "
            "Use fewer workers."
        )
    check_count(num_partitions, "num_partitions")
    if pairs_per_worker is not None:
        check_count(pairs_per_worker, "pairs_per_worker")


def _local_mean(
    kernel: Callable[..., Any], first: np.ndarray, second: np.ndarray, num_sampled: int | None, seed: list[int]
) -> float:
    """The kernel's mean over one worker's pairs: all of them, or `num_sampled` that are drawn with replacement."""
    num_pairs = len(first) * len(second)
    count = num_sampled or num_pairs
    rng = np.random.default_rng(seed) if num_sampled else None
    step = max(1, BLOCK_SIZE // max(first[0].size, second[0].size))
    total = 0.0
    for start in range(0, count, step):
        pairs = np.arange(start, min(count, start + step))
        if rng is not None:
            pairs = rng.integers(num_pairs, size=len(pairs))
        first_rows, second_rows = np.divmod(pairs, len(second))
        values = to_numpy(kernel(first[first_rows], second[second_rows]), "kernel's result")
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

    tensor = torch.as_tensor(values, device=accelerator.device)
    return accelerator.reduce(tensor, "sum").cpu().numpy()
