import json
import runpy
import sys
from pathlib import Path

import numpy as np

from hf_cbamr import calibrate
from hf_cbamr.evidence.scored_rows import ScoredRows


def test_the_benchmark_reports_known_gaps(tmp_path, monkeypatch, capsys):
    labels, genders = np.repeat([0, 0, 1, 1], 100), np.repeat(["female", "male"] * 2, 100).tolist()
    calibration = calibrate([0] * 100, np.full(100, 0.5), fpr=0.1, confidence=None)
    for name, flagged in (("plain", (2, 12, 80, 80)), ("fair", (6, 4, 80, 70))):
        scores = np.concatenate([np.arange(100) < count for count in flagged]).astype(float)
        ids, folder = [str(row) for row in range(400)], tmp_path / name
        folder.mkdir()
        rows = ScoredRows(["low", "high"], ids, labels, scores[:, None], scores, ids, {"gender": genders})
        rows.write_csv(folder / "test_predictions.csv")
        (folder / "ranker.json").write_text(json.dumps({"calibration": calibration.to_dict()}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--baseline", "plain", "--penalized", "fair", "fair", "--resamples", "50"])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "fair_faces.py"), run_name="__main__")

    table = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "[" in line]
    estimates = {name: [float(cell.split()[0]) for cell in cells] for name, *cells in table}
    assert estimates["FPR gap, cut 0"] == [10, -2, -12]
    assert estimates["Mean absolute FPR gap"] == [10, 2, -8]
    assert estimates["TPR"] == [80, 75, -5]
