import os
import subprocess
import sys

from hf_cbamr.data.cache import cache_dir, cache_entry, evict, read_entry, write_entry

FILL = """
from hf_cbamr.data.cache import cache_entry
(entry := cache_entry("archives", "left")).mkdir()
(entry / "a").write_bytes(bytes(9000))
"""


def test_a_damaged_entry_is_a_miss(tmp_path):
    write_entry(entry := tmp_path / "entry", b"content")
    assert read_entry(entry) == b"content" and read_entry(tmp_path / "absent") is None
    entry.write_bytes(entry.read_bytes().replace(b"content", b"contant"))
    assert read_entry(entry) is None


def test_the_oldest_entries_go_but_not_what_a_live_process_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_CBAMR_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", FILL], check=True)
    [left] = [path for path in (tmp_path / "archives").iterdir() if path.is_dir()]
    in_use, old, recent = cache_entry("archives", "live"), cache_entry("auto", "old"), cache_entry("auto", "recent")
    for entry in (in_use, old, recent):
        write_entry(entry, bytes(10_000))
    for age, entry in enumerate([recent, old, left, in_use]):
        os.utime(entry, (0, 10 - age))
    monkeypatch.setenv("HF_CBAMR_CACHE_GB", "2.5e-5")
    evict(cache_dir())
    assert [entry.exists() for entry in (in_use, left, old, recent)] == [True, False, False, True]
