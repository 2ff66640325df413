import asyncio
import base64
import io
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pandas as pd
import pytest
from aiohttp import FormData
from aiohttp.test_utils import TestClient, TestServer
from support.rankers import LABELS, read_csv
from support.runs import quick_reports

from hf_cbamr import Ranker, workflows
from hf_cbamr.service import server
from hf_cbamr.service.log import Log


def ask(ranker, requests, log=None, token=None):
    """The status and the body of each answer. All requests are sent at once."""

    async def one(client, path="/predict", **options):
        answer = await client.request("POST" if path == "/predict" else "GET", path, **options)
        return answer.status, await (answer.json() if answer.content_type == "application/json" else answer.text())

    async def all_of_them():
        app = server.Server(ranker, log and Log(log, ranker), token, 4, 50_000).app
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            posts = [options for options in requests if "path" not in options]
            answers = await asyncio.gather(*(one(client, **options) for options in posts))
            return answers + [await one(client, **options) for options in requests if "path" in options]

    return asyncio.run(all_of_them())


@pytest.fixture
def scores_ranker(tmp_path, monkeypatch):
    quick_reports(monkeypatch)
    labels = np.arange(1000) % 2
    rows = pd.DataFrame({"label": labels, "score": np.random.default_rng(0).normal(4 * labels), "patient": range(1000)})
    return workflows.calibrate(rows, fpr=0.02, output_dir=tmp_path / "ranker").ranker


def test_images_come_as_bytes_as_a_form_or_in_base64(ranker, photos):
    contents, form = [Path(path).read_bytes() for path in photos], FormData()
    for content in contents:
        form.add_field("file", io.BytesIO(content), filename="../same.jpg")
    encoded = [base64.b64encode(content).decode() for content in contents]
    requests = [
        {"data": form},
        {"json": {"inputs": encoded}},
        {"json": {"inputs": f"data:image/jpeg;base64,{encoded[0]}"}},
    ]
    requests += [{"data": content, "headers": {"Content-Type": "image/jpeg"}} for content in contents]
    by_form, by_json, single, *by_bytes = (body for _, body in ask(ranker, requests))
    for answers in (by_form, by_json, [single, *by_bytes[1:]]):
        np.testing.assert_allclose([one["scores"] for one in answers], ranker.score(photos), atol=1e-5)
    assert len({one["id"] for one in by_form + by_bytes}) == 2 * len(photos)


def test_no_input_is_opened_as_a_path_or_an_address(ranker, photos):
    inputs = [photos[0], "http://127.0.0.1:9/a.jpg", {"path": photos[0]}, base64.b64encode(photos[0].encode()).decode()]
    requests = [*({"json": {"inputs": one}} for one in inputs), {"data": photos[0].encode()}, {"data": photos[0]}]
    answers = ask(ranker, [*requests, {"data": bytes(50_001)}])
    assert [status for status, _ in answers] == [400, 400, 400, 422, 422, 415, 413]
    assert all(body["error"] and not body.get("scores") for _, body in answers) and answers[4][1]["action"] == "review"


def test_a_body_is_read_by_its_content_type_alone(text_ranker):
    as_json = {"Content-Type": "application/json"}
    good = [
        {"json": {"inputs": "good film"}},
        {"data": "good film"},
        {"json": {"inputs": ["bad", " "], "ids": ["a", 7]}},
    ]
    bad = [{}, [], {"inputs": []}, {"inputs": 3}, {"inputs": [["a", "b"]]}, {"inputs": "a", "ids": ["x", "y"]}]
    bad += [{"inputs": "a", "subjects": ["x"]}, {"inputs": "a", "parameters": {"top_k": 1}}]
    others = [{"data": "{", "headers": as_json}, {"data": b"\xff", "headers": {"Content-Type": "text/plain"}}]
    others += [{"data": {"text": "a"}}, {"json": {"inputs": ["a"] * 257}}]
    answers = ask(text_ranker, [*good, *({"json": body} for body in bad), *others, {"path": "/metrics"}])
    assert [status for status, _ in answers] == [200] * 3 + [400] * 10 + [415, 413, 200]
    expected = text_ranker.predict(["good film"])[0]
    for _, answer in answers[:2]:
        assert (
            answer["scores"] == pytest.approx(expected["scores"], abs=1e-5) and answer["action"] == expected["action"]
        )
    assert [(one["id"], bool(one["error"])) for one in answers[2][1]] == [("a", False), ("7", True)]
    assert 'hf_cbamr_requests_total{status="400"} 10.0' in answers[-1][1]


def test_pairs(text_ranker):
    text_ranker.processor.text_pairs = True
    ranker = Ranker(text_ranker.model, text_ranker.processor, labels=LABELS)
    bodies = [{"text": "good", "text_pair": "bad"}, [["good", "bad"]], ["good", "bad"]]
    single, listed, unpaired = ask(ranker, [{"json": {"inputs": body}} for body in bodies])
    np.testing.assert_allclose(
        [single[1]["scores"], listed[1][0]["scores"]], ranker.score([("good", "bad")] * 2), atol=1e-5
    )
    assert unpaired[0] == 400


def test_a_token_guards_all_but_the_health_check(scores_ranker, tmp_path):
    requests = [{"json": {"inputs": 1}, "headers": {"Authorization": f"Bearer {word}"}} for word in ("sesame", "é", "")]
    answers = ask(scores_ranker, [*requests, {"path": "/metrics"}, {"path": "/health"}], token="sesame")
    assert [status for status, _ in answers] == [200, 401, 401, 401, 200]
    for host in ("0.0.0.0", "", "::", "server.invalid"):
        with pytest.raises(ValueError, match="needs a token"):
            workflows.serve(tmp_path / "absent", host=host)


def test_a_full_queue_refuses_and_a_failure_stays_with_its_request(scores_ranker, monkeypatch):
    monkeypatch.setattr(server, "MAX_WAITING_INPUTS", 6)
    release, score = threading.Event(), server.score_each

    def slowly(scorer, items, *others, **options):
        release.wait(1)
        release.set()
        return score(scorer, items, *others, **options) if 13 not in items else 1 / 0

    monkeypatch.setattr(server, "score_each", slowly)
    answers = ask(scores_ranker, [{"json": {"inputs": number}} for number in range(10, 20)])
    assert [status for status, _ in answers] == [200, 200, 200, 500, 200, 200] + [503] * 4
    assert [body["scores"] for status, body in answers if status == 200] == [[10], [11], [12], [14], [15]]


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_the_monitor_reads_the_log_without_scoring(name, scores_ranker, tmp_path, monkeypatch):
    scores, log, folder = np.random.default_rng(1).normal(1.5, size=400).tolist(), tmp_path / name, tmp_path / "watch"
    for part in (range(200), range(200, 400)):
        ask(scores_ranker, [{"json": {"inputs": [scores[i] for i in part], "ids": [f"{i:04}" for i in part]}}], log)
    ask(scores_ranker, [{"json": {"inputs": {"secret": 1}}}], log)
    assert "secret" not in log.read_text()
    monkeypatch.setattr(type(scores_ranker.scorer), "__call__", None)

    run = workflows.monitor(scores_ranker, log, draw=50, output_dir=folder)
    drawn = read_csv(folder / "to_audit.csv")
    assert (run["rows"], run["audited"], len(drawn)) == (400, 0, 50) and "inputs have changed" in run["alarms"][0]
    pd.DataFrame(drawn).assign(label=0).to_csv(folder / "to_audit.csv", index=False)
    (tmp_path / "more.csv").write_text("ID;Label\n0399;0\nabsent;1\n")
    run = workflows.monitor(scores_ranker, log, audited=tmp_path / "more.csv", output_dir=folder)
    audited, state = (
        {int(row["id"].lstrip("'")) for row in drawn} | {399},
        json.loads((folder / "monitor.json").read_text()),
    )
    is_flagged = np.array(scores) > scores_ranker.calibration.thresholds[0]
    [test], hours = state["tests"].values(), state["hours"].values()
    assert (run["rows"], test["rows"], test["errors"]) == (0, len(audited), is_flagged[list(audited)].sum())
    assert "over its budget" in run["alarms"][0] and any("not in this log: absent" in note for note in run["notes"])
    assert [sum(one.get(key, 0) for one in hours) for key in ("inputs", "flag", "unreadable")] == [
        401,
        is_flagged.sum(),
        1,
    ]
    assert (folder / "monitor.html").read_text().count("<polyline") == 4


def test_another_file_is_never_appended_to(scores_ranker, tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FileExistsError):
        workflows.serve(scores_ranker, log=tmp_path / "mine.csv")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_the_command_finishes_what_it_took_when_told_to_stop(scores_ranker, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    code = "import sys, time; from hf_cbamr.service import server; from hf_cbamr.cli.main import main; "
    code += "own = server.score_each; server.score_each = lambda *a, **k: time.sleep(1.5) or own(*a, **k); main()"
    flags = ["serve", tmp_path / "ranker", "--port", str(port), "--log", tmp_path / "log.jsonl"]

    def call(path, body=None):
        request = Request(f"http://127.0.0.1:{port}{path}", body, {"Content-Type": "application/json"})
        return build_opener(ProxyHandler({})).open(request, timeout=60).read()

    with subprocess.Popen([sys.executable, "-c", code, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Running on" in line for line in process.stderr)
            with ThreadPoolExecutor(3) as pool:
                answers = [pool.submit(call, "/predict", b'{"inputs": %d}' % number) for number in range(3)]
                while b"hf_cbamr_waiting_inputs 3.0" not in call("/metrics"):
                    time.sleep(0.02)
                    assert not any(answer.done() for answer in answers)
                process.send_signal(signal.SIGTERM)
            assert [json.loads(answer.result())["scores"] for answer in answers] == [[0], [1], [2]]
            assert process.wait(60) == 0 and len((tmp_path / "log.jsonl").read_text().splitlines()) == 3
        finally:
            process.kill()
