"""The threads that run agents' jobs. AES, BLAKE3 and NumPy all release the interpreter's lock."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from dppfl.agents.base import Job
from dppfl.agents.jobs.task_jobs import TaskJob
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.secure_sum.vectors import Bytes, ForEach, read_whole
from dppfl.runtime.task.thread import TaskCalls
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.storage.vector_folder import UnsyncedWrites, VectorFolder

MOST_THREADS = 16  # Past this, memory bandwidth and the interpreter's lock leave no gain.
_GATHER_S = 0.004


@dataclass(frozen=True)
class _Workspace:
    vectors: UnsyncedWrites
    each: ForEach
    model: Callable[[State], Model]
    blank: Callable[[Layout], Model]


class Workers:
    def __init__(self, vectors: VectorFolder) -> None:
        self._vectors = vectors
        self._threads = min(os.cpu_count() or 1, MOST_THREADS)
        self._vector_pool = ThreadPoolExecutor(self._threads, "dppfl-vectors")
        self._task_pool = ThreadPoolExecutor(1, "dppfl-task")
        self._task_calls = TaskCalls()
        self._sync_pool = ThreadPoolExecutor(1, "dppfl-sync")
        self._unsynced: SimpleQueue[tuple[list[Path], Future[Any], object]] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()  # Of the vector pool's jobs.
        self._model: tuple[VectorRef, Model] | None = None
        self._spare_models: list[Bytes] = []
        self._model_lock = threading.Lock()

    def submit(self, job: Job) -> Future[Any]:
        """The result comes once what the job wrote is on the disk, so that events may name it."""
        outcome: Future[Any] = Future()
        if job.instant:
            self._run(job, outcome)
        elif isinstance(job, TaskJob):
            self._task_pool.submit(self._run, job, outcome)
        else:
            queued = self._vector_pool.submit(self._run, job, outcome)
            self._unfinished.add(queued)
            queued.add_done_callback(self._unfinished.discard)
        return outcome

    def _run(self, job: Job, outcome: Future[Any]) -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        writes = UnsyncedWrites(self._vectors)
        calling = self._task_calls.calling
        try:
            with calling(job.task) if isinstance(job, TaskJob) else contextlib.nullcontext():
                result = job.run(_Workspace(writes, self.each, self.model, self.blank))
        except BaseException as error:
            outcome.set_exception(error)
            return
        if writes.paths:  # Another thread waits for the disk, while this one takes the next job.
            self._unsynced.put((writes.paths, outcome, result))
            self._sync_pool.submit(self._sync)
        else:
            outcome.set_result(result)

    def _sync(self) -> None:
        if self._unsynced.empty():
            return
        if len(self._unfinished) > 4 * self._threads:
            time.sleep(_GATHER_S)  # The workers have plenty to do, and batches cost fewer syncs.
        batch = [self._unsynced.get() for _ in range(self._unsynced.qsize())]
        try:
            self._vectors.sync([path for paths, _, _ in batch for path in paths])
        except OSError as error:
            for _, outcome, _ in batch:
                outcome.set_exception(error)
            return
        for _, outcome, result in batch:
            outcome.set_result(result)

    def close(self) -> None:
        # A user's code may sit in one long call, and touches none of our files.
        self._task_pool.shutdown(wait=False, cancel_futures=True)
        self._task_calls.stop()
        self._vector_pool.shutdown(cancel_futures=True)
        self._sync_pool.shutdown(cancel_futures=True)

    def model(self, state: State) -> Model:
        ref = state.standing.model
        with self._model_lock:
            if self._model is None or self._model[0] != ref:
                self._model = None  # Free the old one first.
                self._model = ref, Model(state.layout, read_whole(self._vectors, ref))
            return self._model[1]

    def blank(self, layout: Layout) -> Model:
        """Reuses the memory of last round's updates: new pages cost more than the copy itself."""
        model = Model(layout, self._spare_models.pop() if self._spare_models else None)
        weakref.finalize(model, self._spare_models.append, model.data)
        return model

    def each(self, work: Callable[[int], None], count: int) -> None:
        """Work through the indices, with the help of any thread that has nothing else to do."""
        indices = iter(range(count))

        def drain() -> None:
            try:
                for index in indices:
                    work(index)
            finally:
                list(indices)  # After a failure, the helpers stop too.

        helpers = []
        with contextlib.suppress(RuntimeError):  # The pool is closing.
            for _ in range(min(count - 1, self._threads - max(1, len(self._unfinished)))):
                helpers.append(self._vector_pool.submit(drain))
        try:
            drain()
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
