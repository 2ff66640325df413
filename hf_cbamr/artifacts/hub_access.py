"""Ask the Hub whether a push is allowed, and tell its passing faults from the user's mistakes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

# By default the client waits for ever, and a training with it.
_SECONDS_TO_ANSWER = 30
_LOGIN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


def with_owner(api: HfApi, repo_id: str) -> str:
    """A bare name belongs to the token's user."""
    validate_repo_id(repo_id)
    if "/" in repo_id:
        return repo_id
    return f"{api.whoami()['name']}/{repo_id}"


def check_access(api: HfApi, repo_id: str, private: bool | None, repo_type: str = "model") -> bool:
    """Refuse a repository that the token cannot write, or that is not as `private` asks. Returns whether it exists."""
    try:
        is_private = api.repo_info(repo_id, repo_type=repo_type, timeout=_SECONDS_TO_ANSWER).private
    except RepositoryNotFoundError:
        # The Hub limits `whoami` strictly, so the pushes during a training do without it.
        _check_may_create(api.whoami(), repo_id)
        return False
    api.auth_check(repo_id, repo_type=repo_type, write=True)
    if private is True and not is_private:
        raise ValueError(
            f"You asked for a private push, but {repo_id} exists and is public. "
            "Make it private in its settings, or choose another name."
        )
    if private is False and is_private:
        raise ValueError(
            f"You asked for a public push, but {repo_id} exists and is private. Making it public would also publish "
            "its history, so do that in its settings, or choose another name, or push without asking for public."
        )
    return True


@contextmanager
def hub_errors(situation: str) -> Iterator[None]:
    """Turn the client's errors into a ValueError for the user's mistakes, and a ConnectionError for the rest."""
    try:
        yield
    except LocalTokenNotFoundError:
        raise ValueError(f"No Hub token was found. {_LOGIN}") from None
    except OfflineModeIsEnabled:
        raise ValueError(f"{situation}. HF_HUB_OFFLINE forbids it, so unset that.") from None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise ValueError(f"{situation}. The Hub refused your token. {_LOGIN}") from error
        raise ConnectionError(f"{situation}. {error}") from error
    except json.JSONDecodeError as error:  # The client parses some answers before it looks at their status.
        raise ConnectionError(f"{situation}. The Hub answered with a page of errors.") from error
    except ValueError:
        raise
    except Exception as error:  # transport errors share no base class across the client's HTTP and Xet back ends
        raise ConnectionError(f"{situation}. {type(error).__name__}: {error}") from error


def _check_may_create(account: Mapping[str, Any], repo_id: str) -> None:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise ValueError(f"Your Hub token is read-only, so it cannot push to {repo_id}. {_LOGIN}")
    owner = repo_id.split("/")[0].lower()
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    if owner not in map(str.lower, owners):
        raise ValueError(f"You cannot create {repo_id}: choose an owner among {', '.join(owners)}.")
    if token.get("role") == "fineGrained" and not _writable_with(token) & {repo_id.lower(), owner}:
        raise ValueError(f"Your fine-grained Hub token may not write to {repo_id}. {_LOGIN}")


def _writable_with(token: Mapping[str, Any]) -> set[str]:
    """A fine-grained token lists its rights for each user, organisation and repository."""
    scopes = token.get("fineGrained", {}).get("scoped", ())
    return {scope.get("entity", {}).get("name", "").lower() for scope in scopes if "repo.write" in scope["permissions"]}
