"""A stand-in for Kaggle on loopback, with enough of its API for kagglehub to download data."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from kagglesdk import kaggle_env


class Kaggle(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.datasets = {}  # "owner/name" -> the bytes of its zip
        self.competitions = {}  # name -> {file name: bytes}
        self.calls = []


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.reply(200, b"")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = self.path.rpartition("/")[2]
        self.server.calls.append(call)
        dataset = self.server.datasets.get(f"{request.get('ownerSlug')}/{request.get('datasetSlug')}")
        competition = self.server.competitions.get(request.get("competitionName"))
        if call == "GetDataset" and dataset:
            self.reply(200, b'{"currentVersionNumber": 1}', "application/json")
        elif call == "DownloadDataset" and dataset:
            self.reply(200, dataset)
        elif call == "DownloadDataFile" and competition:
            self.reply(200, competition[request["fileName"]])
        else:
            self.reply(403, b'{"code": 403, "message": "Permission denied"}', "application/json")

    def reply(self, status, content, kind="application/octet-stream"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


def point_kagglehub_at(url, patch):
    patch.delenv("KAGGLE_API_ENVIRONMENT", raising=False)
    patch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, url)


@contextmanager
def running_kaggle(folder):
    """Serve Kaggle and point the client at it, signed out, with its cache and settings under `folder`."""
    with Kaggle() as kaggle, pytest.MonkeyPatch.context() as patch:
        point_kagglehub_at(kaggle.url, patch)
        for name in ("HOME", "KAGGLEHUB_CACHE", "KAGGLE_CONFIG_DIR"):
            patch.setenv(name, str(folder))
        for name in ("KAGGLE_USERNAME", "KAGGLE_KEY", "KAGGLE_API_TOKEN"):
            patch.delenv(name, raising=False)
        for name in ("DISABLE_KAGGLE_CACHE", "DISABLE_COLAB_CACHE"):
            patch.setenv(name, "1")
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=kaggle.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield kaggle
        finally:
            kaggle.shutdown()
