"""Ask the Hub whether a push is allowed, and tell its passing faults from the user's mistakes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

# By default the client waits for ever, and a training with it.
_SECONDS_TO_ANSWER = 30
_SECONDS_TO_TAKE_UPLOAD = 120
_LOGIN = "Run `hf auth login` or set HF_TOKEN, with a token that may write."


def with_owner(api: HfApi, repo_id: str) -> str:
    """A bare name belongs to the token's user."""
    validate_repo_id(repo_id)
    if "/" in repo_id:
        return repo_id
    return f"{api.whoami()['name']}/{repo_id}"


def check_access(api: HfApi, repo_id: str, private: bool | None, repo_type: str = "model") -> Any:
    """Refuse a repository that the token cannot write, or that is not as `private` asks.

    Returns the Hub's description of it, or None if it does not exist.
    """
    try:
        info = api.repo_info(repo_id, repo_type=repo_type)
    except RepositoryNotFoundError:
        # The Hub limits `whoami` strictly, so the pushes during a training do without it.
        _check_may_create(api.whoami(), repo_id)
        return None
    api.auth_check(repo_id, repo_type=repo_type, write=True)
    if private is True and not info.private:
        raise ValueError(
            f"You asked for a private push, but {repo_id} exists and is public. "
            "Make it private in its settings, or choose another name."
        )
    if private is False and info.private:
        raise ValueError(
            f"You asked for a public push, but {repo_id} exists and is private. Making it public would also publish "
            "its history, so do that in its settings, or choose another name, or push without asking for public."
        )
    return info


@contextmanager
def talking_to_hub(situation: str) -> Iterator[None]:
    """Give each call a timeout. The user's mistakes raise a ValueError, and all other faults a ConnectionError."""
    before_each_request = get_session().event_hooks["request"]
    before_each_request.append(_limit_waiting)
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
    finally:
        before_each_request.remove(_limit_waiting)


def _limit_waiting(request: Any) -> None:
    """Most of the client's methods take no timeout. This one is for silence, so a long upload may go on."""
    seconds = _SECONDS_TO_ANSWER if request.method in ("GET", "HEAD") else _SECONDS_TO_TAKE_UPLOAD
    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: own or seconds for phase, own in timeouts.items()}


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
