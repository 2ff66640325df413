"""Answer the sheets of `select` from known labels."""

import pandas as pd

from hf_cbamr import workflows


def fill_in(path, truth, **how):
    """Label the open rows of a sheet from `select`."""
    sheet = pd.read_csv(path, dtype=str, keep_default_na=False)
    answers = sheet["id"].str.lstrip("'").map(truth)
    sheet.assign(label=sheet["label"].where(sheet["label"] != "", answers)).to_csv(path, index=False, **how)


def label_all(truth, *sources, **options):
    for _ in range(12):
        if (selection := workflows.select(*sources, **options)).ranker:
            return selection
        fill_in(selection.sheet, truth)
    raise AssertionError("select does not end")
