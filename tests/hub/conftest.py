import pytest
from support.rankers import copy_of_run, finished_run, tiny_ranker


@pytest.fixture
def run(tmp_path_factory):
    return copy_of_run(tmp_path_factory)


@pytest.fixture(scope="session")
def splits(tmp_path_factory):
    return finished_run(tmp_path_factory)[1]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Paths of seven pictures."""
    return sorted(map(str, (finished_run(tmp_path_factory)[0].parent / "photos").glob("*/*.jpg")))[::18]


@pytest.fixture
def ranker(tmp_path):
    return tiny_ranker("timm", tmp_path)


@pytest.fixture
def text_ranker(tmp_path):
    return tiny_ranker("text", tmp_path)
