"""What the four agents share: an input and the time go in, effects and a deadline come out.

An agent never acts on a transition. It keeps what it has learnt of the current round, and after
each input does whatever the ledger's state and that knowledge call for. So a restart needs no
code of its own: the agent is given the state, and then the round's events again.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Layout, Model
from dppfl.protocol.secure_sum.vectors import ForEach, VectorStore
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.events import Heartbeat, Payload
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import Refusal

Entropy = Callable[[int], bytes]


class Now(NamedTuple):
    seconds: float  # Monotonic. Deadlines are on this clock.
    unix_ms: int  # Only stamped on events.


class Workspace(Protocol):
    """What a job may touch."""

    @property
    def vectors(self) -> VectorStore: ...

    @property
    def each(self) -> ForEach: ...

    def model(self, state: State) -> Model:
        """The model that the state's round starts from."""

    def blank(self, layout: Layout) -> Model:
        """A model whose tensors are about to be overwritten."""


@dataclass(frozen=True, repr=False)
class Job(ABC):
    """Work too slow for an agent's step. Its repr is blank, since it may hold secrets."""

    state: State
    instant: ClassVar[bool] = False  # Not worth a thread.

    def needs(self) -> tuple[VectorRef, ...]:
        """The job starts once each of these has arrived, or has proved corrupt."""
        return ()

    @abstractmethod
    def run(self, workspace: Workspace) -> Any: ...


@dataclass(frozen=True, repr=False)
class Done:
    job: Job
    result: Any


@dataclass(frozen=True)
class Recorded:
    """A decision that the committer's own ledger holds, and the bus may not yet."""

    height: int
    decision: bytes


Input = Chain | Event[Any] | Done | Recorded | None  # None: a deadline has come.


@dataclass(frozen=True)
class Publish:
    """Send the event on its topic, followed by the chunks of any vector that it brings."""

    event: Event[Payload]


@dataclass(frozen=True)
class Submit:
    decision: Event[Payload]


@dataclass(frozen=True, repr=False)
class Remember:
    """Replace the agent's private memory on disk."""

    memory: bytes


@dataclass(frozen=True)
class Note:
    """A line for the agent's own log."""

    message: str
    fields: dict[str, object] = field(default_factory=dict)
    error: BaseException | None = field(default=None, repr=False)  # What the task raised.


# The node completes an agent's Publish, Submit and Remember effects in order. Heartbeats overtake.
Effect = Publish | Submit | Remember | Job | Note
# Sees each step of an agent, and returns the effects that are to happen.
Intercept = Callable[["Agent", Input, list[Effect]], list[Effect]]


class Agent(ABC):
    listens_to: ClassVar[tuple[type[Payload], ...]] = ()

    def __init__(self, signer: Signer, chain: Chain) -> None:
        self.name = signer.name
        self.state = chain.state
        self.now = Now(0.0, 0)
        self.deadline = math.inf
        self.signer = signer
        # Signed statements that did not fit the step. The node puts its intake's count here.
        self.refused: Counter[Refusal] = Counter()
        self._effects: list[Effect] = []
        self._round = 0
        self._next_heartbeat: float | None = -math.inf
        self._last_stamp = -1

    def step(self, given: Input, now: Now) -> list[Effect]:
        """Take one input. The first must be the chain, caught up with the ledger."""
        self.now, self.deadline = now, math.inf
        if isinstance(given, Chain):
            self.state = given.state
            if self._round != self.state.round.number:
                if self._round:  # Only an agent that has just started must beat at once.
                    self._next_heartbeat = None
                self._round, self._last_stamp = self.state.round.number, -1
                self._begin_round()
            self._ledger_moved(given)
        elif isinstance(given, Done):
            if given.job.state.round.number == self._round:
                self._finish(given.job, given.result)
        elif given is not None:
            self._receive(given)
        if self.state.standing.ending is None:
            self._advance()
        effects, self._effects = self._effects, []
        return effects

    def start(self, job: Job) -> None:
        self._effects.append(job)

    def wake_at(self, seconds: float) -> None:
        self.deadline = min(self.deadline, seconds)

    @abstractmethod
    def _begin_round(self) -> None:
        """Forget the last round."""

    @abstractmethod
    def _advance(self) -> None:
        """Do what is due, and name any deadline with `wake_at`."""

    def _ledger_moved(self, chain: Chain) -> None:
        return

    def _receive(self, given: Event[Any] | Recorded) -> None:
        return

    def _finish(self, job: Job, result: Any) -> None:
        return

    def _sign(self, payload: Payload, wave: int | None = None) -> Event[Any]:
        wave = self.state.round.wave if wave is None else wave
        # Readers take a stamp that does not rise for a replay, and a wall clock can be set back.
        self._last_stamp = max(self._last_stamp + 1, self.now.unix_ms)
        return self.signer.sign(payload, round=self._round, wave=wave, sent_ms=self._last_stamp)

    def _publish(self, payload: Payload, wave: int | None = None) -> None:
        self._effects.append(Publish(self._sign(payload, wave)))

    def _keep_beating(self) -> None:
        now, interval = self.now.seconds, self.state.standing.deadlines.heartbeat
        if self._next_heartbeat is None:  # A round that is over sooner needs no heartbeat.
            self._next_heartbeat = now + interval
        elif now >= self._next_heartbeat:
            self._publish(Heartbeat())
            self._next_heartbeat = now + interval
        self.wake_at(self._next_heartbeat)
