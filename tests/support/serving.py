"""A server on a free port of the loopback, as `serve` runs it, and clients for it."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, suppress

import aiohttp
import numpy as np

from hf_cbamr import Ranker, calibrate
from hf_cbamr.scorers.column_scorer import ColumnScorer
from hf_cbamr.service.running import serve_until
from hf_cbamr.service.server import Server

LOOPBACK = "127.0.0.1"
PATIENCE = 60  # seconds, which only a test that fails waits for


def column_ranker():
    labels = np.arange(1000) % 2
    calibration = calibrate(labels, np.random.default_rng(0).normal(4 * labels), 0.02)
    return Ranker(ColumnScorer(["score"], "cuts", False, 1), labels=["fine", "bad"], calibration=calibration)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


class Client:
    def __init__(self, session, port, stop):
        self.session = session
        self.port = port
        self.stop = stop

    async def ask(self, path="/predict", **options):
        """The status and the body of the answer."""
        method = "POST" if path == "/predict" else "GET"
        async with self.session.request(method, f"http://{LOOPBACK}:{self.port}{path}", **options) as answer:
            return answer.status, await (answer.json() if answer.content_type == "application/json" else answer.text())

    def send(self, inputs):
        return asyncio.create_task(self.ask(json={"inputs": inputs}))

    async def until(self, gauge, value):
        while f"hf_cbamr_{gauge} {float(value)}\n" not in (await self.ask("/metrics"))[1]:
            await asyncio.sleep(0.005)

    async def start_upload(self, length, part):
        """The two ends of a connection that has sent only `part` of its body."""
        reader, writer = await asyncio.open_connection(LOOPBACK, self.port)
        head = (
            f"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
        )
        writer.write(head.encode() + part)
        return reader, writer


async def status_on(connection):
    reader, writer = connection
    line = await reader.readline()
    writer.close()
    return int(line.split()[1])


@asynccontextmanager
async def serving(ranker, log=None, token=None, max_bytes=50_000, **limits):
    port = free_port()
    stop = threading.Event()
    running = asyncio.create_task(serve_until(stop, Server(ranker, log, token, 4, max_bytes, **limits), LOOPBACK, port))
    async with asyncio.timeout(PATIENCE), aiohttp.ClientSession() as session:
        client = Client(session, port, stop)
        while not running.done():
            with suppress(aiohttp.ClientConnectionError):
                await client.ask("/metrics")
                break
        try:
            yield client
        finally:
            stop.set()
        await running


def ask(ranker, requests, log=None, token=None, **limits):
    """Each answer's status and body. The requests to /predict are sent at once, and then the others."""

    async def send_all():
        async with serving(ranker, log, token, **limits) as client:
            answers = await asyncio.gather(*(client.ask(**one) for one in requests if "path" not in one))
            return answers + [await client.ask(**one) for one in requests if "path" in one]

    return asyncio.run(send_all())
