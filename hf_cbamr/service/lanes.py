"""Score in short rounds in which the requests take turns, so that none waits for the whole of another."""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from ..ranker.decisions import Prediction
from ..scorers.scorer import Scored
from .answers import Answerer, Outcome
from .costs import Weighed
from .refusals import RefusedError
from .request_bodies import Inputs
from .uploads import RESERVE

logger = logging.getLogger(__name__)

MAX_WAITING_INPUTS = 1024
# The share of a round that a request gets in its turn. An input that takes more needs the slow lane.
TURN = 0.25


@dataclass(eq=False)
class _Job:
    """The first `taken` inputs have been put in a round. `answer` is cancelled when the client leaves."""

    inputs: Inputs
    shares: list[float]
    answer: asyncio.Future[list[Prediction]]
    is_trial: bool = False
    taken: int = 0
    scored: list[Scored] = field(default_factory=list)

    def take_turn(self) -> float:
        """Take one input or more, and return their share of a round."""
        share = 0.0
        while self.taken < len(self.shares) and share < TURN:
            share += self.shares[self.taken]
            self.taken += 1
        return share


class Lane:
    """A queue of requests with a thread of its own. Those that arrive while it works are scored together."""

    def __init__(self, answerer: Answerer) -> None:
        self.waiting_inputs = 0
        self.has_failed = False
        self._answerer = answerer
        self._jobs: deque[_Job] = deque()
        self._has_work = asyncio.Event()
        self._round_start: float | None = None

    @property
    def is_busy(self) -> bool:
        return self._round_start is not None

    @property
    def seconds_in_round(self) -> float:
        return 0 if self._round_start is None else time.monotonic() - self._round_start

    async def answer(self, request: Weighed, *, is_trial: bool = False) -> list[Prediction]:
        """Cancelling this drops the inputs that are not in a round yet. A trial is only scored, and gives none."""
        count = len(request.shares)
        job = _Job(request.inputs, request.shares, asyncio.get_running_loop().create_future(), is_trial)
        self._jobs.append(job)
        self._has_work.set()
        self.waiting_inputs += count
        try:
            return await job.answer
        finally:
            self.waiting_inputs -= count
            if job.answer.cancelled() and job in self._jobs:
                self._jobs.remove(job)

    async def work(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="hf-cbamr-score")
        try:
            while True:
                await self._has_work.wait()
                await asyncio.sleep(0)  # for the handlers that are about to queue
                await self._run_round(thread)
                if not self._jobs:
                    self._has_work.clear()
        finally:
            thread.shutdown(wait=False)

    async def _run_round(self, thread: ThreadPoolExecutor) -> None:
        jobs = self._take_round()
        if not jobs:
            return
        self._round_start = time.monotonic()
        try:
            outcomes = await asyncio.get_running_loop().run_in_executor(thread, self._score_round, jobs)
        except Exception as error:  # which must not end the lane
            logger.exception("A round of requests failed.")
            outcomes = {job: RefusedError.for_failure(error) for job in jobs}
        self._round_start = None
        self.has_failed = any(isinstance(one, RefusedError) and one.status >= 500 for one in outcomes.values())
        for job in jobs:
            if job.answer.cancelled():
                continue
            outcome = outcomes.get(job)
            if outcome is None:
                self._jobs.append(job)  # behind those that have come meanwhile
            elif isinstance(outcome, RefusedError):
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)

    def _take_round(self) -> list[_Job]:
        """Each waiting request has a turn while there is room, and what is then left is shared among them again."""
        jobs = []
        room = 1.0
        while self._jobs and room > 0:
            job = self._jobs.popleft()
            if not job.answer.cancelled():
                jobs.append(job)
                room -= job.take_turn()
        while room > 0 and any(job.taken < len(job.shares) for job in jobs):
            for job in jobs:
                if room > 0:
                    room -= job.take_turn()
        return jobs

    def _score_round(self, jobs: list[_Job]) -> dict[_Job, Outcome]:
        """The outcomes of the jobs that this round ends."""
        items = [item for job in jobs for item in job.inputs.items[len(job.scored) : job.taken]]
        results = iter(self._answerer.score(items))
        outcomes: dict[_Job, Outcome] = {}
        for job in jobs:
            for result in list(islice(results, job.taken - len(job.scored))):
                if isinstance(result, RefusedError):
                    outcomes[job] = result
                elif job.is_trial:
                    outcomes[job] = []
                else:
                    job.scored.append(result)
        complete = [job for job in jobs if len(job.scored) == len(job.shares) and not job.answer.cancelled()]
        decided = self._answerer.decide([(job.inputs, job.scored) for job in complete])
        return outcomes | dict(zip(complete, decided, strict=True))


class Lanes:
    """A quick lane and a slow one, which share the limit on waiting inputs."""

    def __init__(self, answerer: Answerer) -> None:
        self.quick = Lane(answerer)
        self.slow = Lane(answerer)

    @property
    def waiting_inputs(self) -> int:
        return self.quick.waiting_inputs + self.slow.waiting_inputs

    @property
    def seconds_in_round(self) -> float:
        return max(self.quick.seconds_in_round, self.slow.seconds_in_round)

    def has_room_for(self, count: int) -> bool:
        """A request must leave as much room as it takes, so that large ones never lock out smaller ones."""
        room = (1 + RESERVE) * MAX_WAITING_INPUTS - self.waiting_inputs
        return 2 * count <= room

    async def answer(self, request: Weighed) -> list[Prediction]:
        count = len(request.shares)
        is_slow = max(request.shares) > TURN
        # The reserve is kept from the slow lane, which would hold it for long.
        takes_reserve = is_slow and self.waiting_inputs + count > MAX_WAITING_INPUTS
        if takes_reserve or not self.has_room_for(count):
            raise RefusedError(503, "Too many inputs are waiting. Try again.")
        lane = self.slow if is_slow else self.quick
        return await lane.answer(request)
