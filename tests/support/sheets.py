"""Answer the sheets of `select` from known labels."""

import numpy as np
import pandas as pd

from hf_cbamr import workflows


def read_sheet(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def fill_in(path, truth, by="id", **how):
    """Label the open rows of a sheet from `select`."""
    sheet = read_sheet(path)
    answers = sheet[by].str.lstrip("'").map(truth)
    sheet.assign(label=sheet["label"].where(sheet["label"] != "", answers)).to_csv(path, index=False, **how)


def label_all(truth, *sources, by="id", **options):
    for _ in range(12):
        selection = workflows.select(*sources, **options)
        if selection.ranker:
            return selection
        fill_in(selection.sheet, truth, by)
    raise AssertionError("select does not end")


def scored_messages(count=400):
    """A pool without ids, and each text's true class. Both come from formulas."""
    rows = np.arange(count)
    is_case = rows % 10 == 0
    pool = pd.DataFrame({"text": [f"message {row}" for row in rows], "score": rows * 7919 % 401 + 250 * is_case})
    return pool, dict(zip(pool["text"], np.where(is_case, "bad", "ok").tolist(), strict=True))
