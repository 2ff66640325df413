"""Exact evaluation of all pairs against the embeddings' matrix product: time and peak memory."""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from hf_cbamr.pairs import evaluate_pairs


def lfw_like(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Float32 embeddings of many identities with one row and a few with hundreds."""
    rng = np.random.default_rng(0)
    weights = np.arange(1, rows + 1) ** -0.75
    identities = rng.choice(rows, rows, p=weights / weights.sum())
    centres, noise = rng.standard_normal((2, rows, width), dtype=np.float32)
    return centres[identities] + noise * width**0.25 / 2, identities


def fastest(call: Callable[[], object], clock: Callable[[], float], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=13_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--fpr", type=float, default=0.01)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    measure = partial(fastest, clock=time.process_time if args.cpu_time else time.perf_counter, repeats=args.repeats)
    embeddings, identities = lfw_like(args.rows, args.width)

    evaluate = partial(evaluate_pairs, embeddings, identities, args.fpr)
    times = {"without the interval": measure(partial(evaluate, num_resamples=0)), "with it": measure(evaluate)}
    # Read before the product, which alone would set the peak. macOS counts bytes and Linux kilobytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    product = measure(lambda: embeddings @ embeddings.T)

    print(
        f"{args.rows:,} x {args.width} embeddings, FPR {args.fpr:g}. Peak memory of the process: {peak / 1e9:.2f} GB.\n"
    )
    print("| `evaluate_pairs` | Seconds | Times the float32 product |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds:.2f} | {seconds / product:.1f} |")


if __name__ == "__main__":
    main()
