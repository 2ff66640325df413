import itertools
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image
from support.rankers import LABELS, random_rows, read_csv, tiny_ranker
from support.tiny import tiny_model

from hf_cbamr import Ranker, calibrate
from hf_cbamr.models.processors import fit_processor
from hf_cbamr.ranker.calibrating import score_rows


def plain_logits(ranker, paths):
    with torch.no_grad():
        return ranker.model(
            **ranker.processor([Image.open(path) for path in paths], return_tensors="pt")
        ).logits.numpy()


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_scores_are_the_plain_models(kind, batch_size, photos, tmp_path):
    ranker = tiny_ranker(kind, tmp_path)
    results = ranker.predict(photos, batch_size=batch_size)
    assert [result["id"] for result in results] == photos
    np.testing.assert_allclose([result["scores"] for result in results], plain_logits(ranker, photos), atol=1e-5)


def test_scores_equal_the_runs_own_evaluation(run, splits):
    stored = [[float(row["cut_0"]), float(row["cut_1"])] for row in read_csv(run / "test_predictions.csv")]
    assert [result["scores"] for result in Ranker.from_pretrained(run).predict(splits["test"])] == stored


def test_a_softmax_head_is_read_as_log_odds_of_the_tail(photos, tmp_path):
    model, processor = tiny_model("timm", tmp_path, LABELS)
    ranker = Ranker(model, processor, labels=LABELS, loss="ce")
    p = torch.tensor(plain_logits(ranker, photos)).softmax(1).numpy()
    odds = np.stack([(p[:, 1] + p[:, 2]) / p[:, 0], p[:, 2] / (p[:, 0] + p[:, 1])], axis=1)
    np.testing.assert_allclose(ranker.score(photos), np.log(odds), atol=1e-5)
    shared = Ranker(model, processor, labels=LABELS, loss="ce", head="shared").score(photos)
    np.testing.assert_allclose(shared, np.repeat(p @ [[0], [1], [2]], 2, axis=1), atol=1e-5)


def test_every_kind_of_input_scores_alike(ranker, photos, tmp_path):
    expected = ranker.score(photos)

    def closed_at_once():
        for path in photos:
            with Image.open(path) as image:
                yield image

    dataset = Dataset.from_dict({"image": [{"path": path, "bytes": None} for path in photos]})
    for inputs in (
        map(Path, photos),
        np.array(photos),
        pd.Series(photos),
        [Path(path).read_bytes() for path in photos],
        closed_at_once(),
        dataset.with_transform(lambda batch: 1 / 0),
        dataset.to_iterable_dataset(),
    ):
        np.testing.assert_array_equal(ranker.score(inputs), expected)
    for single in (photos[0], Path(photos[0]), Image.open(photos[0])):
        np.testing.assert_allclose(ranker.score(single), expected[:1], atol=1e-5)
    assert len(ranker.predict(Path(photos[0]).parent)) == 40
    assert ranker.predict([]) == [] and ranker.score([]).shape == (0, 2)


def test_texts_of_any_length(text_ranker):
    texts = ["good film", "the film was awful " * 400, "great"]
    with torch.no_grad():
        encoded = [text_ranker.processor(text, truncation=True, return_tensors="pt") for text in texts]
        expected = torch.cat([text_ranker.model(**one).logits for one in encoded]).numpy()
    np.testing.assert_allclose(text_ranker.score(texts), expected, atol=1e-6)
    np.testing.assert_allclose(text_ranker.score(Dataset.from_dict({"text": texts})), expected, atol=1e-6)
    assert len(text_ranker.predict("one text")) == 1
    with pytest.warns(UserWarning, match="2 input"):
        assert [bool(result["error"]) for result in text_ranker.predict([None, "good", " "])] == [True, False, True]


@pytest.mark.parametrize(
    ("offsets", "flags", "grade"),
    [
        ((-1, -1), [True, True], 2),
        ((-1, 1), [True, False], 1),
        ((1, -1), [False, True], 0),
        ((0, 0), [False, False], 0),
    ],
)
def test_the_grade_counts_leading_flags_and_a_tie_is_not_flagged(ranker, photos, offsets, flags, grade):
    ranker.calibration = replace(
        ranker.calibration, thresholds=ranker.score(photos[0])[0] + offsets, borrowed=None, _seal=None
    )
    [result] = ranker.predict(photos[0])
    assert (result["flags"], result["grade"], result["grade_label"]) == (flags, grade, LABELS[grade])


def test_an_unreadable_input_is_named_and_loses_nothing_else(ranker, photos, tmp_path):
    broken = tmp_path / "broken.jpg"
    broken.write_bytes(Path(photos[0]).read_bytes()[:700])
    inputs = [broken, "absent.jpg", photos[0], 5, photos[1]]
    with pytest.warns(UserWarning, match=r"3 input\(s\).*broken\.jpg, absent\.jpg, 3"):
        results = ranker.predict(inputs, batch_size=2)
    assert "broken.jpg" in results[0]["error"]
    assert results[0]["scores"] is results[0]["grade"] is results[0]["flags"] is None
    np.testing.assert_allclose([results[2]["scores"], results[4]["scores"]], ranker.score(photos[:2]), atol=1e-5)
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        ranker.score(inputs)


def test_a_diverged_model_gives_errors_and_no_grades(ranker, photos):
    ranker.model.timm_model.get_classifier().bias.data[1] = float("nan")
    with pytest.warns(UserWarning, match="1 input"):
        [result] = ranker.predict(photos[0])
    assert result["grade"] is None and "not finite" in result["error"]


@pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")
def test_thresholds_without_a_guarantee_say_so(ranker, photos):
    rows = random_rows()
    with warnings.catch_warnings(action="error"):
        assert ranker.predict(photos[0])[0]["certified"]
    for calibration, words in [
        (
            calibrate(rows.labels, rows.cut_scores, 0.01, allow_uncertified=True),
            "Not certified at 1 of 2 cuts.*needs 368.*cut 0 has 200",
        ),
        (calibrate(rows.labels, rows.cut_scores, 0.01, None), "Not certified: the thresholds are empirical"),
        (None, "not calibrated"),
    ]:
        ranker.calibration = calibration
        with pytest.warns(UserWarning, match=words):
            [result] = ranker.predict(photos[0])
        assert not result["certified"] and words[:14] in repr(ranker)
    assert result["grade"] is None and len(result["scores"]) == 2


def test_stream_reads_one_batch_ahead_and_cleans_up(ranker, photos):
    counter = itertools.count()
    stream = ranker.stream((photos[0] for _ in counter), batch_size=4)
    assert len(list(itertools.islice(stream, 10))) == 10
    assert next(counter) == 16
    stream.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hf-cbamr")]


def test_texts_are_batched_by_length_and_returned_in_order(text_ranker):
    texts, lengths = ["good " * 9, "bad", " ", "the film " * 5, "fine"] * 2, []
    alone = text_ranker.predict(texts, batch_size=1)
    text_ranker.model.bert.embeddings.register_forward_hook(lambda *call: lengths.append(call[-1].shape[1]))
    batched = text_ranker.predict(texts, batch_size=4)
    assert lengths == [3, 12]
    assert [one["scores"] for one in batched] == [
        one["scores"] and pytest.approx(one["scores"], abs=1e-5) for one in alone
    ]


def test_scoring_is_float32_and_leaves_the_model_alone(ranker, photos):
    expected = ranker.score(photos)
    before = {name: tensor.clone() for name, tensor in ranker.model.state_dict().items()}
    ranker.model.train()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        np.testing.assert_array_equal(ranker.score(photos), expected)
    assert all(module.training for module in ranker.model.modules())
    assert all(t.equal(before[name]) for name, t in ranker.model.state_dict().items())

    half = ranker.model.bfloat16()
    scores = torch.tensor(Ranker(half, ranker.processor, labels=LABELS).score(photos))
    assert half.dtype == torch.bfloat16 and not scores.equal(scores.bfloat16().double())


def test_mistakes_are_explained(ranker, splits, run, tmp_path):
    model, processor = ranker.model, ranker.processor
    (tmp_path / "empty").mkdir()
    for mistake, words in [
        (lambda: Ranker(model, processor, labels=["a", "b"]), "2 outputs.*need 1"),
        (lambda: Ranker(model, processor, labels=["a", "a", "b"]), "distinct"),
        (lambda: Ranker(model, processor, labels=LABELS, loss="magic"), "Unknown loss"),
        (lambda: Ranker(torch.nn.Linear(2, 2), processor, labels=LABELS), "classifier"),
        (lambda: setattr(ranker, "calibration", calibrate([0, 1], [0, 1], 0.5, None)), "1 thresholds"),
        (lambda: ranker.predict(splits), "Pass one split"),
        (lambda: ranker.predict(pd.DataFrame({"a": ["b"]})), "no column of images"),
        (lambda: ranker.predict(splits["test"].rename_column("image", "img")), "rename_column"),
        (lambda: ranker.predict([], batch_size=0), "batch_size"),
        (lambda: ranker.predict(tmp_path / "empty"), "no images"),
        (lambda: Ranker.from_pretrained(run, device="abacus"), "not available"),
        (lambda: Ranker.from_pretrained(run, revision="v1"), "local folder"),
        (lambda: score_rows(Ranker(model, processor, labels=LABELS[::-1]), splits["test"]), "in that order"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=words):
            mistake()


WITHOUT_TORCH = """
import sys
import numpy as np
from hf_cbamr import Ranker, calibrate

class Length:
    modality, width, num_workers = "text", 1, 1
    prepare, state = staticmethod(len), staticmethod(lambda: "fixed")
    __call__ = staticmethod(lambda lengths: np.array(lengths, dtype=float)[:, None])

ranker = Ranker(Length(), None, labels=["short", "long"], calibration=calibrate([0] * 9, [3] * 9, 0.5))
print([result["grade_label"] for result in ranker.predict(["abc", "abcd"])], "torch" in sys.modules)
"""


@pytest.mark.slow
def test_any_scorer_can_stand_behind_a_ranker_without_torch():
    output = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], capture_output=True, text=True)
    assert output.stdout == "['short', 'long'] False\n", output.stderr


@pytest.mark.parametrize("kind", ["timm", "vit", "dinov2"])
@pytest.mark.parametrize("other", ["uncropped", "foreign"])
def test_the_given_preprocessing_is_saved_and_not_the_models_own(kind, other, photos, tmp_path):
    model, own = tiny_model(kind, tmp_path)
    foreign = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.1] * 3)
    processor = foreign if other == "foreign" else fit_processor(own, None, None, whole_image=True)
    ranker = Ranker(model, processor, labels=LABELS)
    if (kind, other) == ("timm", "foreign"):
        with pytest.raises(ValueError, match="own processor"):
            ranker.save_pretrained(tmp_path / "saved")
        return
    ranker.save_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(
        Ranker.from_pretrained(tmp_path / "saved").score(photos), ranker.score(photos), atol=1e-5
    )
