"""Thresholds from a million scores, as a function and as a command, against reading the file and sorting each cut."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from _timing import print_table, time_in_turn

from hf_cbamr import calibrate

CUTS = ["cut_0", "cut_1", "cut_2"]


def with_pandas(path: Path) -> None:
    np.sort(pd.read_csv(path)[CUTS].to_numpy(), axis=0)


def with_the_function(path: Path) -> None:
    table = pd.read_csv(path)
    calibrate(table["label"], table[CUTS], fpr=0.01)


def with_the_command(path: Path) -> None:
    flags = ["--fpr", "0.01", "--output_dir", str(path.with_suffix("")), "--overwrite"]
    subprocess.run([sys.executable, "-m", "hf_cbamr", "calibrate", path, *flags], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rng = np.random.default_rng(0)
    rows = parser.parse_args().rows
    labels = rng.integers(len(CUTS) + 1, size=rows)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scores.csv")
        pd.DataFrame({"label": labels} | {cut: rng.normal(labels) for cut in CUTS}).to_csv(path, index=False)
        rivals = {
            "pandas' `read_csv` and a sort per cut": lambda: with_pandas(path),
            "`read_csv` and `calibrate()`": lambda: with_the_function(path),
            "`hf-cbamr calibrate`, with its report": lambda: with_the_command(path),
        }
        seconds = time_in_turn(rivals, rounds=2)
    least = next(iter(seconds.values()))
    print_table(["Route", "Seconds", "Ratio"], ([k, f"{v:.2f}", f"{v / least:.1f}"] for k, v in seconds.items()))


if __name__ == "__main__":
    main()
