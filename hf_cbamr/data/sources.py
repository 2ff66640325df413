"""Load a benchmark or a user's data."""

import os
from pathlib import Path

from datasets import DatasetDict

from .archives import extract, is_archive
from .assemble import assemble
from .benchmarks import BENCHMARKS


def load_benchmark(
    name: str,
    data_dir: str | Path | None = None,
    *,
    seed: int = 42,
    calibration_size: float = 0.0,
    reverse: bool = False,
    skip_unreadable: bool = False,
) -> DatasetDict:
    """Load a named benchmark."""
    benchmark = BENCHMARKS[name]
    folder = Path(data_dir or Path(os.environ["HF_CBAMR_DATA"], name)).absolute()
    listing = benchmark.read(folder) or benchmark.read(extract(next(filter(is_archive, folder.iterdir()))))
    if listing is None:
        raise FileNotFoundError(f"{folder} does not hold {benchmark.title}.")
    return assemble(
        listing,
        labels=benchmark.labels,
        seed=seed,
        calibration_size=calibration_size,
        reverse=reverse,
        skip_unreadable=skip_unreadable,
    )
