"""The monitor sees what matters, and raises no alarm about what was never promised."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.runs import quick_reports
from support.traffic import counts, score_ranker, visits

from hf_cbamr import workflows
from hf_cbamr.metrics.drift import Reference, design_effect, same_shares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


def test_the_comparison_is_the_likelihood_ratio_test():
    old = [30, 0, 50, 9]
    new = [10, 0, 45, 0]
    expected = stats.chi2_contingency(np.delete([old, new], 1, axis=1), lambda_="log-likelihood").pvalue
    assert same_shares(old, new) == pytest.approx(expected)
    assert same_shares([3000, 0], [99, 1]) > 0.005
    assert design_effect([3, 3], 6) == 3 and design_effect([2], 4) == 1.5


def test_inputs_whose_statistics_never_vary_are_not_unusual():
    statistics = np.tile([np.log1p(19), np.log1p(3.8), 0], (800, 1))
    assert not Reference.of(statistics, statistics).is_unusual(statistics).any()


@pytest.mark.slow
@pytest.mark.parametrize("has_older_reference", [False, True])
def test_flags_that_triple_are_seen_within_days_though_the_histogram_stays(has_older_reference, tmp_path):
    ranker = score_ranker(tmp_path / "ranker", visits(0, 4000, prevalence=0.01), fpr=0.01)
    if has_older_reference:
        reference = replace(ranker.manifest.reference, grades=None, design_effect=None)
        ranker.manifest = replace(ranker.manifest, reference=reference)

    def alarms(folder, rise):
        found = []
        for day in range(1, 9):
            rows = visits(day, 150, prevalence=0.01).drop(columns="label")
            rows.loc[rows["score"] > 1.7, "score"] += rise
            found += workflows.monitor(ranker, rows, output_dir=tmp_path / folder)["alarms"]
        return found

    assert alarms("unchanged", 0) == []
    assert re.match(r"The inputs have changed, in the share of flags at cut 0 \(from 1\.\d+% to", alarms("risen", 3)[0])


def test_daily_tables_without_ids_count_their_common_scores_again(tmp_path):
    def bands(seed, size):
        rows = visits(seed, size).drop(columns="id")
        return rows.assign(score=rows["score"].round())

    ranker = score_ranker(tmp_path / "ranker", bands(0, 1000))
    days = [bands(day, 300) for day in (1, 2, 3)]
    grown = bands(4, 400)
    tables = [*days, days[1].sort_values("score"), grown[:250], grown]
    runs = [workflows.monitor(ranker, table, output_dir=tmp_path / "watch") for table in tables]
    assert [(run["rows"], run["alarms"]) for run in runs] == [(rows, []) for rows in (300, 300, 300, 0, 250, 150)]


def test_one_unreadable_input_does_not_come_back_as_an_alarm(tmp_path):
    ranker = score_ranker(tmp_path / "ranker", visits(0))
    rows = visits(1, 50).astype({"score": str})
    rows.loc[0, "score"] = "error"
    assert [workflows.monitor(ranker, rows, output_dir=tmp_path / "watch")["alarms"] for _ in range(2)] == [[], []]


@pytest.mark.slow
def test_rates_within_groups_that_subjects_span_are_not_summed(tmp_path):
    def views(seed):
        rows = visits(seed, 800, 4, prevalence=0.1)
        noise = np.random.default_rng(seed).normal(size=len(rows))
        return rows.assign(view=list("abcd") * 800, score=3 * rows["label"] + noise)

    ranker = score_ranker(tmp_path / "ranker", views(0), fpr=0.1, group_columns="view", certify_each="view")
    rows = views(1)
    highest = rows[rows["label"] == 0].groupby("patient")["score"].max()
    assert (highest > ranker.calibration.thresholds[0]).mean() > 0.2
    for folder, table in (("with", rows), ("without", rows.drop(columns="view"))):
        assert workflows.monitor(ranker, table, output_dir=tmp_path / folder)["alarms"] == []
        assert counts(tmp_path / folder)[1] == len(highest)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_partly_audited_subject_is_no_negative_until_its_labels_are_complete(reverse, tmp_path):
    ranker = score_ranker(tmp_path / "ranker", visits(0, 600, 2), decide_per="subject", fnr=0.05, reverse=reverse)
    rows = visits(1, 40, 2).assign(label=["0", "1"] * 40, score=[0.0, 9.0] * 40)
    for labels, negatives, cases in ((["0", ""], 0, 0), (["0", "1"], 0, 40), (["0", "0"], 40, 0)):
        workflows.monitor(ranker, rows.assign(label=labels * 40), output_dir=tmp_path / "watch")
        assert counts(tmp_path / "watch") == (negatives, negatives)
        assert counts(tmp_path / "watch", "miss rate at cut 0") == (0, cases)


def test_random_rows_do_not_favour_the_large_subjects(tmp_path):
    ranker = score_ranker(tmp_path / "ranker", visits(0, 300, 2))
    rows = visits(1, 1000, [1] * 960 + [40] * 40, prevalence=0)
    rows["score"] = np.where(rows.index < 960, -1.0, 9.0)  # 4% of the subjects have errors, and 62% of the rows
    is_audited = np.random.default_rng(0).random(len(rows)) < 0.1
    workflows.monitor(ranker, rows.assign(label=np.where(is_audited, "0", "")), output_dir=tmp_path / "watch")
    errors, subjects = counts(tmp_path / "watch")
    assert subjects > 80 and errors / subjects < 0.1


@pytest.mark.parametrize("reverse", [False, True])
def test_the_page_counts_misses_that_no_promise_caps(reverse, tmp_path):
    ranker = score_ranker(tmp_path / "ranker", visits(0), reverse=reverse)
    rows = visits(1, 40).assign(label=[0, 0, 0, 1] * 10, score=-3.0)
    run = workflows.monitor(ranker, rows, output_dir=tmp_path / "watch")
    page = " ".join(re.sub("<[^>]+>", " ", (tmp_path / "watch/monitor.html").read_text()).split())
    assert "Wrong, of the audited rows: 25%" in page and "Missed, of the audited cases: 100%" in page
    assert "Of 10 audited cases, 10 were missed or graded too low." in run["notes"]
