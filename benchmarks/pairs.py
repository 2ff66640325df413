"""Exact evaluation of all pairs against the embeddings' matrix product: time and peak memory."""

import argparse
import resource
import sys
from functools import partial

import numpy as np
from _timing import print_table, time_in_turn

from hf_cbamr.pairs import evaluate_pairs


def lfw_like(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Float32 embeddings of many identities with one row and a few with hundreds."""
    rng = np.random.default_rng(0)
    weights = np.arange(1, rows + 1) ** -0.75
    identities = rng.choice(rows, rows, p=weights / weights.sum())
    centres, noise = rng.standard_normal((2, rows, width), dtype=np.float32)
    return centres[identities] + noise * width**0.25 / 2, identities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=13_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--fpr", type=float, default=0.01)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    embeddings, identities = lfw_like(args.rows, args.width)
    evaluate = partial(evaluate_pairs, embeddings, identities, args.fpr)

    evaluate()
    # Read before the product, which alone would set the peak. macOS counts bytes and Linux kilobytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{args.rows:,} x {args.width} embeddings, FPR {args.fpr:g}. Peak process memory: {peak / 1e9:.2f} GB.\n")

    rivals = {
        "float32 product": lambda: embeddings @ embeddings.T,
        "`evaluate_pairs`": evaluate,
        "`evaluate_pairs` without the interval": partial(evaluate, num_resamples=0),
    }
    times = time_in_turn(rivals, args.rounds)
    rows = [[name, f"{seconds:.2f}", f"{seconds / times['float32 product']:.1f}"] for name, seconds in times.items()]
    print_table(["", "Seconds", "Times the product"], rows)


if __name__ == "__main__":
    main()
