import json

import pytest
import timm
from huggingface_hub import constants, hf_hub_download
from support.hub_server import READ_TOKEN, WRITE_TOKEN, Repo, running_hub
from transformers import pipeline

from hf_cbamr import Ranker
from hf_cbamr.artifacts.push import check_before_training
from hf_cbamr.ranker.publishing import push_folder

PUBLIC = {"ranker.json", "config.json", "model.safetensors", "README.md", "results.json"}


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path) as hub:
        yield hub


def test_push_then_download_then_predict(hub, run, photos):
    assert push_folder(run, "model") == f"{hub.url}/owner/model"
    assert Ranker.from_pretrained("owner/model").predict(photos) == Ranker.from_pretrained(run).predict(photos)
    assert len(pipeline("image-classification", "owner/model")(photos[0])) == 2
    assert timm.create_model("hf-hub:owner/model", pretrained=True).num_classes == 2


def test_a_downloaded_ranker_loads_offline(hub, run, monkeypatch):
    push_folder(run, "owner/model")
    labels = Ranker.from_pretrained("owner/model").labels
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Ranker.from_pretrained("owner/model").labels == labels
    with pytest.raises(FileNotFoundError, match="runs/typo is not a folder"):
        Ranker.from_pretrained("runs/typo")


def test_only_the_clean_export_is_uploaded(hub, run):
    (run / "notes.txt").write_text("private")
    push_folder(run, "lab/model")
    files = hub.files("lab/model")
    assert files.keys() == PUBLIC and len(hub.repos["model", "lab/model"].commits) == 2
    assert b'from_pretrained("lab/model")' in files["README.md"]
    assert not any(word in content for content in files.values() for word in (b".jpg", b"base64", bytes(run.parent)))


def test_a_loaded_ranker_is_pushed_with_its_evidence(hub, run):
    Ranker.from_pretrained(run).push_to_hub("owner/model")
    assert hub.files("owner/model")["results.json"] == (run / "results.json").read_bytes()


@pytest.mark.slow
def test_a_second_push_drops_stale_files_and_the_first_stays_a_revision(hub, run, photos):
    push_folder(run, "owner/model")
    expected = Ranker.from_pretrained(run).predict(photos)
    repo = hub.repos["model", "owner/model"]
    first, repo.files["LICENSE"] = repo.head, b"the owner's"
    (run / "results.json").unlink()
    push_folder(run, "owner/model")
    assert repo.files.keys() == PUBLIC - {"results.json"} | {"LICENSE"}
    assert Ranker.from_pretrained("owner/model", revision=first).predict(photos) == expected
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        Ranker.from_pretrained("owner/model", revision="v9")


def test_a_private_ranker_needs_a_token(hub, ranker, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    ranker.push_to_hub("owner/model", token=WRITE_TOKEN, private=True)
    with pytest.raises(FileNotFoundError, match="private or gated"):
        Ranker.from_pretrained("owner/model")
    assert Ranker.from_pretrained("owner/model", token=READ_TOKEN).labels == ranker.labels


def test_a_failed_upload_loses_nothing_and_can_be_repeated(hub, run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    hub.fail_commits = True
    with pytest.raises(ConnectionError, match="pushing again is safe"):
        push_folder(run, "owner/model")
    assert hub.files("owner/model") == {}
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    hub.fail_commits = False
    push_folder(run, "owner/model")
    assert hub.files("owner/model").keys() == PUBLIC


@pytest.mark.parametrize(
    ("repo_id", "token", "words"),
    [
        ("owner/model", None, "No Hub token"),
        ("owner/model", "hf_expired", "refused your token"),
        ("owner/model", READ_TOKEN, "read-only"),
        ("stranger/new", WRITE_TOKEN, "owner, lab"),
        ("stranger/old", WRITE_TOKEN, "refused your token"),
        ("owner/public", WRITE_TOKEN, "exists and is public"),
        ("owner/a b", WRITE_TOKEN, "Repo id"),
    ],
)
def test_credentials_are_checked_without_creating_anything(hub, monkeypatch, repo_id, token, words):
    monkeypatch.delenv("HF_TOKEN")
    hub.repos = {("model", "stranger/old"): Repo(), ("model", "owner/public"): Repo()}
    with pytest.raises(ValueError, match=words):
        check_before_training(repo_id, token, private=True)
    assert check_before_training("model", WRITE_TOKEN) == "owner/model" and len(hub.repos) == 2


def test_repositories_that_hold_no_ranker_for_us_are_explained(hub, run):
    hub.repos["model", "owner/plain"] = Repo()
    with pytest.raises(FileNotFoundError, match=r"no ranker\.json"):
        Ranker.from_pretrained("owner/plain")
    push_folder(run, "owner/model")
    hub.files("owner/model")["ranker.json"] = json.dumps({"format_version": 99}).encode()
    with pytest.raises(ValueError, match="Upgrade hf-cbamr"):
        Ranker.from_pretrained("owner/model")


def test_a_fine_grained_token_needs_the_right_to_write_there(hub):
    assert check_before_training("lab/new", "hf_fine") == "lab/new"
    with pytest.raises(ValueError, match="may not write to owner/new"):
        check_before_training("owner/new", "hf_fine")


def test_a_plain_model_is_not_mistaken_for_an_unreachable_hub(hub, monkeypatch):
    hub.repos["model", "owner/plain"] = Repo(commits={"a" * 40: {"config.json": b"{}"}})
    hf_hub_download("owner/plain", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match=r"no ranker\.json.*hf-cbamr calibrate"):
        Ranker.from_pretrained("owner/plain")
