"""A stand-in for the Hugging Face Hub on loopback, with enough of its API for the real client to push and download."""

import base64
import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

WRITE_TOKEN, READ_TOKEN = "hf_stand_in_write", "hf_stand_in_read"
ROLES = {"hf_fine": "fineGrained", WRITE_TOKEN: "write", READ_TOKEN: "read"}
USER, ORGANIZATION = "owner", "lab"
REPO = r"(?P<name>[\w.-]+/[\w.-]+)"
API_REPO = rf"/api/(?P<kind>model|space)s/{REPO}"


class Refusal(Exception):
    def __init__(self, status, code=""):
        self.status, self.code = status, code


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})  # commit hash -> {file name: bytes}, oldest first
    titles: dict = field(default_factory=dict)  # file name -> the title of the commit that last wrote it

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def resolve(self, revision):
        if revision not in (None, "main", *self.commits):
            raise Refusal(404, "RevisionNotFound")
        return self.head if revision in (None, "main") else revision


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # ("model" or "space", repo id) -> Repo
        self.blobs = {}
        self.fail_commits = False
        self.outages = {}  # an action of the handler -> how many more times it answers with a proxy's page of errors
        self.actions = []  # those that were asked for, in order

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # of a client that has given up
            super().handle_error(request, client_address)

    def files(self, name, kind="model"):
        return self.repos[kind, name].files


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("GET", "/api/whoami-v2", "whoami"),
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("GET", API_REPO + "/auth-check/write", "check_write"),
        ("POST", API_REPO + "/preupload/main", "preupload"),
        ("POST", API_REPO + "/commit/main", "commit"),
        ("GET", API_REPO + r"/tree/(?P<revision>\w+)", "tree"),
        ("GET", API_REPO + r"(?:/revision/(?P<revision>\w+))?", "info"),
        ("POST", r".*\.git/info/lfs/objects/batch", "lfs_batch"),
        ("PUT", r"/blobs/(?P<oid>\w+)", "put_blob"),
        ("GET", rf"(?:/(?P<kind>space)s)?/{REPO}/resolve/(?P<revision>\w+)/(?P<path>.+)", "download"),
    )

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.role = ROLES.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        self.extra_headers = {}
        try:
            status, content = 200, self.route()
        except Refusal as refusal:
            status, content = refusal.status, {"error": f"refused with {refusal.status}"}
            self.extra_headers["X-Error-Code"] = refusal.code
            if refusal.status == 502:
                content = b"<html>Bad gateway</html>"
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.extra_headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *args):
        pass

    def route(self):
        for method, pattern, action in self.ROUTES:
            match = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
            if match and method == self.command.replace("HEAD", "GET"):
                self.server.actions.append(action)
                if self.server.outages.get(action):
                    self.server.outages[action] -= 1
                    raise Refusal(502)
                return getattr(self, action)(**match.groupdict())
        raise Refusal(404, "EntryNotFound")

    def repo(self, kind, name):
        repo = self.server.repos.get((kind or "model", name))
        if repo is None or (repo.private and not self.role):
            raise Refusal(404, "RepoNotFound")
        return repo

    def check_write(self, name, kind=None):
        if self.role != "write" or name.split("/")[0] not in (USER, ORGANIZATION):
            raise Refusal(403)
        return {}

    def whoami(self):
        if not self.role:
            raise Refusal(401)
        # The fine-grained token may write to the organisation, and only read the user's own repositories.
        rights = {USER: ["repo.content.read"], ORGANIZATION: ["repo.write"]}
        scoped = [{"entity": {"name": name}, "permissions": allowed} for name, allowed in rights.items()]
        token = {"role": self.role, "fineGrained": {"scoped": scoped}}
        return {"name": USER, "orgs": [{"name": ORGANIZATION}], "auth": {"accessToken": token}}

    def create(self):
        request = json.loads(self.body)
        kind, name = request.get("type", "model"), f"{request['organization'] or USER}/{request['name']}"
        self.check_write(name)
        self.server.repos.setdefault((kind, name), Repo(private=request.get("visibility") == "private"))
        return {"url": f"{self.server.url}/{'spaces/' if kind == 'space' else ''}{name}"}

    def validate(self):
        huggingface_hub.RepoCard(json.loads(self.body)["content"])
        return {}

    def preupload(self, kind, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def lfs_batch(self):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        return {"objects": objects}

    def put_blob(self, oid):
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, kind, name):
        self.check_write(name)
        if self.server.fail_commits:
            raise Refusal(500)
        repo = self.repo(kind, name)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and value.get("parentCommit", repo.head) != repo.head:
                raise Refusal(412)
            if line["key"] == "header":
                title = value["summary"]
            else:
                repo.titles[value["path"]] = title
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = hashlib.sha1(repo.head.encode() + self.body).hexdigest()
        repo.commits[commit] = files
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"}

    def info(self, kind, name, revision):
        repo = self.repo(kind, name)
        commit = repo.resolve(revision)
        siblings = [{"rfilename": path} for path in repo.commits[commit]]
        return {"id": name, "sha": commit, "private": repo.private, "siblings": siblings}

    def tree(self, kind, name, revision):
        repo = self.repo(kind, name)
        files = repo.commits[repo.resolve(revision)].items()
        return [_entry(path, data, repo.titles.get(path, "initial commit")) for path, data in files]

    def download(self, kind, name, revision, path):
        repo = self.repo(kind, name)
        commit = self.extra_headers["X-Repo-Commit"] = repo.resolve(revision)
        if path not in repo.commits[commit]:
            raise Refusal(404, "EntryNotFound")
        self.extra_headers["ETag"] = f'"{_oid(repo.commits[commit][path])}"'
        return repo.commits[commit][path]


def _entry(path, content, title):
    entry = {"type": "file", "path": path, "size": len(content), "oid": _oid(content)}
    entry["lastCommit"] = {"id": "0" * 40, "title": title, "date": "2026-01-01T00:00:00.000Z"}
    if path.endswith(".safetensors"):
        entry["lfs"] = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    return entry


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def running_hub(folder):
    """Serve a Hub and point the client at it, with a write token and its cache and token file under `folder`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:

        def only_the_stand_in(request):
            assert str(request.url).startswith(f"{hub.url}/"), f"a test tried to reach {request.url}"

        def client():
            session = _http.default_client_factory()
            session.event_hooks["request"].insert(0, only_the_stand_in)
            return session

        patch.setenv("HF_TOKEN", WRITE_TOKEN)
        patch.setattr("hf_cbamr.artifacts.push.SECONDS_BEFORE_RETRIES", (0, 0))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_STORED_TOKENS_PATH": str(folder / "stored_tokens"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            patch.setattr(constants, name, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr(transformers.utils.hub, "_hf_api", None)
        huggingface_hub.set_client_factory(client)
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.set_client_factory(_http.default_client_factory)
