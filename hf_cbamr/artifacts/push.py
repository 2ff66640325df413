"""Upload exports and the metric to the Hub, each as one commit."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoCard

from .digests import has_changed
from .hub_access import check_access, hub_errors, with_owner
from .staging import CARD_FILE, MODEL_FILES, PUBLIC_EVIDENCE, RANKER_FILE, VERIFIER_FILE, listed_files, read_json

logger = logging.getLogger(__name__)

# A card on disk loads the model from its own folder; on the Hub it names the repository.
LOCAL_SNIPPET = 'from_pretrained(".")'
LOCAL_NAME = 'name = "."'
SECONDS_BEFORE_RETRIES = (1, 4)

_COMMIT_MESSAGE = "Upload with hf-cbamr"
_CONFIG_FILE = "config.json"
_MARKERS = (RANKER_FILE, VERIFIER_FILE)
_ENDINGS_OF_WEIGHTS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".gguf", ".h5", ".keras", ".msgpack", ".tflite"),
    *(".joblib", ".pkl", ".skops"),
)
# What a repository's owner states about it, and no export knows better.
_OWNERS_METADATA = ("license", "license_name", "license_link", "language")


@dataclass(frozen=True)
class _Destination:
    """A repository that may be pushed to. `replaced` are the files of the export that it holds."""

    repo_id: str
    replaced: frozenset[str] = frozenset()
    card_metadata: Mapping[str, Any] = field(default_factory=dict)


def check_credentials(
    repo_id: str, token: str | None = None, *, private: bool | None = None, marker: str | None = None
) -> str:
    """Fail now if a push to `repo_id` would be refused later. Creates nothing; returns the id with its owner.

    `marker` is that of the export to come, where it is known.
    """
    with hub_errors(f"Could not check your access to {repo_id}"):
        return _inspect(HfApi(token=token), repo_id, private, marker).repo_id


def check_before_training(
    repo_id: str, token: str | None = None, *, private: bool | None = None, marker: str | None = None
) -> str:
    """`check_credentials`, which only warns while the Hub is down. Each push checks again."""
    try:
        return check_credentials(repo_id, token, private=private, marker=marker)
    except ConnectionError as error:
        warnings.warn(f"The training starts, though its push may fail. {error}", stacklevel=2)
        return repo_id


@contextmanager
def surviving_failed_push() -> Iterator[None]:
    """For a push that accompanies a save. The model is on disk, so nothing is worth ending the training for."""
    try:
        yield
    except (OSError, ValueError) as error:
        warnings.warn(f"The model was saved, but not pushed. {error}", stacklevel=3)


def push_files(
    paths: Mapping[str, Path],
    marker: str,
    repo_id: str,
    *,
    token: str | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
) -> str:
    """Upload an export in place of an earlier one. A new repository is private unless `private` is False."""
    api = HfApi(token=token)

    def upload() -> str:
        destination = _inspect(api, repo_id, private, marker)
        files: dict[str, Path | bytes] = dict(paths)
        if CARD_FILE in files:
            files[CARD_FILE] = _card_for(destination, paths[CARD_FILE])
        deletions = [CommitOperationDelete(name) for name in sorted(destination.replaced - files.keys())]
        url = api.create_repo(destination.repo_id, private=private is not False, exist_ok=True)
        operations: list[CommitOperation] = [*_additions(files), *deletions]
        api.create_commit(destination.repo_id, operations, commit_message=commit_message or _COMMIT_MESSAGE)
        return str(url)

    return _with_retries(upload, repo_id)


def push_space(
    files: Mapping[str, bytes], script: str, repo_id: str, *, token: str | None = None, private: bool | None = None
) -> str:
    """Upload an `evaluate` module as a Space, so that `evaluate.load(repo_id)` finds it. Returns its URL."""
    api = HfApi(token=token)

    def upload() -> str:
        space_id = with_owner(api, repo_id)
        if check_access(api, space_id, private, "space"):
            _refuse_other_space(api, space_id, script)
        named_script = f"{space_id.split('/')[1]}.py"  # evaluate looks for a script named after the Space
        additions = _additions({named_script: files[script], **files})
        url = api.create_repo(
            space_id, repo_type="space", space_sdk="static", private=private is not False, exist_ok=True
        )
        api.create_commit(space_id, additions, repo_type="space", commit_message=_COMMIT_MESSAGE)
        return str(url)

    return _with_retries(upload, repo_id)


def _with_retries(upload: Callable[[], str], repo_id: str) -> str:
    situation = f"The upload to {repo_id} failed. Nothing is lost, and pushing again is safe"
    for seconds in SECONDS_BEFORE_RETRIES:
        try:
            with hub_errors(situation):
                return upload()
        except ConnectionError:
            logger.info("The Hub did not take the upload. Trying again in %g s.", seconds)
            time.sleep(seconds)
    with hub_errors(situation):
        return upload()


def _inspect(api: HfApi, repo_id: str, private: bool | None, marker: str | None) -> _Destination:
    """Refuse a repository in which a push would replace its owner's files, or mix with another model."""
    repo_id = with_owner(api, repo_id)
    if not check_access(api, repo_id, private):
        return _Destination(repo_id)
    present = set(api.list_repo_files(repo_id))
    replaced = _earlier_export(api, repo_id, present, marker)
    in_the_way = {name for name in present - replaced if _belongs_to_a_model(name)}
    metadata = {}
    if CARD_FILE in present and in_the_way <= {CARD_FILE}:
        card = RepoCard.load(Path(api.hf_hub_download(repo_id, CARD_FILE)))
        metadata = card.data.to_dict()
        if not card.text.strip():  # as the Hub writes it for a new repository with a licence
            in_the_way.discard(CARD_FILE)
    if in_the_way:
        names = sorted(in_the_way)
        shown = ", ".join(names[:5])
        if len(names) > 5:
            shown += f" and {len(names) - 5} more"
        raise ValueError(
            f"{repo_id} holds another model's files: {shown}. A push would replace them or be mixed up with them. "
            "Choose another name, or delete them there first."
        )
    return _Destination(repo_id, frozenset(replaced), metadata)


def _earlier_export(api: HfApi, repo_id: str, present: set[str], marker: str | None) -> set[str]:
    """The files that an earlier push left, unless its marker can no longer tell them from the owner's."""
    markers = [marker] if marker else _MARKERS
    name = next((one for one in markers if one in present), None)
    if name is None:
        return set()
    path = Path(api.hf_hub_download(repo_id, name))
    try:
        content = read_json(path)
        listed = listed_files(content, path)
    except ValueError:
        return set()
    # Another tool's push of a model takes the same names, and leaves the marker.
    is_comparable = _CONFIG_FILE in present and _CONFIG_FILE in content.get("digests", ())
    if is_comparable and has_changed(content, Path(api.hf_hub_download(repo_id, _CONFIG_FILE))):
        return set()
    return {name, *PUBLIC_EVIDENCE, *listed} & present


def _belongs_to_a_model(name: str) -> bool:
    if name.endswith("training_args.bin"):  # which holds no weights
        return False
    return name in (*_MARKERS, *PUBLIC_EVIDENCE, *MODEL_FILES) or name.endswith(_ENDINGS_OF_WEIGHTS)


def _refuse_other_space(api: HfApi, space_id: str, script: str) -> None:
    present = api.list_repo_files(space_id, repo_type="space")
    # The Hub starts a static Space with a card, a page and a style sheet.
    others = sorted(set(present) - {".gitattributes", CARD_FILE, "index.html", "style.css"})
    if others and script not in present:
        raise ValueError(f"The Space {space_id} holds something else, such as {others[0]}. Choose another name.")


def _card_for(destination: _Destination, path: Path) -> bytes:
    """The card as it names its repository, with the licence that was chosen there unless it has its own."""
    text = path.read_text(encoding="utf-8")
    for local in (LOCAL_SNIPPET, LOCAL_NAME):
        text = text.replace(local, local.replace('"."', f'"{destination.repo_id}"'))
    stated = {key: value for key, value in destination.card_metadata.items() if key in _OWNERS_METADATA}
    if not stated:
        return text.encode()
    card = RepoCard(text)
    if "license" in card.data:
        stated = {key: value for key, value in stated.items() if not key.startswith("license")}
    for key, value in stated.items():
        card.data[key] = card.data.get(key) or value
    return str(card).encode()


def _additions(files: Mapping[str, Path | bytes]) -> list[CommitOperationAdd]:
    return [CommitOperationAdd(name, content) for name, content in files.items()]
