"""Find an export: a local folder as it is, a Hub repository in the download cache."""

import os
from contextlib import suppress
from pathlib import Path

from .staging import PUBLIC_EVIDENCE, NotExportedError, listed_files, read_json


def locate_export(
    name: str | os.PathLike[str], marker: str, *, revision: str | None = None, token: str | bool | None = None
) -> Path:
    """The folder of the export called `name`. From the Hub, only the export's own files are fetched."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"{folder} is a local folder, which has no revision {revision!r}. Leave the revision out.")
        return folder
    if not isinstance(name, str) or folder.exists() or name.count("/") != 1:
        raise FileNotFoundError(f"{name} is not a folder. Give an export's folder, or a Hub id such as owner/name.")
    return _download(name, marker, revision, token)


def _download(name: str, marker: str, revision: str | None, token: str | bool | None) -> Path:
    # The Hub's client takes a third of the time that a local ONNX ranker needs to start.
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    def has_config() -> bool:
        with suppress(OSError, errors.HfHubHTTPError):
            return bool(hf_hub_download(name, "config.json", revision=revision, token=token))
        return False

    try:
        path = Path(hf_hub_download(name, marker, revision=revision, token=token))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as owner/name.") from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(f"The Hub repository {name} has no revision {revision!r}.") from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a Hub repository that you can read. "
            "If it is private or gated, run `hf auth login` or pass a token."
        ) from None
    except (errors.RemoteEntryNotFoundError, errors.LocalEntryNotFoundError) as error:
        # Offline, and behind some mirrors, a missing file looks like a missing Hub.
        if isinstance(error, errors.RemoteEntryNotFoundError) or has_config():
            raise NotExportedError(
                f"The Hub repository {name} has no {marker}: hf-cbamr did not export it. `hf-cbamr calibrate` makes a "
                "ranker of a plain classifier."
            ) from None
        raise FileNotFoundError(f"{name} is not a folder or in the cache, and the Hub could not be asked.") from error
    files = [marker, *PUBLIC_EVIDENCE]
    with suppress(ValueError):  # `read_marker` reports it, after checking whether the format is just newer
        files += listed_files(read_json(path), path)
    # The cache names a folder after its commit. Pinning that keeps a push in between from mixing two exports.
    return Path(snapshot_download(name, revision=path.parent.name, token=token, allow_patterns=files))
