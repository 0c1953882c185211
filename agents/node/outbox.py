"""One agent's publications and submissions, which leave one at a time and in its order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dppfl.agents.base import Publish, Submit
from dppfl.agents.node.chunks import records_for
from dppfl.agents.node.commands import Command, Send, SubmitDecision
from dppfl.protocol.secure_sum.vectors import VectorSource
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.decisions import Genesis
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.events import vector_sent_with
from dppfl.schemas.wire.reasons import Refusal, RefusedError

RECORDS_AT_ONCE = 16
FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 5.0
# A restart or a second copy repeats a decision, and a revocation may overtake one.
RACES = (Refusal.WRONG_STEP, Refusal.REVOKED)


class Outbox:
    def __init__(
        self,
        signer: Signer,
        vectors: VectorSource | None,
        is_stale: Callable[[Event[Any]], bool],
        ask: Callable[[Command], None],
    ) -> None:
        """Without `vectors`, events go whole and alone: their readers share the files."""
        self._signer, self._vectors, self._is_stale, self._ask = signer, vectors, is_stale, ask
        self._queue: deque[Send | SubmitDecision | Iterator[Send]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._queue

    def put(self, effect: Publish | Submit) -> None:
        if isinstance(effect, Submit):
            self._queue.append(SubmitDecision(self._signer.name, effect.decision, 0.0))
        else:
            self._queue.append(self._batches(effect.event))
        if len(self._queue) == 1:
            self._send_next()

    def delivered(self) -> None:
        self._queue.popleft()
        self._send_next()

    def unanswered(self) -> None:
        last = self._submission()
        pause_s = min(max(2 * last.pause_s, FIRST_RETRY_S), LONGEST_RETRY_S)
        self._queue[0] = SubmitDecision(last.agent, last.decision, pause_s)
        self._send_next()

    def refused(self, refusal: RefusedError) -> None:
        decision = self._submission().decision
        is_own = decision.sender == self._signer.name or isinstance(decision.payload, Genesis)
        # Nobody else would ever take this step, so the run would hang.
        if is_own and refusal.reason not in RACES:
            kind = type(decision.payload).__name__
            raise RunError(f"the ledger refused the {kind}: {refusal}") from None
        self.delivered()

    def _submission(self) -> SubmitDecision:
        first = self._queue[0]
        assert isinstance(first, SubmitDecision)
        return first

    def _send_next(self) -> None:
        while self._queue:
            first = self._queue[0]
            if isinstance(first, Send | SubmitDecision):
                self._ask(first)
                return
            if batch := next(first, None):
                self._queue.appendleft(batch)
            else:
                self._queue.popleft()

    def _batches(self, event: Event[Any]) -> Iterator[Send]:
        """Made one at a time, so that no vector is in memory whole."""
        if self._vectors is None:
            yield Send(self._signer.name, event, [event.raw])
            return
        records = records_for(self._signer, event, self._vectors)
        # Once its round has closed, nobody wants the rest of a vector, and its file is gone.
        while not (vector_sent_with(event.payload) and self._is_stale(event)):
            if not (batch := list(itertools.islice(records, RECORDS_AT_ONCE))):
                return
            yield Send(self._signer.name, event, batch)
