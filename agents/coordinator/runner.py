"""What the coordinator asks of the code for each phase: call a roll, take answers, decide."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dppfl.agents.base import Agent, Job
from dppfl.agents.liveness import Pulse, RollCall
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.decisions import Decision, Dropped
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Announcement, Payload, Proof


@dataclass(frozen=True)
class RoundNotes:
    """What the phases of one round share, and the ledger does not hold."""

    pulse: Pulse
    verifier: Verifier
    announced: dict[str, Event[Announcement]] = field(default_factory=dict)
    declined: Dropped = field(default_factory=dict)
    # By wave: the first proof of each client.
    proofs: defaultdict[int, dict[str, Event[Proof]]] = field(
        default_factory=lambda: defaultdict(dict)
    )


class PhaseRunner(ABC):
    """Lasts the whole round, since an event can overtake the ledger entry that calls for it."""

    takes: ClassVar[tuple[type[Payload], ...]]

    def __init__(self, agent: Agent, notes: RoundNotes) -> None:
        self._agent, self._notes = agent, notes
        self._call_roll((), None)

    @abstractmethod
    def begin(self) -> None:
        """Call the roll of those whose answers are still due."""

    @abstractmethod
    def take(self, event: Event[Any]) -> None:
        """Note an event of a kind in `takes`, whichever phase is the current one."""

    def is_over(self, now: float) -> bool:
        return self.roll.is_over(now)

    def decide(self) -> Decision | None:
        """Once the roll call is over: the decision that ends the phase, or None to wait."""
        return None

    def finish(self, job: Job, result: Any) -> None:
        return

    def ledger_moved(self) -> None:
        parties = self._state.roster.parties
        for name in [name for name in self.roll.unanswered if parties[name].revoked]:
            self.roll.answered(name)

    @property
    def _state(self) -> State:
        return self._agent.state

    def _call_roll(self, names: Iterable[str], cap: float | None) -> None:
        self.roll = RollCall(names, self._notes.pulse, self._agent.now.seconds, cap)

    def _alive(self, name: str) -> bool:
        return self._notes.pulse.alive(name, self._agent.now.seconds)
