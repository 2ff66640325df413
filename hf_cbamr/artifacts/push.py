"""Upload exports and the metric to the Hub, each as one commit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from .staging import CARD_FILE, RESULTS_FILE, listed_files, read_json

# A card on disk loads the model from its own folder; on the Hub it names the repository.
LOCAL_SNIPPET, LOCAL_NAME = 'from_pretrained(".")', 'name = "."'

_LOGIN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


def check_credentials(
    repo_id: str, token: str | None = None, *, private: bool | None = None, repo_type: str = "model"
) -> str:
    """Fail now if a push to `repo_id` would be refused later. Creates nothing; returns the id with its owner."""
    validate_repo_id(repo_id)
    api = HfApi(token=token)
    with _hub_errors(f"Could not check your access to {repo_id}"):
        account = api.whoami()
        if "/" not in repo_id:
            repo_id = f"{account['name']}/{repo_id}"
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ValueError(f"Your Hub token is read-only, so it cannot push to {repo_id}. {_LOGIN}")
        try:
            is_private = api.repo_info(repo_id, repo_type=repo_type).private
        except RepositoryNotFoundError:
            owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
            if repo_id.split("/")[0].lower() not in map(str.lower, owners):
                raise ValueError(f"You cannot create {repo_id}: choose an owner among {', '.join(owners)}.") from None
            if not _may_create(account.get("auth", {}).get("accessToken", {}), repo_id):
                raise ValueError(f"Your fine-grained Hub token may not write to {repo_id}. {_LOGIN}") from None
            return repo_id
        api.auth_check(repo_id, repo_type=repo_type, write=True)
    if private and not is_private:
        raise ValueError(
            f"You asked for a private push, but {repo_id} exists and is public. "
            "Make it private in its settings, or choose another name."
        )
    return repo_id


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
    repo_id = check_credentials(repo_id, token, private=private)
    files: dict[str, Path | bytes] = dict(paths)
    if CARD_FILE in files:
        card = paths[CARD_FILE].read_text(encoding="utf-8")
        for local in (LOCAL_SNIPPET, LOCAL_NAME):
            card = card.replace(local, local.replace('"."', f'"{repo_id}"'))
        files[CARD_FILE] = card.encode()
    api = HfApi(token=token)
    with _hub_errors(f"The upload to {repo_id} failed. Nothing is lost, and pushing again is safe"):
        url = api.create_repo(repo_id, private=private is not False, exist_ok=True)
        deletions = [
            CommitOperationDelete(name) for name in sorted(_previous_export(api, repo_id, marker) - files.keys())
        ]
        api.create_commit(
            repo_id, [*_additions(files), *deletions], commit_message=commit_message or "Upload with hf-cbamr"
        )
    return str(url)


def push_space(
    files: Mapping[str, bytes], script: str, repo_id: str, *, token: str | None = None, private: bool | None = None
) -> str:
    """Upload an `evaluate` module as a Space, so that `evaluate.load(repo_id)` finds it. Returns its URL."""
    repo_id = check_credentials(repo_id, token, private=private, repo_type="space")
    files = {f"{repo_id.split('/')[1]}.py": files[script], **files}  # evaluate looks for a script named after the Space
    api = HfApi(token=token)
    with _hub_errors(f"The upload to {repo_id} failed, and pushing again is safe"):
        url = api.create_repo(
            repo_id, repo_type="space", space_sdk="static", private=private is not False, exist_ok=True
        )
        api.create_commit(repo_id, _additions(files), repo_type="space", commit_message="Upload with hf-cbamr")
    return str(url)


def _may_create(token: Mapping[str, Any], repo_id: str) -> bool:
    """A fine-grained token lists its rights for each user, organisation and repository."""
    if token.get("role") != "fineGrained":
        return True
    scopes = token.get("fineGrained", {}).get("scoped", ())
    writable = {
        scope.get("entity", {}).get("name", "").lower() for scope in scopes if "repo.write" in scope["permissions"]
    }
    return bool(writable & {repo_id.lower(), repo_id.split("/")[0].lower()})


def _additions(files: Mapping[str, Path | bytes]) -> list[CommitOperationAdd]:
    return [CommitOperationAdd(name, content) for name, content in files.items()]


def _previous_export(api: HfApi, repo_id: str, marker: str) -> set[str]:
    """The files that an earlier push left in the repository."""
    present = set(api.list_repo_files(repo_id))
    if marker not in present:
        return set()
    names = {CARD_FILE, RESULTS_FILE}
    with suppress(ValueError):  # a damaged marker must not block its replacement
        path = Path(api.hf_hub_download(repo_id, marker))
        names.update(listed_files(read_json(path), path))
    return names & present


@contextmanager
def _hub_errors(situation: str) -> Iterator[None]:
    """Turn the client's errors into a ValueError for credentials and a ConnectionError for the rest."""
    try:
        yield
    except LocalTokenNotFoundError:
        raise ValueError(f"No Hub token was found. {_LOGIN}") from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise ValueError(f"{situation}. The Hub refused your token. {_LOGIN}") from error
        raise ConnectionError(f"{situation}. {error}") from error
    except ValueError:
        raise
    except Exception as error:  # transport errors share no base class across the client's HTTP and Xet back ends
        raise ConnectionError(f"{situation}. {type(error).__name__}: {error}") from error
