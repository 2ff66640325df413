"""The monitor's power and false alarms: with labels, beside MAPIE; without, on the statistics of real inputs."""

import os
from collections.abc import Callable

import numpy as np
import pandas as pd
from _timing import print_table
from mapie.exchangeability_testing import RiskMonitoring
from PIL import Image, ImageEnhance, ImageFilter

from hf_cbamr import load_benchmark
from hf_cbamr.metrics.drift import Reference
from hf_cbamr.metrics.sequential import RateTest
from hf_cbamr.modalities.input_statistics import FLOORS, NAMES, of_pixels, of_text
from hf_cbamr.service.checks import BUDGET_LEVEL
from hf_cbamr.service.input_drift import DRIFT_LEVEL

BUDGET = 0.01
NEGATIVES = 4000
SIDE = 64
REFERENCE_ROWS = 1000
NEW_ROWS = 500
TRIES = 200


def our_alarm(errors: np.ndarray) -> float:
    test = RateTest(BUDGET)
    for part in np.split(errors, np.flatnonzero(errors) + 1):  # only an error can raise it
        test.update(part.tolist())
        if test.evidence >= 1 / BUDGET_LEVEL:
            return test.rows
    return np.inf


def mapie_alarm(errors: np.ndarray) -> float:
    monitor = RiskMonitoring("fpr", threshold=BUDGET, warn=False)
    monitor.test_level_online = BUDGET_LEVEL
    monitor.update(np.zeros(len(errors), dtype=int), errors.astype(int))
    return min(np.flatnonzero(monitor.online_risk_lower_bound_sequence_history > BUDGET) + 1, default=np.inf)


def with_labels(alarm: Callable[[np.ndarray], float], trials: int) -> list[object]:
    rng = np.random.default_rng(0)
    kept, broken = ([alarm(rng.random(NEGATIVES) < rate) for _ in range(trials)] for rate in (BUDGET, 3 * BUDGET))
    return [trials, f"{np.isfinite(kept).mean():.1%}", f"{np.median(broken):.0f}"]


def without_labels(ordinary: np.ndarray, changed: np.ndarray | None, modality: str) -> list[str]:
    """`changed` has a row for each of `ordinary`, or is another population."""
    rng = np.random.default_rng(0)
    named = len(NAMES[modality])
    alarms = []
    unusual = []
    for _ in range(TRIES):
        old, new = np.split(rng.permutation(len(ordinary))[: REFERENCE_ROWS + NEW_ROWS], [REFERENCE_ROWS])
        statistics = ordinary[new] if changed is None else changed[new % len(changed)]
        reference = Reference.of(ordinary[old], ordinary[old, :named], FLOORS[modality])
        assert reference is not None
        alarms.append(reference.p_values(reference.histograms(statistics[:, :named])).min() < DRIFT_LEVEL / 2)
        unusual.append(reference.is_unusual(statistics).mean())
    return [f"{np.mean(alarms):.1%}", f"{np.mean(unusual):.1%}"]


def main() -> None:
    table = [["monitor", *with_labels(our_alarm, 400)], ["MAPIE", *with_labels(mapie_alarm, 20)]]
    print_table(["Budget 1%", "Trials", "False alarms", "Median negatives to catch 3%"], table)

    faces = [row["image"].convert("RGB") for row in load_benchmark("utkface")["test"]]
    rng = np.random.default_rng(0)

    def statistics(change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
        return np.array([of_pixels(np.asarray(change(f).resize((SIDE, SIDE))).transpose(2, 0, 1)) for f in faces])

    changes = {
        "blurred by 2 of 200 pixels": lambda face: face.filter(ImageFilter.GaussianBlur(2)),
        "blurred by 4 of 200 pixels": lambda face: face.filter(ImageFilter.GaussianBlur(4)),
        "blurred by 8 of 200 pixels": lambda face: face.filter(ImageFilter.GaussianBlur(8)),
        "a quarter as bright": lambda face: ImageEnhance.Brightness(face).enhance(0.25),
        "three times as bright": lambda face: ImageEnhance.Brightness(face).enhance(3),
        "10% less blue": lambda face: face.convert("RGB", (1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.9, 0)),
        "black": lambda face: Image.new("RGB", (SIDE, SIDE)),
        "noise": lambda face: Image.fromarray(rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)),
    }
    ordinary = statistics(lambda face: face)
    table = [["UTKFace, unchanged", *without_labels(ordinary, None, "image")]]
    table += [[name, *without_labels(ordinary, statistics(change), "image")] for name, change in changes.items()]
    sources = pd.read_csv(f"{os.environ['HF_CBAMR_DATA']}/cefr/sentences.csv").groupby("source")["text"]
    other, larger = sorted((np.array([*map(of_text, texts)]) for _, texts in sources), key=len)
    table += [["CEFR's larger source", *without_labels(larger, None, "text")]]
    table += [["its other source", *without_labels(larger, other, "text")]]
    print_table(["500 new inputs", "Alarms", "Marked unusual"], table)


if __name__ == "__main__":
    main()
