"""ELPV: electroluminescence images of solar cells, with four probabilities of a defect."""

from pathlib import Path

from ..rows import Listing, Row
from .base import Benchmark, Files


def _read(files: Files) -> Listing | None:
    tables = [path for name, path in files.items() if name.rpartition("/")[2] == "labels.csv"]
    if not tables:
        return None
    table = Path(tables[0])
    rows = []
    # Despite its name, the file has no header and no commas.
    for number, line in enumerate(table.read_text(encoding="utf-8").splitlines(), start=1):
        if line.strip():
            try:
                name, probability, cell_type = line.split()
                label = f"{float(probability):.0%}"
            except ValueError as error:
                raise ValueError(f"{table}, line {number}: expected ELPV's path, probability and type.") from error
            rows.append(Row(name, str(table.parent / name), label, groups=(cell_type,)))
    return Listing(rows, group_names=ELPV.groups)


ELPV: Benchmark = Benchmark(
    title="ELPV",
    labels=("0%", "33%", "67%", "100%"),
    cache_size=256,
    terms="The ELPV images (Buerhop-Lutz, Deitsch and others) are under CC BY-NC-SA 4.0: non-commercial use only.",
    homepage="https://github.com/zae-bayern/elpv-dataset",
    citation=(
        "Buerhop-Lutz, Deitsch and others. A Benchmark for Visual Identification of Defective Solar Cells in "
        "Electroluminescence Imagery. EU PVSEC, 2018."
    ),
    license="cc-by-nc-sa-4.0",
    allows_public_models=True,
    read=_read,
    fetch="the package with `pip install elpv-dataset`, which is all it takes, or its labels.csv and images/",
    archives=r"elpv",
    groups=("cell_type",),
    package="elpv_dataset",
)
