"""Actions, unusual images, long texts, and decisions per subject."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageFilter
from scipy import stats
from support.rankers import LABELS, read_csv
from support.runs import quick_reports, tiny_options
from support.tiny import WORDS, text_rows

from hf_cbamr import Ranker, workflows
from hf_cbamr.cli.main import main
from hf_cbamr.metrics.drift import Reference
from hf_cbamr.modalities.input_statistics import FLOORS, of_pixels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


def patients(count, rows=2, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count * rows, p=[0.7, 0.2, 0.1])
    return pd.DataFrame(
        {"patient": np.arange(count * rows) // rows, "label": labels, "score": rng.normal(2.0 * labels)}
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "pass pass flag flag"),
        ({"fnr": 0.02}, "pass review flag flag"),
        ({"cuts": ["2"]}, "pass pass pass flag"),
        ({"reverse": True}, "pass flag flag flag"),
        ({"reverse": True, "fnr": 0.02}, "pass review flag flag"),
    ],
)
def test_the_action_follows_the_bounds_in_either_direction(options, expected, tmp_path):
    ranker = workflows.calibrate(patients(3000, 1), fpr=0.02, output_dir=tmp_path, **options).ranker
    results = ranker.predict([-3.0, 1.2, 2.8, 9.0, "broken"])
    assert [one["action"] for one in results] == [*expected.split(), "review"]
    assert [one["certified"] for one in results] == [True] * 4 + [False]


def texture(rng):
    layers = [Image.fromarray(rng.integers(256, size=(n, n, 3), dtype=np.uint8)).resize((64, 64)) for n in (4, 16, 64)]
    mixed = np.average(layers, axis=0, weights=rng.uniform(0.5, 1, 3)) * rng.uniform(0.8, 1.1)
    return Image.fromarray(mixed.astype(np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 1000])
def test_blurred_and_badly_exposed_images_are_unusual_and_ordinary_ones_are_not(size):
    def statistics(images):
        return np.array([of_pixels(np.asarray(image).transpose(2, 0, 1)) for image in images])

    rng = np.random.default_rng(0)
    old, new = statistics(texture(rng) for _ in range(size)), [texture(rng) for _ in range(600)]
    reference = Reference(**json.loads(json.dumps(Reference.of(old, old[:, :7], FLOORS["image"]).to_dict())))
    assert reference.is_unusual(statistics(new)).mean() <= 0.01
    assert reference.is_unusual(statistics(image.filter(ImageFilter.GaussianBlur(1.5)) for image in new[:50])).all()
    for factor in (0.3, 2):
        assert reference.is_unusual(
            statistics(ImageEnhance.Brightness(image).enhance(factor) for image in new[:50])
        ).all()


@pytest.mark.slow
def test_an_unusual_input_goes_to_review_without_the_promise(ranker, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for row in range(120):
        (tmp_path / "photos" / LABELS[row % 3]).mkdir(parents=True, exist_ok=True)
        texture(rng).save(tmp_path / "photos" / LABELS[row % 3] / f"{row}.png")
    workflows.calibrate(ranker, tmp_path / "photos", fpr=0.2, output_dir=tmp_path / "ranker")
    texture(rng).save(tmp_path / "ordinary.png"), Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    main(["predict", *(str(tmp_path / name) for name in ("ranker", "ordinary.png", "black.png")), "--format", "jsonl"])
    out, err = capsys.readouterr()
    ordinary, black = map(json.loads, out.splitlines())
    assert ordinary["certified"] and ordinary["action"] != "review"
    assert (black["action"], black["review"], black["certified"], black["unusual"]) == ("review", True, False, True)
    assert err.splitlines()[-1].startswith("Of 2 inputs: ") and " 1 review, " in err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"reverse": True}])
def test_a_long_text_gets_the_highest_scores_of_its_windows(options, tmp_path):
    rng, rows = np.random.default_rng(0), pd.DataFrame(text_rows(90))
    rows["text"] += [" " + " ".join(rng.choice(WORDS, size)) for size in rng.choice([1, 600], 90, p=[0.8, 0.2])]
    workflows.train(rows, output_dir=tmp_path / "run", **tiny_options(tmp_path, "text"), **options)
    ranker, words = Ranker.from_pretrained(tmp_path / "run"), rng.choice(WORDS, 1100)
    # 510 words fit beside the special tokens, and windows overlap by 128.
    parts = ranker.score([" ".join(words[start : start + 510]) for start in (0, 382, 764)])
    [result] = ranker.predict(" ".join(words))
    np.testing.assert_allclose(result["scores"], parts.min(0) if options.get("reverse") else parts.max(0), atol=1e-5)
    assert result["truncated"] is False
    tested = pd.read_csv(tmp_path / "run/test_predictions.csv")
    texts = rows["text"][[int(name.rpartition(":")[2]) - 1 for name in tested["id"]]]
    assert texts.str.len().max() > 2000
    np.testing.assert_allclose(tested[["cut_0", "cut_1"]], ranker.score(texts), atol=1e-4)
    if not options:
        [endless] = ranker.predict("wonderful " * 10_001)
        assert (endless["truncated"], endless["certified"], endless["action"]) == (True, False, "review")
        light = workflows.export(ranker, output_dir=tmp_path / "onnx").ranker
        np.testing.assert_allclose(light.score(texts), ranker.score(texts), atol=1e-4)


def test_a_ranker_with_its_own_thresholds_still_truncates(text_ranker):
    [result] = text_ranker.predict("bad " * 600)
    assert (result["truncated"], result["certified"], result["action"]) == (True, False, "review")


def test_subjects_are_calibrated_and_graded_by_their_highest_scores(tmp_path):
    rows, options = patients(1500), {"fpr": 0.05, "fnr": 0.1}
    results = workflows.calibrate(rows, decide_per="subject", output_dir=tmp_path / "ranker", **options)
    by_hand = workflows.calibrate(rows.groupby("patient").max(), output_dir=tmp_path / "by hand", **options)
    assert results.calibration.to_dict() == by_hand.calibration.to_dict()
    assert results.delivery.confusion == by_hand.delivery.confusion and "Of 100 subjects" in str(results)

    visits = pd.DataFrame({"Patient": [*"abAcccb", "d", "e", "e"], "score": [-3, 9, -2, -3, -3, -3, -3, -3, -3, None]})
    visits.to_csv(tmp_path / "visits.csv", index=False)
    with pytest.raises(ValueError, match="1 of 5 inputs have an error"):
        workflows.predict(tmp_path / "ranker", tmp_path / "visits.csv", output=tmp_path / "out.csv")
    expected = [
        ("a", "2", "pass"),
        ("b", "2", "flag"),
        ("c", "3", "review"),
        ("d", "1", "review"),
        ("e", "2", "review"),
    ]
    assert [(row["id"], row["rows"], row["action"]) for row in read_csv(tmp_path / "out.csv")] == expected
    frame = Ranker.from_pretrained(tmp_path / "ranker").predict_frame(visits)
    assert frame["certified"].to_dict() == {"a": True, "b": True, "c": False, "d": False, "e": False}
    assert frame.loc["a", "cut_0"] == -2
    for call, message in (
        (lambda: results.ranker.predict([1.0]), "subjects="),
        (lambda: results.ranker.predict([1.0, 2.0], subjects=["a"]), "fewer subjects"),
        (lambda: workflows.predict(results.ranker, visits[["score"]]), "--subject_column"),
        (lambda: by_hand.ranker.predict([1.0], subjects=["a"]), "decides per row"),
        (
            lambda: workflows.calibrate(patients(900, 1), decide_per="subject", output_dir=tmp_path / "x"),
            "several rows",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_both_rates_hold_for_subjects(tmp_path):
    population, broken, trials = patients(100_000).groupby("patient").max(), 0, 60
    for seed in range(1, trials + 1):
        options = {"fpr": 0.1, "fnr": 0.1, "cuts": ["1"], "output_dir": tmp_path, "overwrite": True}
        calibration = workflows.calibrate(patients(300, seed=seed), decide_per="subject", **options).calibration
        (low, high), is_case = calibration.grade_bounds(population["score"]), population["label"] > 0
        broken += max(np.mean(low[~is_case] > 0), np.mean(high[is_case] == 0)) > 0.1
    assert stats.binomtest(int(broken), trials, 0.05, alternative="greater").pvalue > 0.01


@pytest.mark.slow
def test_a_run_per_subject_keeps_that_through_every_command(tmp_path):
    rows = pd.DataFrame(text_rows(240)).assign(patient=np.random.default_rng(0).permutation(240) // 2)
    options = tiny_options(tmp_path, "text") | {"target_fpr": 0.5}
    workflows.train(rows, decide_per="subject", output_dir=tmp_path / "run", **options)
    again = workflows.calibrate(tmp_path / "run", rows, fpr=0.6, output_dir=tmp_path / "again")
    tested = pd.read_csv(tmp_path / "again/test_predictions.csv")
    held_out = pd.read_csv(tmp_path / "again/splits.csv").query("split != 'train'")
    assert np.sum(again.delivery.confusion) == held_out["subject"].nunique() == len(held_out) / 2
    assert again.ranking.rows == len(tested) / 2
    assert len(Ranker.from_pretrained(tmp_path / "again").predict(rows)) == 120
    workflows.monitor(tmp_path / "again", rows, output_dir=tmp_path / "watch")
    tests = json.loads((tmp_path / "watch/monitor.json").read_text())["tests"]
    assert tests["false positive rate at cut 0"]["rows"] == (rows.groupby("patient")["label"].max() == 0).sum()


def test_a_frame_keeps_its_index(text_ranker):
    texts = pd.Series(["good film", None, "bad", "bad"], index=["x", "y", "y", 7], name="anything")
    for inputs in (texts, texts.to_frame("text"), texts.to_frame("Text").assign(id=list("abcd"))):
        frame = text_ranker.predict_frame(inputs)
        assert frame.index.equals(texts.index) and frame["error"].notna().tolist() == [False, True, False, False]
        np.testing.assert_allclose(frame[["cut_0", "cut_1"]].dropna(), text_ranker.score(texts.dropna()), atol=1e-5)
    assert text_ranker.predict_frame(texts[:0]).empty
