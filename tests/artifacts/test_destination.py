"""What a repository holds, and who may see it, decide whether a push may go there."""

import threading

import pytest
from huggingface_hub import ModelCard, constants
from support.hub_server import Handler, Repo, running_hub
from support.stored import FORMAT_1, restore

from hf_cbamr.artifacts import hub_access
from hf_cbamr.artifacts.destination import DIGESTS_BY_SHA256, ModelKind
from hf_cbamr.artifacts.push import check_before_training, push_space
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
    hub.outages["info"] = 1
    with pytest.warns(UserWarning, match="The training starts"):
        assert check_before_training("owner/model") == "owner/model"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE"):
        check_before_training("owner/model")


def commit_on_the_hub(hub, files, kind="model"):
    repo = hub.repos[kind, "owner/model"]
    repo.commits[f"{len(repo.commits):040}"] = repo.files | files
    return repo


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "results.json", "README.md"])
def test_a_file_that_the_owner_has_replaced_stays(name, hub, run):
    push_folder(run, "owner/model")
    repo = commit_on_the_hub(hub, {name: b"the owner's"})
    with pytest.raises(ValueError, match=f"another model's files: {name}"):
        push_folder(run, "owner/model")
    (run / "README.md").unlink()
    with pytest.raises(ValueError, match=f"another model's files: {name}"):
        push_folder(run, "owner/model")
    assert repo.files[name] == b"the owner's"


def test_weights_are_fetched_only_if_this_process_has_not_seen_them(hub, run, monkeypatch):
    fetched = []
    download = Handler.download
    monkeypatch.setattr(Handler, "download", lambda *own, **at: fetched.append(at["path"]) or download(*own, **at))
    for _ in range(2):
        push_folder(run, "owner/model")
    assert "model.safetensors" not in fetched
    DIGESTS_BY_SHA256.clear()
    push_folder(run, "owner/model")
    assert "model.safetensors" in fetched


def test_a_card_may_be_edited_before_a_push_and_is_kept_if_edited_after(hub, run):
    (run / "README.md").write_text("# All my own words")
    push_folder(run, "owner/model")
    (run / "README.md").write_text("# Better words")
    push_folder(run, "owner/model")
    edited = hub.files("owner/model")["README.md"] + b"Not for children."
    repo = commit_on_the_hub(hub, {"README.md": edited})
    with pytest.raises(ValueError, match="was edited on the Hub"):
        push_folder(run, "owner/model")
    (run / "README.md").write_bytes(edited)
    push_folder(run, "owner/model")
    assert b"Not for children." in repo.files["README.md"] and repo.files["README.md"].count(b"<!--") == 1


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_push_of_an_earlier_release_is_replaced_unless_its_card_was_edited(version, hub, tmp_path):
    folder = restore("run", tmp_path / "stored", source=FORMAT_1.with_name(f"format_{version}"))
    repo = holding(hub, {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})
    (folder / "README.md").write_text("# A new card")
    repo.titles["README.md"] = "Update README.md"
    with pytest.raises(ValueError, match="was edited on the Hub"):
        push_folder(folder, "owner/model")
    repo.titles["README.md"] = "Upload with hf-cbamr"
    push_folder(folder, "owner/model")
    assert b"A new card" in repo.files["README.md"]


def test_a_ranker_of_other_inputs_or_classes_is_another_model(hub, run, text_ranker):
    push_folder(run, "owner/model")
    with pytest.raises(ValueError, match=r"a model of images .*, and this is a model of texts"):
        text_ranker.push_to_hub("owner/model")
    for kind in (ModelKind("image", ["cat", "dog"]), ModelKind("image", text_ranker.labels, is_onnx=True)):
        with pytest.raises(ValueError, match="holds another model"):
            check_before_training("owner/model", kind=kind)
    assert check_before_training("owner/model", kind=ModelKind("image", text_ranker.labels))


def test_no_cached_file_stands_in_for_one_on_the_hub(hub, run, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    for _ in range(2):
        push_folder(run, "owner/model")
    repo = commit_on_the_hub(hub, {"config.json": b"{}", "model.safetensors": b"theirs"})
    hub.outages["download"] = 1000
    with pytest.raises(ConnectionError):
        push_folder(run, "owner/model")
    assert repo.files["model.safetensors"] == b"theirs"


def test_a_commit_that_comes_during_a_push_is_not_replaced(hub, run, monkeypatch):
    push_folder(run, "owner/model")

    def validate_late(_):
        commit_on_the_hub(hub, {"model.safetensors": b"theirs"})
        return {}

    monkeypatch.setattr(Handler, "validate", validate_late)
    with pytest.raises(ValueError, match="another model's files"):
        push_folder(run, "owner/model")
    assert hub.files("owner/model")["model.safetensors"] == b"theirs"


def test_the_metric_takes_a_new_static_space_but_not_a_site(hub):
    metric = {"metric.py": b"", "README.md": b"---\ntitle: Metric\n---\nIts card."}
    new = {
        "README.md": b"---\nsdk: static\n---\nSee https://huggingface.co/docs/hub/spaces-config-reference",
        "index.html": b"<h1>Welcome to your static Space!</h1>",
    }
    for own in ({"README.md": new["README.md"] + b"\nOur lab."}, {"index.html": b"Our lab."}, {"metric.py": b"Ours."}):
        holding(hub, new | own, "space")
        with pytest.raises(ValueError, match=f"such as {min(own)}"):
            push_space(metric, "metric.py", "owner/model")
    repo = holding(hub, new, "space")
    for _ in range(2):
        push_space(metric, "metric.py", "owner/model")
    commit_on_the_hub(hub, {"README.md": repo.files["README.md"] + b"A note."}, "space")
    with pytest.raises(ValueError, match="was edited on the Hub"):
        push_space(metric, "metric.py", "owner/model")


@pytest.mark.parametrize("action", ["info", "whoami", "create", "validate", "preupload", "put_blob", "commit"])
def test_a_call_that_is_never_answered_is_given_up(action, hub, run, monkeypatch):
    monkeypatch.setattr(hub_access, "_SECONDS_TO_ANSWER", 0.2)
    monkeypatch.setattr(hub_access, "_SECONDS_TO_TAKE_UPLOAD", 0.2)
    monkeypatch.setattr("time.sleep", lambda _: None)
    answer = getattr(Handler, action)
    released = threading.Event()
    waits = []

    def stall_once(*own, **named):
        monkeypatch.setattr(Handler, action, answer)
        waits.append(released.wait(60))
        return {}

    monkeypatch.setattr(Handler, action, stall_once)
    push_folder(run, "owner/model")
    assert not waits and "ranker.json" in hub.files("owner/model")
    released.set()
