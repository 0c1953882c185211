"""What a node asks of its driver, which carries the commands out in order.

`Store` is complete before the next command begins. The others may go on in the background, and
those that have an answer name the method that takes it: the node's, or that of the agent's outbox.
"""

from dataclasses import dataclass
from typing import Any

from dppfl.agents.base import Agent, Job, Note
from dppfl.protocol.contract.chain import Chain
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.topics import Positions, Topic


@dataclass(frozen=True)
class ReadTopics:
    """Give each record to `take_record`, for ever."""

    topics: tuple[Topic, ...]
    start: Positions


@dataclass(frozen=True)
class ReadLedger:
    """Give each decision from this height on to `take_decision`, for ever."""

    height: int


@dataclass(frozen=True)
class Send:
    """Publish some of the records that carry an event and its vector, then call `delivered`."""

    agent: str
    event: Event[Any]
    records: list[bytes]


@dataclass(frozen=True)
class SendHeartbeat:
    """One try, which waits for no other record."""

    event: Event[Any]


@dataclass(frozen=True)
class SubmitDecision:
    """Submit after a pause, then call `delivered`, `refused` or `unanswered`."""

    agent: str
    decision: Event[Any]
    pause_s: float


@dataclass(frozen=True, repr=False)
class Store:
    """Replace an agent's private memory, and wait for the disk."""

    agent: str
    memory: bytes


@dataclass(frozen=True)
class SaveBookmark:
    """It is only a short cut, so a crash may lose or tear it."""

    data: bytes


@dataclass(frozen=True, repr=False)
class RunJob:
    """Its vectors are here. Give the result to `finished`."""

    agent: Agent
    job: Job


@dataclass(frozen=True)
class DropRounds:
    """The jobs of the rounds before this one are not wanted, nor their vectors but for `kept`."""

    before: int
    kept: tuple[VectorRef, ...]


@dataclass(frozen=True)
class LogNote:
    agent: str
    note: Note


@dataclass(frozen=True)
class ShowChain:
    """The ledger has moved."""

    chain: Chain


Command = (
    ReadTopics | ReadLedger | Send | SendHeartbeat | SubmitDecision | Store | SaveBookmark
    | RunJob | DropRounds | LogNote | ShowChain
)  # fmt: skip
