"""`serve` starts and stops from a command, a thread and a notebook."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from support.serving import LOOPBACK, PATIENCE, column_ranker, free_port

from hf_cbamr import workflows
from hf_cbamr.service import running


def call(port, path, body=None, **headers):
    request = Request(f"http://{LOOPBACK}:{port}{path}", body, {"Content-Type": "application/json", **headers})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
        return answer.read()


def in_a_notebook(function):
    async def cell():
        function()

    asyncio.run(cell())


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


@pytest.mark.parametrize("start", [in_a_notebook, in_a_thread])
def test_it_serves_from_anywhere_and_ends_on_an_interrupt(start, monkeypatch):
    monkeypatch.setenv("HF_CBAMR_TOKEN", "\ufeffsesame\r\n")
    port = free_port()
    answers = []
    wait_for = running._wait_for

    def ask_and_interrupt(ended):
        monkeypatch.setattr(running, "_wait_for", wait_for)
        while not answers and not ended.done():
            with suppress(URLError):
                call(port, "/health")
                answers.append(None)
        answers.append(json.loads(call(port, "/predict", b'{"inputs": 7}', Authorization="Bearer sesame")))
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "_wait_for", ask_and_interrupt)
    handler = signal.getsignal(signal.SIGTERM)
    start(lambda: workflows.serve(column_ranker(), port=port))
    assert answers[-1]["action"] == "flag" and signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("token", ["\n", "two\nlines"])
def test_a_token_that_no_client_could_send_stops_the_start(token):
    with pytest.raises(ValueError, match="single line"):
        workflows.serve("absent", token=token)


def test_a_port_that_is_taken_is_reported():
    with socket.create_server((LOOPBACK, 0)) as taken, pytest.raises(OSError, match="bind"):
        workflows.serve(column_ranker(), port=taken.getsockname()[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_the_command_finishes_what_it_took_when_told_to_stop(tmp_path):
    column_ranker().save_pretrained(tmp_path / "ranker")
    port = free_port()
    code = "import time; from hf_cbamr.service import answers; from hf_cbamr.cli.main import main; "
    code += "own = answers.score_each; answers.score_each = lambda *a, **k: time.sleep(1.5) or own(*a, **k); main()"
    flags = ["serve", tmp_path / "ranker", "--port", str(port), "--log", tmp_path / "log.jsonl"]
    with subprocess.Popen([sys.executable, "-c", code, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Running on" in line for line in process.stderr)
            with ThreadPoolExecutor(3) as pool:
                answers = [pool.submit(call, port, "/predict", b'{"inputs": %d}' % number) for number in range(3)]
                while b"hf_cbamr_waiting_inputs 3.0" not in call(port, "/metrics"):
                    time.sleep(0.02)
                    assert not any(answer.done() for answer in answers)
                process.send_signal(signal.SIGTERM)
            assert [json.loads(answer.result())["scores"] for answer in answers] == [[0], [1], [2]]
            assert process.wait(PATIENCE) == 0 and len((tmp_path / "log.jsonl").read_text().splitlines()) == 3
        finally:
            process.kill()
