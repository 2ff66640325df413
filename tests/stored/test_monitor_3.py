"""A monitor.json of format 3 and logs of format 2 open in every later release. Never edit the files in monitor_3/."""

import shutil

import pytest
from support.stored import FORMAT_3
from support.traffic import counts, rate_tests

from hf_cbamr import Ranker, workflows
from hf_cbamr.service.log_reader import read_log

# The monitor has read log.jsonl with a label for each input, and then table.csv, in which two subjects return.
STORED = FORMAT_3.with_name("monitor_3")
RANKER = FORMAT_3 / "scores"


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_a_log_is_read_whole(name):
    entries, damaged, foreign = read_log(STORED / name, Ranker.from_pretrained(RANKER))
    assert (damaged, foreign) == (0, 0)
    assert [one.subject for one in entries] == ["Ann", "Ann", "Bo, jr", "Cy", "Di", "Ed"]
    assert [one.id for one in entries if one.action == "flag"] == ["r2", "r4"]


@pytest.mark.parametrize("name", ["log.jsonl", "table.csv"])
def test_a_monitor_keeps_its_evidence_and_counts_nothing_again(name, tmp_path):
    shutil.copy(STORED / "monitor.json", tmp_path)
    run = workflows.monitor(RANKER, STORED / name, output_dir=tmp_path)
    assert (run["rows"], run["audited"]) == (0, 0)
    assert counts(tmp_path) == (2, 6)
    for rate, test in rate_tests(tmp_path).items():
        assert test["evidence"] == pytest.approx(rate_tests(STORED)[rate]["evidence"])
