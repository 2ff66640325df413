"""Write a benchmark as a folder that plain `datasets.load_dataset` opens."""

import os
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from datasets.table import embed_table_storage
from huggingface_hub import DatasetCardData
from pyarrow import parquet

from .benchmarks import BENCHMARKS
from .benchmarks.base import Benchmark
from .sources import load_benchmark

_ROWS_PER_GROUP = 100


def save_benchmark(name: str, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a benchmark as a Parquet file per split, with the images inside, and a data set card.

    Most benchmarks' terms do not allow publishing the folder.

    Args:
        name: The benchmark, as in `load_benchmark`.
        folder: Where to write. It must be new or empty.
        **options: The other arguments of `load_benchmark`, except `split`.

    Examples:
        ```python
        save_benchmark("elpv", "elpv_parquet")
        splits = datasets.load_dataset("elpv_parquet")
        ```
    """
    folder = Path(folder)
    if any(folder.glob("*")):
        raise FileExistsError(f"{folder} is not empty. Choose a new folder.")
    if "split" in options:
        raise ValueError("save_benchmark writes all splits. Leave out split.")
    splits: DatasetDict = load_benchmark(name, **options)
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        _write_parquet(rows, folder / f"{split}.parquet")
    (folder / "README.md").write_text(_card(BENCHMARKS[name], splits), encoding="utf-8")


def _write_parquet(rows: Dataset, path: Path) -> None:
    """A few rows at a time: a benchmark's images need not fit in memory."""
    schema = rows.features.arrow_schema
    with parquet.ParquetWriter(path, schema) as writer:
        for table in rows.with_format("arrow").iter(_ROWS_PER_GROUP):
            writer.write_table(embed_table_storage(table.cast(schema)))


def _card(benchmark: Benchmark, splits: DatasetDict) -> str:
    files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
    header = DatasetCardData(
        pretty_name=benchmark.title,
        license=benchmark.license,
        task_categories=["image-classification"],
        configs=[{"config_name": "default", "data_files": files}],
    )
    classes = ", ".join(splits["train"].features["label"].names)
    sizes = ", ".join(f"{len(rows):,} in {split}" for split, rows in splits.items())
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {benchmark.title}",
        f"The images of [{benchmark.title}]({benchmark.homepage}), in these classes in rank order: {classes}.",
        f"The splits are those of hf-cbamr's `load_benchmark`, with {sizes}. Rows with one `subject` are not "
        "independent.",
        f"## Terms\n\n{benchmark.terms}",
        f"## Citation\n\n{benchmark.citation}",
    ]
    return "\n\n".join(sections) + "\n"
