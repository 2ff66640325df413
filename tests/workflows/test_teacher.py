import numpy as np
import pytest
from PIL import Image, ImageOps
from support.rankers import read_csv
from support.runs import quick_reports, train, write_blocks

from hf_cbamr import Ranker, workflows

pytestmark = pytest.mark.filterwarnings("ignore::hf_cbamr.metrics.FewNegativesWarning")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    with pytest.MonkeyPatch.context() as patch:
        quick_reports(patch)
        train(write_blocks(folder / "blocks"), folder / "teacher", frozen=True, max_steps=30, mirror=True)
    return folder


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    quick_reports(monkeypatch)


def ids_in(folder, split):
    return {row["id"] for row in read_csv(folder / "splits.csv") if row["split"] == split}


@pytest.mark.parametrize("how", [{"frozen": True}, {"augment": "none", "per_device_train_batch_size": 16}])
def test_a_student_follows_its_teacher(how, home, monkeypatch):
    """The teacher's scores have nothing to do with the labels, so only distillation can pass them on."""

    def redness(teacher, rows):
        return np.array([[np.asarray(image)[..., 0].mean() / 4 - 32] for image in rows["image"]])

    with monkeypatch.context() as patch:
        patch.setattr("hf_cbamr.training.teacher.fit_guess_thresholds", lambda *_: None)
        patch.setattr("hf_cbamr.training.teacher.Ranker", type("Teacher", (Ranker,), {"score": redness}))
        folder = home / f"student-{len(how)}"
        train(home / "blocks", folder, teacher=str(home / "teacher"), max_steps=40, learning_rate=0.01, **how)
    paths = [home / "blocks" / name for name in ids_in(folder, "train")]
    taught = redness(None, {"image": map(Image.open, paths)})
    assert np.corrcoef(Ranker.from_pretrained(folder).score(paths)[:, 0], taught[:, 0])[0, 1] > 0.7


def test_what_the_teacher_learnt_sets_no_threshold(home):
    with pytest.warns(UserWarning, match="the teacher has already learnt"):
        results = train(home / "blocks", home / "resplit", teacher=str(home / "teacher"), split_seed=1)
    assert ids_in(home / "teacher", "train") <= ids_in(home / "resplit", "train")
    assert results.calibration.basis == "checked"
    assert "- Teacher: teacher\n" in (home / "resplit/README.md").read_text()
    assert "Teacher" not in (home / "teacher/README.md").read_text()


@pytest.mark.parametrize("role", ["teacher", "model"])
def test_a_resumed_run_cannot_forget_the_rows_that_it_inherited(role, home):
    """The weights would still hold the first ranker's rows, and the record would list only the second's."""
    if not (stranger := home / "stranger").exists():
        train(write_blocks(home / "other-blocks", seed=1), stranger)
    data, how = write_blocks(home / "own-blocks", seed=2), {"save_steps": 1, "resume_from_checkpoint": True}
    train(data, folder := home / f"heir-of-{role}", **how, **{role: str(home / "teacher")})
    how |= {"max_steps": 2, "overwrite": True}
    with pytest.raises(ValueError, match=r"Cannot resume.*base model and teacher"):
        train(data, folder, **how, **{role: str(stranger)})
    assert train(data, folder, **how, **{role: str(home / "teacher")}).run.settings["steps"] == 2


def test_a_teacher_of_other_classes_is_refused(home):
    with pytest.raises(ValueError, match="same classes"):
        train(home / "blocks", home / "refused", teacher=str(home / "teacher"), labels=["1", "0"])


def test_mirror_averaging_is_one_calibrated_scorer(home):
    ranker = Ranker.from_pretrained(home / "teacher")
    picture = Image.open(min((home / "blocks/0").iterdir()))
    both = [picture, ImageOps.mirror(picture)]
    averaged = ranker.score(both)
    workflows.export(home / "teacher", output_dir=home / "onnx")
    exported = Ranker.from_pretrained(home / "onnx").score(both)

    ranker.scorer.mirror = False
    single = ranker.score(both)
    assert np.abs(np.r_[averaged, exported] - single.mean()).max() < np.ptp(single) / 10
    with pytest.warns(UserWarning, match="have changed"):
        assert not ranker.calibration.certified.any()
