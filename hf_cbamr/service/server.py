"""The HTTP server: it queues requests, scores them in batches, and counts what it answers."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import islice
from typing import Any

import prometheus_client as prometheus
from aiohttp import web

from ..inference.decisions import Prediction
from ..inference.ranker import Ranker, decider_of
from ..inference.scorer import score_each
from ..inference.subjects import paired_with_subjects
from ..metrics.actions import ACTIONS
from ..metrics.calibration import is_certified
from .log import Log
from .request_bodies import MAX_INPUTS, Inputs, RefusedError, read_inputs

logger = logging.getLogger(__name__)

MAX_WAITING_INPUTS, MAX_WAITING_BYTES = 1024, 256_000_000
# Texts of like length share a batch. Among the few that wait, small batches leave less padding.
_TEXT_BATCHES, _LEAST_TEXT_BATCH = 8, 4


class Server:
    def __init__(self, ranker: Ranker, log: Log | None, token: str | None, batch_size: int, max_bytes: int) -> None:
        self._scorer, self._decider, self._log, self._token = ranker.scorer, decider_of(ranker), log, token
        self._batch_size, self._max_bytes = batch_size, max_bytes
        self._queue: asyncio.Queue[tuple[Inputs, asyncio.Future[list[Prediction]]]] = asyncio.Queue()
        self._waiting_inputs = self._waiting_bytes = 0

        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "hf_cbamr", "registry": self._registry}
        self._requests = prometheus.Counter("requests", "Requests to /predict, by status.", ["status"], **own)
        self._actions = prometheus.Counter("predictions", "Predictions, by action.", ["action"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "The time to answer /predict.", **own)
        prometheus.Gauge("waiting_inputs", "Inputs without an answer yet.", **own).set_function(
            lambda: self._waiting_inputs
        )
        for action in ACTIONS:
            self._actions.labels(action)

        self.app = web.Application(client_max_size=max_bytes, middlewares=[self._guard])
        self.app.cleanup_ctx.append(self._working)
        self.app.add_routes(
            [web.post("/predict", self._predict), web.get("/health", self._health), web.get("/metrics", self._metrics)]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        """Check the token, and answer every refusal as JSON."""
        start = time.perf_counter()
        try:
            sent = request.headers.get("Authorization", "").encode(errors="replace")
            if (
                self._token
                and request.path != "/health"
                and not hmac.compare_digest(sent, f"Bearer {self._token}".encode())
            ):
                raise RefusedError(401, "Send the header `Authorization: Bearer TOKEN`.")
            response = await handler(request)
        except (RefusedError, web.HTTPException) as error:
            is_large = isinstance(error, web.HTTPRequestEntityTooLarge)
            message = f"The request is over the limit of {self._max_bytes:,} bytes." if is_large else str(error)
            headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
            response = web.json_response({"error": message}, status=error.status, headers=headers)
        if request.path == "/predict":
            self._requests.labels(response.status).inc()
            self._seconds.observe(time.perf_counter() - start)
        return response

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "certified": is_certified(self._decider.calibration)})

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self._registry), headers=headers)

    async def _predict(self, request: web.Request) -> web.Response:
        if (size := request.content_length or 0) > self._max_bytes:
            raise web.HTTPRequestEntityTooLarge(self._max_bytes, size)
        inputs = await read_inputs(request, self._scorer)
        if (self._decider.manifest.decide_per == "subject") != bool(inputs.subjects):
            needed = "has no use for" if inputs.subjects else "needs"
            raise RefusedError(
                400, f'This ranker decides per {self._decider.manifest.decide_per}, so it {needed} "subjects".'
            )
        count, size = len(inputs.items), request.content.total_bytes
        if self._waiting_inputs + count > MAX_WAITING_INPUTS or self._waiting_bytes > MAX_WAITING_BYTES:
            raise RefusedError(503, "Too many inputs are waiting. Try again.")
        self._waiting_inputs, self._waiting_bytes = self._waiting_inputs + count, self._waiting_bytes + size
        try:
            self._queue.put_nowait((inputs, answer := asyncio.get_running_loop().create_future()))
            predictions = await answer
        finally:
            self._waiting_inputs, self._waiting_bytes = self._waiting_inputs - count, self._waiting_bytes - size
        for prediction in predictions:
            self._actions.labels(prediction["action"]).inc()
        if inputs.is_list:
            return web.json_response(predictions)
        return web.json_response(predictions[0], status=422 if predictions[0]["error"] else 200)

    async def _working(self, _: web.Application) -> AsyncIterator[None]:
        """aiohttp waits for the requests that it has taken before it ends this."""
        task = asyncio.create_task(self._work())
        yield
        task.cancel()

    async def _work(self) -> None:
        """Requests that arrive while the model works are scored together."""
        while True:
            taken = [await self._queue.get()]
            await asyncio.sleep(0)  # for the handlers that are about to queue
            while not self._queue.empty() and sum(len(inputs.items) for inputs, _ in taken) < MAX_INPUTS:
                taken.append(self._queue.get_nowait())
            answers = await asyncio.to_thread(self._answer, [inputs for inputs, _ in taken])
            for (_, future), answer in zip(taken, answers, strict=True):
                if not future.cancelled():
                    future.set_exception(answer) if isinstance(answer, RefusedError) else future.set_result(answer)

    def _answer(self, requests: list[Inputs]) -> list[list[Prediction] | RefusedError]:
        try:
            return [*self._decide(requests)]
        except Exception as error:  # One request's failure must be neither another's, nor the end of the server.
            if len(requests) > 1:
                return [self._answer([one])[0] for one in requests]
            if isinstance(error, ValueError):
                return [RefusedError(400, str(error))]
            logger.exception("A request failed.")
            return [RefusedError(500, f"The server failed with {type(error).__name__}. Its output has the details.")]

    def _decide(self, requests: list[Inputs]) -> list[list[Prediction]]:
        items, size = [item for inputs in requests for item in inputs.items], self._batch_size
        if self._scorer.modality == "text":
            size = min(size, max(_LEAST_TEXT_BATCH, len(items) // _TEXT_BATCHES))
        scored, answers = score_each(self._scorer, items, size, False, with_statistics=True), []
        lines: list[tuple[Prediction, Any]] = []
        for inputs in requests:
            own = [one._replace(id=name) for name, one in zip(inputs.ids, islice(scored, len(inputs.ids)), strict=True)]
            if inputs.subjects:
                answers.append(list(self._decider.of_subjects(paired_with_subjects(inputs.subjects, own))))
                lines += [(prediction, None) for prediction in answers[-1]]
            else:
                answers.append([*map(self._decider.of_row, own)])
                lines += zip(answers[-1], (one.statistics for one in own), strict=True)
        if self._log:
            self._log.append(lines)
        return answers
