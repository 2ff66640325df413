"""Runs that share a backbone's cached features."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from datasets import Dataset
from support.tiny import text_rows, tiny_model

from hf_cbamr.training.frozen import FrozenBackbone

PATIENCE = 30


@pytest.mark.parametrize("second_rows", [range(30, 60), range(10)], ids=["other rows", "some of the same"])
def test_a_run_does_not_wait_while_another_embeds_its_data(second_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CBAMR_CACHE", str(tmp_path / "cache"))
    rows, parts = Dataset.from_dict(text_rows(60)), tiny_model("text", tmp_path)
    first, second, later = (FrozenBackbone(*parts) for _ in range(3))
    embed, started, second_is_done = first._embed, Event(), Event()

    def embed_after_the_second(rows):
        started.set()
        assert second_is_done.wait(PATIENCE)
        return embed(rows)

    first._embed = embed_after_the_second
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(first.features, rows.select(range(30)))
        assert started.wait(PATIENCE)
        seconds = second.features(rows.select(second_rows)).features
        second_is_done.set()
        firsts = pending.result().features

    later._embed = None  # both runs' features must have stayed in the cache
    cached = later.features(rows.select([*range(30), *second_rows])).features
    torch.testing.assert_close(cached, torch.cat([firsts, seconds]))
