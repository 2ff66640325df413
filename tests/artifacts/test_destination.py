"""What a repository holds, and who may see it, decide whether a push may go there."""

import pytest
from huggingface_hub import ModelCard, constants
from support.hub_server import Repo, running_hub

from hf_cbamr.artifacts.push import check_before_training, check_credentials, push_space
from hf_cbamr.ranker.publishing import push_folder


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path) as hub:
        yield hub


def holding(hub, files, kind="model", private=True):
    hub.repos[kind, "owner/model"] = Repo(private, {"a" * 40: files})
    return hub.repos[kind, "owner/model"]


@pytest.mark.parametrize(
    "files",
    [
        {"adapter_config.json": b"{}"},
        {"model.safetensors": b"weights"},
        {"onnx/model.onnx": b"graph"},
        {"README.md": b"A card that its owner wrote."},
        {"results.json": b"{}"},
        {"verifier.json": b'{"files": []}'},
        {"ranker.json": b"damaged"},
    ],
)
def test_another_models_repository_is_refused_and_left_alone(files, hub, run):
    repo = holding(hub, files)
    with pytest.raises(ValueError, match=f"another model's files: {min(files)}"):
        push_folder(run, "owner/model")
    with pytest.raises(ValueError, match="another model's files"):
        check_before_training("owner/model", marker="ranker.json")
    assert len(repo.commits) == 1


def test_weights_that_were_added_beside_an_export_are_noticed(hub, run):
    push_folder(run, "owner/model")
    hub.files("owner/model")["adapter_model.safetensors"] = b"weights"
    with pytest.raises(ValueError, match=r"files: adapter_model\.safetensors\. A push"):
        push_folder(run, "owner/model")


def test_a_model_that_was_pushed_over_an_export_is_noticed(hub, run):
    push_folder(run, "owner/model")
    repo = hub.repos["model", "owner/model"]
    repo.commits["b" * 40] = repo.files | {"config.json": b'{"model_type": "bert"}', "model.safetensors": b"weights"}
    with pytest.raises(ValueError, match="another model's files"):
        push_folder(run, "owner/model")


def test_a_repository_fresh_from_the_website_keeps_its_licence(hub, run):
    repo = holding(hub, {".gitattributes": b"", "README.md": b"---\nlicense: mit\n---\n", "notes.txt": b"mine"})
    for _ in range(2):
        push_folder(run, "owner/model")
        card = ModelCard(repo.files["README.md"].decode())
        assert card.data.license == "mit" and "hf-cbamr" in card.data.tags and "Certified" in card.text
    assert repo.files["notes.txt"] == b"mine"
    assert "whoami" not in hub.actions


def test_a_private_repository_is_never_taken_for_public(hub, run):
    repo = holding(hub, {})
    space = holding(hub, {}, "space")
    for attempt in (
        lambda: push_folder(run, "owner/model", private=False),
        lambda: check_before_training("owner/model", private=False),
        lambda: push_space({"metric.py": b""}, "metric.py", "owner/model", private=False),
    ):
        with pytest.raises(ValueError, match="exists and is private"):
            attempt()
    assert repo.private and not repo.files and not space.files


def test_the_metric_does_not_replace_another_space(hub):
    holding(hub, {"README.md": b"My demo.", "app.py": b""}, "space")
    with pytest.raises(ValueError, match=r"something else, such as app\.py"):
        push_space({"metric.py": b""}, "metric.py", "owner/model")
    for content in (b"first", b"second"):
        push_space({"metric.py": content}, "metric.py", "owner/metric")
    assert hub.files("owner/metric", "space") == {"metric.py": b"second"}


@pytest.mark.parametrize("action", ["info", "whoami", "create", "validate", "commit"])
def test_a_push_outlasts_a_short_outage(action, hub, run):
    hub.outages[action] = 2
    push_folder(run, "owner/model")
    assert "ranker.json" in hub.files("owner/model") and not hub.outages[action]


def test_an_outage_only_warns_before_a_training_but_offline_mode_stops_it(hub, monkeypatch):
    hub.outages["info"] = 2
    with pytest.warns(UserWarning, match="The training starts"):
        assert check_before_training("owner/model") == "owner/model"
    with pytest.raises(ConnectionError):
        check_credentials("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE"):
        check_before_training("owner/model")
