"""Serve a ranker over HTTP: POST an image's bytes, or a UTF-8 text, to /predict. It has no authentication."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from hf_cbamr import Ranker
from hf_cbamr.cli.main import run

MOST_WAITING = 256


def build_app(ranker: Ranker, batch_size: int, most_bytes: int) -> web.Application:
    waiting: asyncio.Queue[tuple[Any, asyncio.Future]] = asyncio.Queue(MOST_WAITING)

    def refuse(status: int, message: str) -> web.Response:
        return web.json_response({"error": message}, status=status)

    async def predict(request: web.Request) -> web.Response:
        try:
            body = await request.read()
            item = body.decode() if ranker.scorer.modality == "text" else body
            waiting.put_nowait((item, answer := asyncio.get_running_loop().create_future()))
        except web.HTTPRequestEntityTooLarge:
            return refuse(413, f"The input is over the limit of {most_bytes:,} bytes.")
        except UnicodeDecodeError:
            return refuse(422, "This ranker reads text, and the body is not UTF-8.")
        except asyncio.QueueFull:
            return refuse(503, "Too many requests are waiting. Try again.")
        result = await answer
        del result["id"]
        return refuse(422, result["error"]) if result["error"] else web.json_response(result)

    async def answer_in_batches() -> None:
        """Requests that arrive while the model works form the next batch."""
        while True:
            batch = [await waiting.get()]
            batch += [waiting.get_nowait() for _ in range(min(waiting.qsize(), batch_size - 1))]
            work = asyncio.to_thread(ranker.predict, [item for item, _ in batch], batch_size=batch_size, progress=False)
            [results] = await asyncio.gather(work, return_exceptions=True)
            for index, (_, answer) in enumerate(batch):
                if answer.cancelled():
                    continue
                if isinstance(results, BaseException):
                    answer.set_exception(results)
                else:
                    answer.set_result(results[index])

    async def working(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(answer_in_batches())
        yield
        task.cancel()

    app = web.Application(client_max_size=most_bytes)
    app.cleanup_ctx.append(working)
    app.add_routes([web.post("/predict", predict)])
    return app


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranker", help="a ranker's folder or Hub id")
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--batch_size", type=int, default=32, help="the most requests that are scored together")
    parser.add_argument("--max_megabytes", type=float, default=10, help="the largest input")
    args = parser.parse_args(argv)
    print(ranker := Ranker.from_pretrained(args.ranker))
    web.run_app(build_app(ranker, args.batch_size, int(args.max_megabytes * 1e6)), host=args.host, port=args.port)


if __name__ == "__main__":
    run(main)
