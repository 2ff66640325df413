"""In a table of one column, a cell that spells the header may be an input."""

import pandas as pd
import pytest

from hf_cbamr.data.readers.tables import read_table, stream_rows

each_reader = pytest.mark.parametrize("read", [read_table, lambda path: pd.concat(stream_rows(path, name="it"))])


@each_reader
def test_a_text_that_spells_the_header_is_kept(read, tmp_path):
    (tmp_path / "it.csv").write_text("text\ncall me\nText\n12\ntext me\n")
    assert read(tmp_path / "it.csv")["text"].tolist() == ["call me", "Text", "12", "text me"]


@each_reader
@pytest.mark.parametrize("cells", [["score", "0.5", "0.7"], ["image", "a.png", "b.png"]])
def test_among_numbers_or_images_it_is_a_repeat(read, cells, tmp_path):
    header, *values = cells
    (tmp_path / "it.csv").write_text("\n".join(cells + cells))
    with pytest.warns(UserWarning, match="repeat of the header"):
        assert read(tmp_path / "it.csv")[header].tolist() == values + values
