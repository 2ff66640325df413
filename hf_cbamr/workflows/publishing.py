"""Upload a finished export."""

import os
from pathlib import Path

from ..artifacts.manifest import read_manifest
from ..artifacts.staging import RANKER_FILE, check_export, marker_in
from ..evidence.guarantee import state_guarantee
from ..inference.publishing import push_folder


def push(folder: str | os.PathLike[str], repo_id: str, *, private: bool | None = None) -> str:
    """`hf-cbamr push`: upload a ranker or a verifier with its card, and return the repository's URL.

    A new repository is private, unless `private` is False.
    """
    if marker_in(Path(folder)) == RANKER_FILE:
        manifest = read_manifest(Path(folder))
        if not check_export(Path(folder), RANKER_FILE):  # or else the push is refused
            print(state_guarantee(manifest.calibration, manifest.reverse))
    return push_folder(folder, repo_id, private=private)
