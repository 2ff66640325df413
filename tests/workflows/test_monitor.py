import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter
from support.runs import quick_reports, train, write_blocks

from hf_cbamr import Ranker, workflows
from hf_cbamr.cli.main import main
from hf_cbamr.metrics.drift import Reference
from hf_cbamr.metrics.sequential import RateTest


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    with pytest.MonkeyPatch.context() as patch:
        quick_reports(patch)
        train(write_blocks(folder / "old", (250, 250)), folder / "run", target_fpr=0.1, calibration_size=0.5)
    return folder / "run", Path(write_blocks(folder / "new", (75, 75), seed=1))


def test_the_sequential_test_keeps_its_level_and_has_power():
    def evidence(true_rate, rows):
        test = RateTest(0.05)
        for _ in range(rows // 20):
            test.update(rng.random(20) < true_rate)
        return test.evidence

    rng = np.random.default_rng(0)
    assert np.mean([evidence(0.05, 400) >= 20 for _ in range(400)]) <= 0.05 + 2 * 0.011
    assert np.mean([evidence(0.15, 200) >= 20 for _ in range(400)]) > 0.95


def test_the_comparison_keeps_its_level_and_has_power():
    def is_alarm(shift):
        old, new = rng.normal(size=(2, 300, 4))
        reference = Reference.of(old, old)
        return reference.p_values(reference.histograms(new + np.array([shift, 0, 0, 0]))).min() < 0.05

    rng = np.random.default_rng(0)
    assert np.mean([is_alarm(0) for _ in range(400)]) <= 0.05 + 2 * 0.011
    assert all(is_alarm(0.7) for _ in range(20))


@pytest.mark.slow
def test_no_row_counts_twice(watched, tmp_path):
    first, second = (workflows.monitor(*watched, output_dir=tmp_path) for _ in range(2))
    assert (first["rows"], first["audited"], first["alarms"]) == (150, 150, [])
    assert (second["rows"], second["audited"]) == (0, 0)
    assert len(json.loads((tmp_path / "monitor.json").read_text())["history"]) == 2


@pytest.mark.slow
def test_blurred_inputs_raise_the_alarm(watched, tmp_path, capsys):
    (tmp_path / "blurred").mkdir()
    for index, path in enumerate(watched[1].glob("*/*")):
        Image.open(path).filter(ImageFilter.GaussianBlur(2)).save(tmp_path / f"blurred/{index}.png")
    with pytest.raises(SystemExit) as stop:
        main(["monitor", str(watched[0]), "--dataset", str(tmp_path / "blurred"), "--output_dir", str(tmp_path / "m")])
    assert stop.value.code == 3 and "sharpness" in capsys.readouterr().out


@pytest.mark.slow
def test_labels_that_come_later_show_a_broken_budget(watched, tmp_path):
    predictions = Ranker.from_pretrained(watched[0]).predict(watched[1])
    rows = pd.DataFrame({"image": [one["id"] for one in predictions], "label": ""})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert workflows.monitor(watched[0], tmp_path / "rows.csv", output_dir=tmp_path / "m")["audited"] == 0
    rows.assign(label=[1 - one["grade"] for one in predictions]).to_csv(tmp_path / "rows.csv", index=False)
    run = workflows.monitor(watched[0], tmp_path / "rows.csv", output_dir=tmp_path / "m")
    assert (run["rows"], run["audited"]) == (0, 150)
    assert "over its budget of 10%" in run["alarms"][0]


@pytest.mark.slow
def test_predict_marks_what_is_unlike_the_calibration_rows(watched):
    ranker, noise = Ranker.from_pretrained(watched[0]), np.random.default_rng(0).integers(256, size=(32, 32, 3))
    odd = ranker.predict([Image.new("RGB", (32, 32)), Image.fromarray(noise.astype(np.uint8))])
    assert [one["unusual"] for one in odd] == [True, True]
    assert sum(one["unusual"] for one in ranker.predict(watched[1])) <= 2
