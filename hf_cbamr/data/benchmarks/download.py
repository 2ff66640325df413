"""Download a benchmark's public copies with their hosts' own clients, giving up quickly if there is no way in."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import huggingface_hub

from .base import Benchmark

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 4


def downloaders(benchmark: Benchmark) -> dict[str, Callable[[], Path]]:
    """For each public copy, in order of preference, its name and a function that fetches it."""
    found: dict[str, Callable[[], Path]] = {}
    if benchmark.hub_dataset:
        found[f"the Hub ({benchmark.hub_dataset[0]})"] = partial(_from_hub, *benchmark.hub_dataset)
    if benchmark.kaggle_dataset:
        found[f"Kaggle ({benchmark.kaggle_dataset})"] = partial(_from_kaggle, benchmark.kaggle_dataset)
    if benchmark.kaggle_competition:
        found[f"Kaggle ({benchmark.kaggle_competition[0]})"] = partial(_from_kaggle, *benchmark.kaggle_competition)
    return found


def download(benchmark: Benchmark, failures: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each copy that downloads, and add to ``failures`` why the others did not."""
    if benchmark.hub_dataset:
        cached = huggingface_hub.try_to_load_from_cache(*benchmark.hub_dataset, repo_type="dataset")
        if isinstance(cached, str):
            yield "the Hub's cache", Path(cached)
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        failures.append("No download was tried, because HF_HUB_OFFLINE is set.")
        return
    for source, fetch in downloaders(benchmark).items():
        # At a level that shows by default: the user has to see the terms.
        logger.warning("Downloading %s from %s. %s", benchmark.title, source, benchmark.terms)
        try:
            path = fetch()
        except Exception as error:  # The clients' errors share no base class.
            reason = " ".join(str(error).split()) or repr(error)
            failures.append(f"The download from {source} failed: {reason}")
        else:
            yield source, path


def _probe(url: str) -> None:
    """The clients' first requests have no time limit, and would hang behind a firewall that drops them."""
    try:
        urlopen(Request(url, method="HEAD"), timeout=_PROBE_SECONDS).close()
    except OSError as error:
        # Any answer shows a way in, even a certificate that only the client's own trust store accepts.
        has_unknown_certificate = isinstance(error, URLError) and isinstance(error.reason, SSLError)
        if isinstance(error, HTTPError) or has_unknown_certificate:
            return
        raise ConnectionError(f"cannot reach {url} ({type(error).__name__}).") from error


def _from_kaggle(handle: str, competition_files: tuple[str, ...] = ()) -> Path:
    import kagglehub
    from kagglesdk.kaggle_env import get_endpoint, get_env

    _probe(get_endpoint(get_env()))
    if not competition_files:
        return Path(kagglehub.dataset_download(handle))
    paths = [kagglehub.competition_download(handle, name) for name in competition_files]
    return Path(paths[0]).parent


def _from_hub(repo_id: str, name: str) -> Path:
    _probe(huggingface_hub.constants.ENDPOINT)
    return Path(huggingface_hub.hf_hub_download(repo_id, name, repo_type="dataset"))
