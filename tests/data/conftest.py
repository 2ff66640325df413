import datasets
import huggingface_hub
import pytest


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch):
    """Empty caches, no network, and no real data unless the test is marked for it."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HF_CBAMR_CACHE", str(cache))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache / "datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", cache / "datasets" / "downloads")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.delenv("HF_CBAMR_DATA", raising=False)
