"""`hf-cbamr serve` under 64 clients, against `Ranker.predict` in batches and a FastAPI route around `pipeline`.

Each rival has one thread, and the clients have the other core. Every answer is checked against `predict`'s scores.
With `--against FOLDER`, the only rival is the server of the checkout in that folder, such as an earlier release.
"""

import argparse
import asyncio
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import aiohttp
import numpy as np
import torch
from _timing import print_table, time_in_turn
from PIL import Image
from predict import CASES, calibrate_random_model, make_texts, write_jpegs

from hf_cbamr import Ranker

CLIENTS = 64
INPUTS = 512
LOOPBACK = "127.0.0.1"
CHECKOUT = Path(__file__).resolve().parents[1]


def serve_pipeline(ranker: str, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request
    from transformers import pipeline

    is_text = Path(ranker, "tokenizer.json").exists()
    app = FastAPI()
    classify = pipeline("text-classification" if is_text else "image-classification", ranker)

    @app.post("/predict")
    async def predict(request: Request) -> Any:
        return classify((await request.json())["inputs"] if is_text else Image.open(io.BytesIO(await request.body())))

    app.get("/health")(lambda: "ok")
    uvicorn.run(app, host=LOOPBACK, port=port, log_level="error")


def get(address: str) -> str:
    return build_opener(ProxyHandler({})).open(address).read().decode()


@contextmanager
def running(*command: Any, checkout: Path = CHECKOUT) -> Iterator[str]:
    """The address of a server that answers."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *command, "--port", str(port)], env=environment, cwd=checkout) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    get(f"http://{LOOPBACK}:{port}/health")
                    break
                time.sleep(0.5)
            yield f"http://{LOOPBACK}:{port}"
        finally:
            process.terminate()


def send(address: str, requests: list[dict[str, Any]], expected: np.ndarray | None = None) -> None:
    waiting = iter(enumerate(requests))
    answers = {}

    async def client(session: aiohttp.ClientSession) -> None:
        for index, options in waiting:
            async with session.post(f"{address}/predict", raise_for_status=True, **options) as response:
                answers[index] = await response.json()

    async def clients() -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))

    asyncio.run(clients())
    if expected is not None:
        np.testing.assert_allclose([answers[index]["scores"] for index in range(len(requests))], expected, atol=1e-4)


def megabytes(address: str) -> float:
    return float(re.findall(r"^process_resident_memory_bytes (.*)", get(f"{address}/metrics"), re.M)[0]) / 1e6


def requests_for(inputs: list[str], *, are_images: bool) -> list[dict[str, Any]]:
    if are_images:
        return [{"data": Path(path).read_bytes()} for path in inputs]
    return [{"json": {"inputs": text}} for text in inputs]


def compare_with(checkout: Path, name: str, folder: Path, rounds: int) -> list[object]:
    """The other checkout writes the ranker, since an earlier release may not open a later one's."""
    case = CASES[name]
    inputs = write_jpegs(folder, INPUTS, 200) if case.image_size else make_texts(INPUTS)
    code = "import json, pathlib, sys; sys.path.append('benchmarks'); from predict import *; "
    code += "calibrate_random_model(CASES[sys.argv[1]], json.load(sys.stdin), pathlib.Path(sys.argv[2]))"
    command = [sys.executable, "-W", "ignore", "-c", code, name, str(folder)]
    subprocess.run(command, input=json.dumps(inputs[:128]), text=True, cwd=checkout, check=True)
    expected = Ranker.from_pretrained(folder / "torch").score(inputs)
    requests = requests_for(inputs, are_images=bool(case.image_size))
    serve = ["-m", "hf_cbamr", "serve", folder / "torch", "--log"]
    with (
        running(*serve, folder / "ours.jsonl") as ours,
        running(*serve, folder / "theirs.jsonl", checkout=checkout) as theirs,
    ):
        rivals = {"ours": lambda: send(ours, requests, expected), "theirs": lambda: send(theirs, requests, expected)}
        own, other = time_in_turn(rivals, rounds).values()
    return [name, f"{INPUTS / own:.0f}", f"{INPUTS / other:.0f}", f"{other / own:.3f}"]


def measure(name: str, folder: Path, rounds: int, many: int) -> list[object]:
    case = CASES[name]
    inputs = write_jpegs(folder, INPUTS, 200) if case.image_size else make_texts(INPUTS)
    calibrate_random_model(case, inputs[:128], folder)
    ranker = Ranker.from_pretrained(folder / "torch")
    expected = ranker.score(inputs)
    requests = requests_for(inputs, are_images=bool(case.image_size))
    with (
        running("-m", "hf_cbamr", "serve", folder / "torch", "--log", folder / "log.jsonl") as ours,
        running(__file__, "--pipeline", folder / "torch") as theirs,
    ):
        rivals = {
            "serve": lambda: send(ours, requests, expected),
            "predict": lambda: ranker.predict(inputs),
            "FastAPI": lambda: send(theirs, requests),
        }
        own, *others = time_in_turn(rivals, rounds).values()
        memory = [megabytes(ours)]
        for _ in range(-(-many // INPUTS) if case.image_size else 0):
            send(ours, requests, expected)
            memory.append(megabytes(ours))
    spaced = ", ".join(f"{memory[round(share * (len(memory) - 1))]:.0f}" for share in (0, 0.1, 0.5, 1))
    return [name, f"{INPUTS / own:.0f}", *(f"{other / own:.2f}" for other in others), spaced * (len(memory) > 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=50_000, help="images over which the memory is watched")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="another checkout of this package")
    parser.add_argument("--pipeline", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if args.pipeline:
        return serve_pipeline(args.pipeline, args.port)
    table = []
    for name in list(CASES)[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            if args.against:
                table.append(compare_with(args.against, name, Path(scratch), args.rounds))
            else:
                table.append(measure(name, Path(scratch), args.rounds, args.requests))
    header = ["Model", "Requests per second", "Times `predict`", "Times FastAPI", "MB after 0, 10, 50 and 100% of them"]
    if args.against:
        header = ["Model", "Requests per second", "Those of the other checkout", "Times as many"]
    print_table(header, table)


if __name__ == "__main__":
    main()
