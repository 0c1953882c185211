"""Carries out one agent's publications and submissions, in the order that it asked for them."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import structlog

from dppfl.agents.base import Publish, Submit
from dppfl.bus.interface import Bus
from dppfl.chaincode_adapter.interface import Ledger, LedgerUnavailableError
from dppfl.runtime.courier import records_for
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.decisions import Genesis
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.events import vector_sent_with
from dppfl.schemas.wire.reasons import Refusal, RefusedError
from dppfl.storage.vector_folder import VectorFolder

RECORDS_AT_ONCE = 16
LONGEST_RETRY_S = 5.0
# A restart or a second copy repeats a decision, and a revocation may overtake one.
_RACES = (Refusal.WRONG_STEP, Refusal.REVOKED)

log = structlog.get_logger()


class Outbox:
    def __init__(
        self,
        signer: Signer,
        bus: Bus,
        ledger: Ledger | None,
        vectors: VectorFolder,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        *,
        chunked: bool,
        is_stale: Callable[[Event[Any]], bool],
    ) -> None:
        self._signer, self._bus, self._ledger, self._vectors = signer, bus, ledger, vectors
        self._spawn, self._chunked, self._is_stale = spawn, chunked, is_stale
        self._queue: deque[Publish | Submit] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def put(self, effect: Publish | Submit) -> None:
        self._queue.append(effect)
        if len(self._queue) == 1:
            self._spawn(self._drain())

    async def _drain(self) -> None:
        while self._queue:
            effect = self._queue[0]
            await (self._publish(effect) if isinstance(effect, Publish) else self._submit(effect))
            self._queue.popleft()

    async def _publish(self, effect: Publish) -> None:
        event = effect.event
        records: Iterator[bytes] = iter([event.raw])
        if self._chunked:
            records = records_for(self._signer, event, self._vectors)
        # Once its round has closed, nobody wants the rest of a vector, and its file is gone.
        perishable = self._chunked and vector_sent_with(event.payload) is not None
        while not (perishable and self._is_stale(event)):
            if not (batch := list(itertools.islice(records, RECORDS_AT_ONCE))):
                return
            await self._bus.publish(event.payload.topic, self._signer.name, batch)

    async def _submit(self, effect: Submit) -> None:
        assert self._ledger is not None, "only the committer submits, and it needs a ledger"
        event, pause = effect.decision, 0.1
        about = {"decision": type(event.payload).__name__, "round": event.round}
        while True:
            try:
                await self._ledger.submit(event.raw, self._vectors)
            except LedgerUnavailableError as error:
                log.warning("the ledger did not answer; trying again", reason=str(error), **about)
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_RETRY_S)
                continue
            except RefusedError as refusal:
                # Nobody else would ever take this step, so the run would hang.
                is_own = event.sender == self._signer.name or isinstance(event.payload, Genesis)
                if is_own and refusal.reason not in _RACES:
                    raise RunError(
                        f"the ledger refused the {about['decision']}: {refusal}"
                    ) from None
                report = log.debug if refusal.reason in _RACES else log.error
                report("the ledger refused a decision", reason=str(refusal), **about)
            return
