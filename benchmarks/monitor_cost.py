"""What a first run of the monitor costs for a table and for a log, and for ten times their rows."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from _timing import print_table

from hf_cbamr import Ranker, workflows
from hf_cbamr.ranker.ranker import decider_of
from hf_cbamr.scorers.scoring import score_each
from hf_cbamr.service.log import Answered, Log

ROUNDS = 3


def rows_of(size: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    labels = (rng.random(size) < 0.1).astype(int)
    return pd.DataFrame({"id": [f"r{row}" for row in range(size)], "label": labels, "score": rng.normal(3 * labels)})


def write_traffic(ranker: Ranker, size: int, folder: Path) -> dict[str, Path]:
    rows = rows_of(size, 1)
    paths = {kind: folder / f"{kind}{size}.csv" for kind in ("Table", "Labelled table")}
    rows.drop(columns="label").to_csv(paths["Table"], index=False)
    rows.to_csv(paths["Labelled table"], index=False)
    scored = list(score_each(ranker.scorer, rows, 256, False, with_statistics=True))
    paths["Log"] = folder / f"log{size}.jsonl"
    Log(paths["Log"], ranker).write([Answered(scored, None, list(map(decider_of(ranker).of_row, scored)))])
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    few = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranker = workflows.calibrate(rows_of(3000, 0), fpr=0.05, output_dir=folder / "ranker").ranker
        watches = (folder / f"watch{number}" for number in itertools.count())

        def seconds(path: Path) -> float:
            start = time.process_time()
            workflows.monitor(ranker, path, output_dir=next(watches))
            return time.process_time() - start

        small = write_traffic(ranker, few, folder)
        large = write_traffic(ranker, 10 * few, folder)
        table = []
        for kind in small:
            seconds(small[kind])
            rounds = [(seconds(small[kind]), seconds(large[kind])) for _ in range(ROUNDS)]
            for_few, for_many = np.median(rounds, axis=0)
            table.append([kind, f"{for_few:.2f}", f"{for_many:.2f}", f"{for_many / for_few:.1f}"])
    print_table(["CPU seconds", f"{few:,} rows", f"{10 * few:,} rows", "Ratio"], table)


if __name__ == "__main__":
    main()
