"""Find out what a repository holds, and refuse it if a push would replace anything but an earlier push."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, RepoFile

from .digests import digest_of_file
from .hub_access import check_access
from .migrations import is_title_of_push
from .pushed_card import has_digest, is_blank, is_pushed, matches_digest, says_the_same, title_of
from .staging import (
    CARD_FILE,
    MODEL_FILES,
    PUBLIC_EVIDENCE,
    RANKER_FILE,
    RESULTS_FILE,
    VERIFIER_FILE,
    listed_files,
    read_json,
)

_MARKERS = (RANKER_FILE, VERIFIER_FILE)
_ENDINGS_OF_WEIGHTS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".gguf", ".h5", ".keras", ".msgpack", ".tflite"),
    *(".joblib", ".pkl", ".skops"),
)
# What the Hub starts a static Space with.
_PAGE_FILE = "index.html"
_FILES_OF_NEW_SPACE = (".gitattributes", CARD_FILE, _PAGE_FILE, "style.css")
_LINK_IN_NEW_CARD = "spaces-config-reference"
_WORDS_IN_NEW_PAGE = "Welcome to your static Space"
_MOST_NAMES_SHOWN = 5

# Our digest of each large file that this process has pushed or fetched, by the SHA-256 that the Hub lists.
# With it, a trainer does not download its own weights at each save.
DIGESTS_BY_SHA256: dict[str, str] = {}


class ModelKind(NamedTuple):
    """What a newer version of a model has in common with the older. Anything else is another model."""

    modality: str
    labels: list[str]
    is_onnx: bool = False

    @classmethod
    def of_marker(cls, content: Mapping[str, Any]) -> "ModelKind":
        files = content["files"]
        has_tokenizer = any(name.startswith("tokenizer") for name in files)
        modality = content.get("modality", "text" if has_tokenizer else "image")  # a verifier states none
        is_onnx = any(name.endswith(".onnx") for name in files)
        return cls(modality, list(content.get("labels", ())), is_onnx)

    def __str__(self) -> str:
        words = f"{'an ONNX' if self.is_onnx else 'a'} model of {self.modality}s"
        if self.labels:
            words += f" with the classes {', '.join(self.labels)}"
        return words


@dataclass(frozen=True)
class Destination:
    """A repository that may be pushed to, as it was at `commit`. `replaced` are the files of an earlier push."""

    exists: bool
    commit: str | None = None
    replaced: frozenset[str] = frozenset()
    card: str = ""


@dataclass(frozen=True)
class _Snapshot:
    """A repository's files at one commit. They are fetched into `scratch`, so no cached file stands in for one."""

    api: HfApi
    info: Any
    repo_id: str
    repo_type: str
    names: set[str]
    scratch: str

    def fetch(self, name: str) -> Path:
        path = self.api.hf_hub_download(
            self.repo_id, name, repo_type=self.repo_type, revision=self.info.sha, cache_dir=self.scratch
        )
        return Path(path)

    def read_text(self, name: str) -> str:
        if name not in self.names:
            return ""
        return self.fetch(name).read_text(encoding="utf-8-sig", errors="replace")

    def last_commit_title(self, name: str) -> str:
        entries = self.api.list_repo_tree(self.repo_id, repo_type=self.repo_type, revision=self.info.sha, expand=True)
        for entry in entries:
            if entry.path == name and entry.last_commit:
                return entry.last_commit.title
        return ""

    def digests(self, names: set[str]) -> Iterator[tuple[str, str]]:
        """The name and digest of each of these files, the small ones first."""
        entries = self.api.list_repo_tree(self.repo_id, repo_type=self.repo_type, revision=self.info.sha)
        files = [entry for entry in entries if isinstance(entry, RepoFile) and entry.path in names]
        for file in sorted(files, key=lambda file: file.size):
            if file.lfs is None:
                yield file.path, digest_of_file(self.fetch(file.path))
                continue
            if file.lfs.sha256 not in DIGESTS_BY_SHA256:
                DIGESTS_BY_SHA256[file.lfs.sha256] = digest_of_file(self.fetch(file.path))
            yield file.path, DIGESTS_BY_SHA256[file.lfs.sha256]


def inspect_repository(
    api: HfApi,
    repo_id: str,
    private: bool | None,
    marker: str | None = None,
    kind: ModelKind | None = None,
    new_card: str = "",
) -> Destination:
    """Refuse a repository in which a push would replace its owner's files, or mix with another model.

    `marker`, `kind` and `new_card` are those of the export to come, as far as they are known.
    """
    info = check_access(api, repo_id, private)
    with _snapshot(api, info, repo_id, "model") as snapshot:
        if not snapshot.names:
            return Destination(exists=info is not None)
        replaced = _earlier_push(snapshot, marker, kind)
        _refuse_files(repo_id, {name for name in snapshot.names - replaced if _belongs_to_a_model(name)})
        card = snapshot.read_text(CARD_FILE)
    if not is_blank(card):
        if not says_the_same(card, new_card) and not (replaced and is_pushed(card)):
            _refuse_files(repo_id, {CARD_FILE})
        _refuse_edited_card(snapshot, card, new_card)
        replaced.add(CARD_FILE)
    return Destination(exists=True, commit=snapshot.info.sha, replaced=frozenset(replaced), card=card)


def inspect_space(api: HfApi, space_id: str, private: bool | None, script: str, new_card: str) -> Destination:
    """Refuse a Space that is neither new nor an earlier push of the metric in `script`."""
    info = check_access(api, space_id, private, "space")
    with _snapshot(api, info, space_id, "space") as snapshot:
        if not snapshot.names:
            return Destination(exists=info is not None)
        card = snapshot.read_text(CARD_FILE)
        is_earlier_push = script in snapshot.names and title_of(card) == title_of(new_card)
        others = [] if is_earlier_push else _added_to_space(snapshot)
    if others:
        raise ValueError(f"The Space {space_id} holds something else, such as {others[0]}. Choose another name.")
    if is_earlier_push and not is_blank(card):
        _refuse_edited_card(snapshot, card, new_card)
    return Destination(exists=True, commit=snapshot.info.sha, card=card)


@contextmanager
def _snapshot(api: HfApi, info: Any, repo_id: str, repo_type: str) -> Iterator[_Snapshot]:
    # The list may be of a later commit than `info`. Then the Hub refuses the push, which names its parent.
    names = set() if info is None else set(api.list_repo_files(repo_id, repo_type=repo_type))
    with tempfile.TemporaryDirectory() as scratch:
        yield _Snapshot(api, info, repo_id, repo_type, names, scratch)


def _earlier_push(snapshot: _Snapshot, marker: str | None, kind: ModelKind | None) -> set[str]:
    """The files that an earlier push of this kind of model left, apart from its card."""
    markers = [name for name in _MARKERS if name in snapshot.names and marker in (name, None)]
    if not markers:
        return set()
    path = snapshot.fetch(markers[0])
    try:
        content = read_json(path)
        files = set(listed_files(content, path)) & snapshot.names
    except ValueError:
        return set()
    earlier_kind = ModelKind.of_marker(content)
    if kind is not None and earlier_kind != kind:
        raise ValueError(
            f"{snapshot.repo_id} holds another model: {earlier_kind}, and this is {kind}. Choose another name, or "
            "delete its files there first."
        )
    # Another tool's push of a model takes the same names, and leaves the marker.
    sealed_digests = content.get("digests", {})
    for name, digest in snapshot.digests(files & sealed_digests.keys()):
        if digest != sealed_digests[name]:
            _refuse_files(snapshot.repo_id, {name})
    if RESULTS_FILE in snapshot.names and _holds_our_results(snapshot.fetch(RESULTS_FILE)):
        files.add(RESULTS_FILE)
    return {markers[0], *files}


def _holds_our_results(path: Path) -> bool:
    """Their digest cannot tell, since `evaluate` may have written them after the export."""
    try:
        return "format_version" in read_json(path)
    except ValueError:
        return False


def _belongs_to_a_model(name: str) -> bool:
    if name == CARD_FILE or name.endswith("training_args.bin"):  # which hold no weights
        return False
    return name in (*_MARKERS, *PUBLIC_EVIDENCE, *MODEL_FILES) or name.endswith(_ENDINGS_OF_WEIGHTS)


def _added_to_space(snapshot: _Snapshot) -> list[str]:
    """The files that are not as the Hub made them."""
    added = sorted(snapshot.names.difference(_FILES_OF_NEW_SPACE))
    card_lines = snapshot.read_text(CARD_FILE).splitlines()
    if not is_blank("\n".join(line for line in card_lines if _LINK_IN_NEW_CARD not in line)):
        added.append(CARD_FILE)
    if _PAGE_FILE in snapshot.names and _WORDS_IN_NEW_PAGE not in snapshot.read_text(_PAGE_FILE):
        added.append(_PAGE_FILE)
    return added


def _refuse_files(repo_id: str, names: set[str]) -> None:
    if not names:
        return
    shown = ", ".join(sorted(names)[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        shown += f" and {len(names) - _MOST_NAMES_SHOWN} more"
    raise ValueError(
        f"{repo_id} holds another model's files: {shown}. A push would replace them or be mixed up with them. "
        "Choose another name, or delete them there first."
    )


def _refuse_edited_card(snapshot: _Snapshot, card: str, new_card: str) -> None:
    if says_the_same(card, new_card):
        return
    is_as_pushed = matches_digest(card) if has_digest(card) else is_title_of_push(snapshot.last_commit_title(CARD_FILE))
    if not is_as_pushed:
        raise ValueError(
            f"The {CARD_FILE} of {snapshot.repo_id} was edited on the Hub, and a push would replace it. Copy the edits "
            f"into the {CARD_FILE} that you push, and delete the one on the Hub. Or choose another name."
        )
