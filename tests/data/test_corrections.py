"""An audit's corrections stay usable while the data changes."""

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from hf_cbamr.data.audit_list import AUDIT_SHEET, write_audit_list
from hf_cbamr.data.checks import fingerprints_of
from hf_cbamr.data.corrections import with_corrections
from hf_cbamr.data.label_store import LabelStore, RowKey


def splits_of(texts):
    rows = Dataset.from_dict({"id": [str(row) for row in range(len(texts))], "text": texts})
    return DatasetDict(train=rows.add_column("label", [0] * len(texts), feature=ClassLabel(names=["fine", "toxic"])))


def audited(folder, texts, corrected):
    found = fingerprints_of(splits_of(texts)["train"])
    listed = {RowKey(str(row), one.content): {"label": "fine"} for row, one in enumerate(found)}
    write_audit_list(LabelStore(folder, AUDIT_SHEET), listed)
    path = folder / "audit.csv"
    pd.read_csv(path, dtype=str).assign(corrected=corrected).to_csv(path, index=False)
    return str(path)


def labels_after(texts, path):
    return list(with_corrections(splits_of(texts), path)["train"]["label"])


def test_corrections_of_rows_that_have_left_are_named_together_and_wait_for_them(tmp_path):
    texts = ["one", "two", "three", "four"]
    path = audited(tmp_path, texts, ["toxic", "toxic", "toxic", ""])
    with pytest.warns(UserWarning, match=r"2 corrections .* left the data: 0, 1"):
        assert labels_after(texts[2:], path) == [1, 0]
    assert labels_after(texts, path) == [1, 1, 1, 0]
    with pytest.raises(ValueError, match="lists other data"):
        labels_after(["five", "six"], path)


def test_skip_leaves_a_row_as_it_is(tmp_path):
    texts = ["one", "two"]
    assert labels_after(texts, audited(tmp_path, texts, ["Skip", "toxic"])) == [0, 1]


def test_a_correction_that_is_no_class_is_named_with_its_file_and_row(tmp_path):
    texts = ["one", "two"]
    with pytest.raises(ValueError, match=r"audit.csv.* has 'toxc' for '1'\. .*fine, toxic"):
        labels_after(texts, audited(tmp_path, texts, ["toxic", "toxc"]))


def test_a_correction_reaches_the_copies_of_a_row_that_has_moved(tmp_path):
    texts = ["one", "two", "one"]
    path = audited(tmp_path, texts, ["toxic", "", ""])
    with pytest.warns(UserWarning, match="all copies"):
        assert labels_after(["new", *texts], path) == [0, 1, 0, 1]
