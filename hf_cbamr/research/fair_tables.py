"""Adult and COMPAS, read from their publishers' files and prepared as in Vogel, Bellet and Clémençon (2021)."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

_ADULT_COLUMNS = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education_num",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital_gain",
    "capital_loss",
    "hours_per_week",
    "native_country",
    "income",
]
# The file has decile_score twice, and the published experiment kept both.
_COMPAS_FEATURES = [
    "age",
    "juv_fel_count",
    "juv_misd_count",
    "priors_count",
    "decile_score",
    "decile_score.1",
    "v_decile_score",
    "race",
    "c_charge_degree",
]
_SOURCES = {
    "adult": "https://archive.ics.uci.edu/dataset/2/adult",
    "compas": "https://github.com/propublica/compas-analysis",
}


@dataclass(frozen=True)
class Table:
    """Numeric features, 0/1 labels and group names."""

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.features[rows], self.labels[rows], self.groups[rows])


def load_adult(data_dir: str | Path | None = None) -> tuple[Table, Table]:
    """Return the official training and test rows. Positive means an income above $50,000; the groups are the sexes."""
    train = _read_adult(_find("adult", "adult.data", data_dir))
    test = _read_adult(_find("adult", "adult.test", data_dir))
    rows = pd.concat([train, test])
    table = Table(
        features=pd.get_dummies(rows.drop(columns=["fnlwgt", "income"])).to_numpy(dtype=np.float64),
        labels=(rows["income"] == ">50K").to_numpy(dtype=np.int64),
        groups=rows["sex"].to_numpy(),
    )
    is_train = np.arange(len(rows)) < len(train)
    return table.take(is_train), table.take(~is_train)


def load_compas(data_dir: str | Path | None = None) -> tuple[Table, Table]:
    """Return a fixed 80/20 split. Positive means reoffending; the groups are African-Americans and everyone else."""
    path = _find("compas", "compas-scores.csv", data_dir)
    rows = _read_csv(path)
    needed = [*_COMPAS_FEATURES, "days_b_screening_arrest", "is_recid", "c_jail_in", "c_jail_out"]
    missing = [name for name in needed if name not in rows]
    if missing:
        raise ValueError(f"{path} lacks the columns {missing}. Get the file from {_SOURCES['compas']}.")
    rows = rows[(rows["days_b_screening_arrest"].abs() <= 30) & (rows["is_recid"] >= 0)]
    rows = rows[rows["c_charge_degree"] != "O"]
    days_in_jail = (pd.to_datetime(rows["c_jail_out"]) - pd.to_datetime(rows["c_jail_in"])).dt.days
    table = Table(
        features=pd.get_dummies(rows[_COMPAS_FEATURES].assign(days_in_jail=days_in_jail)).to_numpy(dtype=np.float64),
        labels=rows["is_recid"].to_numpy(dtype=np.int64),
        groups=np.where(rows["race"] == "African-American", "African-American", "Other"),
    )
    train, test = train_test_split(np.arange(len(rows)), test_size=0.2, random_state=42)
    return table.take(train), table.take(test)


def _read_adult(path: Path) -> pd.DataFrame:
    # The test file opens with a line that starts with "|" and ends its labels with a dot.
    rows = _read_csv(path, names=_ADULT_COLUMNS, skipinitialspace=True, comment="|", dtype={"income": str})
    rows["income"] = rows["income"].str.rstrip(".")
    if rows.empty or not rows["income"].isin([">50K", "<=50K"]).all():
        raise ValueError(f"Not every row of {path} ends in >50K or <=50K. Get the file from {_SOURCES['adult']}.")
    return rows


def _read_csv(path: Path, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(path, **options)
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a table ({error}). Download it again.") from error


def _find(dataset: str, name: str, data_dir: str | Path | None) -> Path:
    folder = data_dir or os.environ.get("HF_CBAMR_DATA")
    if folder:
        root = Path(folder).expanduser()
        for path in (root / name, root / dataset / name):
            if path.is_file():
                return path
    where = f" in {folder}" if folder else ""
    raise FileNotFoundError(
        f"Found no {name}{where}. Download it from {_SOURCES[dataset]} "
        "and name its folder with --data_dir or HF_CBAMR_DATA."
    )
