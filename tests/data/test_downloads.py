"""The real clients, against stand-ins on loopback."""

import io
import json
import socket
import ssl
import zipfile
from urllib.error import URLError
from urllib.parse import parse_qs

import datasets
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import HfFileSystem, constants
from support import benchmark_trees as trees
from support import hub_server
from support.kaggle_server import point_kagglehub_at, running_kaggle
from support.pictures import labels_of, rows_of

from hf_cbamr import load_benchmark, load_data
from hf_cbamr.data.benchmarks import download

API = rf"/api/(?P<kind>dataset)s/{hub_server.REPO}"


class DatasetHandler(hub_server.Handler):
    ROUTES = (
        ("GET", API + r"/tree/(?P<revision>\w+)", "tree"),
        ("POST", API + r"/paths-info/(?P<revision>\w+)", "paths_info"),
        ("GET", API + r"(?:/revision/(?P<revision>\w+))?", "info"),
        ("GET", rf"/(?P<kind>dataset)s/{hub_server.REPO}/resolve/(?P<revision>\w+)/(?P<path>.+)", "download"),
    )

    def paths_info(self, **repo):
        request = json.loads(self.body) if self.body.startswith(b"{") else parse_qs(self.body.decode())
        return [file for file in self.tree(**repo) if file["path"] in request["paths"]]


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, monkeypatch):
    with hub_server.running_hub(tmp_path_factory.mktemp("hub")) as hub:
        hub.RequestHandlerClass = DatasetHandler
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "USE_PARQUET_EXPORT": False}.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield hub
        HfFileSystem.clear_instance_cache()


@pytest.fixture(autouse=True)
def kaggle(tmp_path_factory):
    with running_kaggle(tmp_path_factory.mktemp("kaggle")) as kaggle:
        yield kaggle


def publish(hub, name, files):
    hub.repos["dataset", name] = hub_server.Repo(commits={"a" * 40: files})


def test_utkface_downloads_from_the_hub_with_its_terms_and_then_needs_no_network(tmp_path, hub, caplog, monkeypatch):
    labels = trees.utkface(tmp_path / "faces")
    publish(hub, "py97/UTKFace-Cropped", {"UTKFace.tar.gz": trees.pack(tmp_path / "faces", "gztar").read_bytes()})
    assert rows_of(load_benchmark("utkface"), "label") == labels
    assert "non-commercial" in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert rows_of(load_benchmark("utkface"), "label") == labels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "handle", "write"),
    [
        ("utkface", "jangedoo/utkface-new", trees.utkface_on_kaggle),
        ("age_prediction", "mariafrenti/age-prediction", trees.age_prediction),
    ],
)
def test_kaggle_data_sets_download_once_without_an_account(tmp_path, kaggle, name, handle, write):
    labels = write(tmp_path / "tree")
    kaggle.datasets[handle] = trees.pack(tmp_path / "tree").read_bytes()
    for _ in range(2):
        assert rows_of(load_benchmark(name), "label") == labels
    assert kaggle.calls == ["GetDataset", "DownloadDataset"]


@pytest.mark.slow
def test_dr_needs_an_account_and_accepted_rules(tmp_path, kaggle, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"(?s)not authenticated.*train\.zip\.001"):
        load_benchmark("dr")
    monkeypatch.setenv("KAGGLE_USERNAME", "stand-in")
    monkeypatch.setenv("KAGGLE_KEY", "stand-in")
    with pytest.raises(FileNotFoundError, match="competition rules"):
        load_benchmark("dr")
    grades = trees.dr(tmp_path / "dr", tmp_path / "scratch")
    kaggle.competitions["diabetic-retinopathy-detection"] = {
        p.name: p.read_bytes() for p in (tmp_path / "dr").iterdir()
    }
    assert rows_of(load_benchmark("dr"), "label").keys() == grades.keys()


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_without_a_network_the_error_says_what_to_fetch_and_where_to_put_it(tmp_path, monkeypatch, listening):
    monkeypatch.setattr(download, "_PROBE_SECONDS", 0.1)
    monkeypatch.setenv("HF_CBAMR_DATA", str(tmp_path))
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(FileNotFoundError) as error:
            patch.setattr(constants, "ENDPOINT", url)
            point_kagglehub_at(url, patch)
            load_benchmark("utkface")
    assert str(error.value).count("cannot reach") == 2
    assert "Get UTKFace.tar.gz" in str(error.value) and f"put it in {tmp_path / 'utkface'}" in str(error.value)


def test_nsfw_a_named_folder_and_offline_mode_never_download(tmp_path, kaggle, monkeypatch):
    with pytest.raises(FileNotFoundError, match="your own"):
        load_benchmark("nsfw")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_benchmark("age_prediction", tmp_path / "typo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        load_benchmark("age_prediction")
    assert kaggle.calls == []


@pytest.mark.slow
def test_a_hub_id_loads_with_its_own_splits_and_class_names(hub):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["none", "mild"]))
    files = {}
    for split, shades in {"train": range(20), "test": range(20, 24)}.items():
        columns = {"image": [np.full((4, 4), shade, np.uint8) for shade in shades], "label": [s % 2 for s in shades]}
        datasets.Dataset.from_dict(columns, features).to_parquet(buffer := io.BytesIO())
        files[f"{split}-00000-of-00001.parquet"] = buffer.getvalue()
    publish(hub, "lab/scans", files)
    splits = load_data("lab/scans", link_copies=False)
    assert labels_of(splits) == ["none", "mild"]
    assert [(row["image"].getpixel((0, 0)), row["label"]) for row in splits["test"]] == [
        (s, s % 2) for s in range(20, 24)
    ]
    with pytest.raises(FileNotFoundError, match="lab/typo is not a file or folder here"):
        load_data("lab/typo")


def test_offline_the_hubs_own_cache_serves(tmp_path, hub, monkeypatch):
    labels = trees.utkface(tmp_path / "faces")
    publish(hub, "py97/UTKFace-Cropped", {"UTKFace.tar.gz": trees.pack(tmp_path / "faces", "gztar").read_bytes()})
    huggingface_hub.hf_hub_download("py97/UTKFace-Cropped", "UTKFace.tar.gz", repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert rows_of(load_benchmark("utkface"), "label") == labels


def test_the_probe_leaves_certificates_to_the_client(monkeypatch):
    def refuse(*_, **__):
        raise URLError(ssl.SSLCertVerificationError())

    monkeypatch.setattr(download, "urlopen", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "file")
    assert download._from_hub("owner/name", "file").name == "file"


def test_kaggles_single_file_downloads_load(tmp_path):
    grades = trees.dr(tmp_path / "dr", tmp_path / "scratch")
    for part in list((tmp_path / "dr").glob("train.zip.*")):
        with zipfile.ZipFile(f"{part}.zip", "w") as wrapper:
            wrapper.write(part, part.name)
        part.unlink()
    assert rows_of(load_benchmark("dr", tmp_path / "dr"), "label").keys() == grades.keys()
