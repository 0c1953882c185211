"""Starts each job once its vectors are here, and hands the result back on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from dppfl.agents.base import Agent, Done, Job
from dppfl.runtime.workers import Workers
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.storage.vector_folder import VectorFolder


class Scheduler:
    def __init__(
        self,
        vectors: VectorFolder,
        deliver: Callable[[Agent, Done], None],
        fail: Callable[[BaseException], None],
        *,
        vectors_travel: bool,
    ) -> None:
        self._vectors, self._deliver, self._fail = vectors, deliver, fail
        self._vectors_travel = vectors_travel
        self._workers = Workers(vectors)
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[VectorRef, list[tuple[Agent, Job]]] = {}
        self._started: dict[Future[Any], tuple[Agent, Job]] = {}

    def start(self, agent: Agent, job: Job) -> None:
        for vector in job.needs() if self._vectors_travel else ():
            if not self._vectors.has(vector):
                self._waiting.setdefault(vector, []).append((agent, job))
                return
        future = self._workers.submit(job)
        self._started[future] = agent, job
        future.add_done_callback(self._hand_over)

    def arrived(self, vector: VectorRef) -> None:
        for agent, job in self._waiting.pop(vector, []):
            self.start(agent, job)

    def cancel_all(self) -> None:
        """The round has closed. A job that is under way may end, or fail, unheard."""
        started, self._started, self._waiting = self._started, {}, {}
        for future in started:
            future.cancel()

    def close(self) -> None:
        self.cancel_all()
        self._workers.close()

    def _hand_over(self, future: Future[Any]) -> None:
        if future in self._started:
            self._loop.call_soon_threadsafe(self._finish, future)

    def _finish(self, future: Future[Any]) -> None:
        if future not in self._started:
            return
        agent, job = self._started.pop(future)
        try:
            self._deliver(agent, Done(job, future.result()))
        except BaseException as error:
            self._fail(error)
