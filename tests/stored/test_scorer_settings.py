"""What earlier formats said about a scorer in other words reaches it as its kind and settings."""

import json

import numpy as np
import pytest
from PIL import Image
from support.stored import FORMAT_1, FORMAT_2, picture, restore

from hf_cbamr import Ranker
from hf_cbamr.artifacts.migrations import migrate_export
from hf_cbamr.pairs import Verifier
from hf_cbamr.scorers.scoring import score_all


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "source", "name", "model", "is_reduced"),
    [
        (Ranker, FORMAT_1, "image", "image", True),
        (Ranker, FORMAT_2, "run", "base", False),
        (Verifier, FORMAT_1, "verifier", "base", True),
        (Verifier, FORMAT_2, "verifier", "base", True),
    ],
)
def test_a_large_jpeg_is_decoded_as_its_thresholds_need(loader, source, name, model, is_reduced, tmp_path):
    path = tmp_path / "large.jpg"
    Image.fromarray(np.tile(picture(3), (16, 16, 1))).save(path)
    with Image.open(path) as whole, Image.open(path) as reduced:
        reduced.draft(None, (32, 32))
        decoded = {False: whole.convert("RGB"), True: reduced.convert("RGB")}

    old = loader.from_pretrained(restore(name, tmp_path / "old", model, source))
    old.save_pretrained(tmp_path / "again")
    for loaded in (old, loader.from_pretrained(tmp_path / "again")):
        of_file, expected, other = score_all(loaded.scorer, [path, decoded[is_reduced], decoded[not is_reduced]], 1)
        np.testing.assert_array_equal(of_file, expected)
        assert not np.array_equal(of_file, other)


def test_the_kind_follows_from_the_files_and_the_old_mark_from_any_format(tmp_path):
    stored = json.loads((FORMAT_2 / "run" / "ranker.json").read_text())
    plain = migrate_export(stored, tmp_path)
    assert plain["kind"] == "transformers"
    assert "link_copies" not in plain
    exported = migrate_export(stored | {"files": ["model.onnx"], "reduced_jpegs": True}, tmp_path)
    assert (exported["kind"], exported["link_copies"]) == ("onnx", False)


@pytest.mark.slow
def test_an_image_ranker_without_a_reference_warns_when_it_is_loaded(tmp_path):
    with pytest.warns(UserWarning, match="blank frame"):
        Ranker.from_pretrained(restore("run", tmp_path / "run"))
