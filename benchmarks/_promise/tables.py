"""The ways in which real tables are untidy. Each function returns a new table."""

import numpy as np
import pandas as pd

from .population import LEVELS, SITES

SUBJECT_COLUMNS = ("user_id", "author", "lesion_id", "patient_code", "customer_id", "patient_id")
_MOST_COPIES = 8


def with_subjects(table: pd.DataFrame, rows: pd.DataFrame, column: str, batch: str = "") -> pd.DataFrame:
    return table.assign(**{column: [f"U{batch}{subject}" for subject in rows.subject]})


def with_sites(table: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    return table.assign(site=np.array(SITES)[rows.site])


def with_harmless_columns(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Their values repeat, but tie no rows together."""
    return table.assign(site_id=rng.integers(4, size=len(table)), category_id=rng.integers(30, size=len(table)))


def with_ids(table: pd.DataFrame, prefix: str = "", column: str = "id") -> pd.DataFrame:
    return table.assign(**{column: [f"{prefix}{number}" for number in range(1, len(table) + 1)]})


def with_copies(table: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Each record several times, as a join leaves it."""
    copies = table.loc[table.index.repeat(rng.integers(1, _MOST_COPIES + 1, len(table)))]
    return copies.sample(frac=1, random_state=rng)


def with_mixed_case(table: pd.DataFrame, column: str, rng: np.random.Generator) -> pd.DataFrame:
    is_lowered = rng.random(len(table)) < 0.5
    return table.assign(**{column: table[column].mask(is_lowered, table[column].str.lower())})


def with_empty_cells(table: pd.DataFrame, column: str, is_empty: np.ndarray) -> pd.DataFrame:
    return table.assign(**{column: table[column].mask(is_empty, "")})


def is_hard(rows: pd.DataFrame) -> np.ndarray:
    """The harmless rows that score like cases, which a labeller would skip and a model would pick."""
    return (rows.label == 0).to_numpy() & (LEVELS[rows.level] > 1)


def memorised(rows: pd.DataFrame, is_learnt: np.ndarray) -> pd.DataFrame:
    """The rows as a model scores them that has learnt some by heart: these lie further on their own side."""
    steps = 30 * (rows.label - 1) * (is_learnt & ~rows.is_stock)
    return rows.assign(level=np.clip(rows.level + steps, 0, len(LEVELS) - 1))
