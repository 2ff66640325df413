"""`predict` reads pipes, and writes what a name says to a file, a link or a pipe."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from hf_cbamr import workflows

READERS = {"csv": pd.read_csv, "tsv": pd.read_table, "json": pd.read_json, "parquet": pd.read_parquet}
READERS["jsonl"] = lambda path: pd.read_json(path, lines=True)
TEXTS = ["good film", "awful, the film"]


@pytest.mark.parametrize("suffix", READERS)
def test_a_file_is_in_the_format_of_its_suffix(suffix, text_ranker, tmp_path):
    workflows.predict(text_ranker, text=TEXTS, output=tmp_path / f"a.{suffix.upper()}")
    assert READERS[suffix](tmp_path / f"a.{suffix.upper()}")["text"].tolist() == TEXTS


@pytest.mark.parametrize(
    "options", [{"output": "a.xlsx"}, {"output": "a.csv.gz"}, {"output": "a.csv", "format": "jsonl"}]
)
def test_a_name_that_would_mislead_is_refused(options, text_ranker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"suffix|--output in one of"):
        workflows.predict(text_ranker, text=TEXTS, **options)


def test_a_link_stays_and_its_target_is_written(text_ranker, tmp_path):
    (link := tmp_path / "latest.csv").symlink_to(tmp_path / "target.csv")
    for overwrite in (False, True):
        workflows.predict(text_ranker, text=TEXTS, output=link, overwrite=overwrite)
    assert link.is_symlink() and len(pd.read_csv(tmp_path / "target.csv")) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such pipes")
def test_from_a_pipe_to_a_pipe(text_ranker, tmp_path):
    os.mkfifo(source := tmp_path / "in"), os.mkfifo(sink := tmp_path / "out.jsonl")
    with ThreadPoolExecutor() as pool:
        pool.submit(source.write_text, "\n".join(TEXTS))
        written = pool.submit(sink.read_text)
        workflows.predict(text_ranker, source, output=sink)
    assert [json.loads(line)["text"] for line in written.result().splitlines()] == TEXTS and sink.is_fifo()


RECOVER = """
import sys
from pathlib import Path
from hf_cbamr.artifacts.manifest import read_manifest
from hf_cbamr.artifacts.staging import check_export
print("ready", flush=True)
for folder in map(Path, sys.stdin.read().split()):
    assert read_manifest(folder).calibration and not check_export(folder, "ranker.json")
"""


@pytest.mark.slow
def test_several_processes_load_an_interrupted_export_at_once(text_ranker, tmp_path):
    folders = [tmp_path / str(number) for number in range(15)]
    for folder in folders:  # as a kill leaves it once the old files have been moved aside
        text_ranker.save_pretrained(folder / ".staging-x/old")
        (folder / ".staging-x/new").mkdir()
        (folder / ".staging-x/new/ranker.json").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", RECOVER], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
        process.stdin.write(" ".join(map(str, folders)))
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
