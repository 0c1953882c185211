"""How many events one sender may add to a round, counted so that readers agree on which.

If the committer refused an upload or a proof that the coordinator went on to name, the round would
wait for ever. So events are counted in each partition's own order, which all readers share.
"""

from collections import defaultdict
from typing import Any

from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Heartbeat, Proof, RoundKey, Upload
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import Refusal, require
from dppfl.schemas.wire.topics import Topic

# In each partition. Heartbeats are not kept, and do not count.
CLIENT_EVENTS_PER_ROUND = 64
OTHER_EVENTS_PER_ROUND = 100_000


class Allowance:
    def __init__(self) -> None:
        self.is_strict = False  # The coordinator's is: it must take nothing that others refuse.
        self._taken: dict[int, defaultdict[tuple[str, Topic, int], set[bytes]]] = {}
        self._spent_through: dict[str, int] = {}

    def require_room(self, state: State, event: Event[Any], partition: int) -> None:
        is_client = _client_key(state, event) is not None
        most = CLIENT_EVENTS_PER_ROUND if is_client else OTHER_EVENTS_PER_ROUND
        of_round = self._taken.get(event.round)
        taken = of_round.get((event.sender, event.payload.topic, partition), ()) if of_round else ()
        has_room = len(taken) < most or event.digest in taken
        require(has_room and event.round > self._spent_through.get(event.sender, -1), Refusal.FLOOD)

    def count(self, event: Event[Any], partition: int) -> None:
        if not isinstance(event.payload, Heartbeat):
            of_round = self._taken.setdefault(event.round, defaultdict(set))
            of_round[event.sender, event.payload.topic, partition].add(event.digest)

    def require_due(self, state: State, event: Event[Any]) -> None:
        """The committer's view may be a round behind, and then it has refused the next round's.

        An honest client sends none of these before the coordinator has grouped it.
        """
        is_awaited_by_others = isinstance(event.payload, Upload | Proof | RoundKey)
        is_ahead = event.round > state.round.number
        require(not (self.is_strict and is_awaited_by_others and is_ahead), Refusal.EARLY)

    def note_early(self, state: State, event: Event[Any]) -> None:
        """A reader whose view is ahead may have counted it, so its round's allowance is spent.

        No honest client is two rounds ahead of the coordinator, without which no round closes.
        """
        key, sender = _client_key(state, event), event.sender
        counts = self.is_strict and not isinstance(event.payload, Heartbeat)
        if counts and key and event.is_signed_by(key):
            self._spent_through[sender] = max(event.round, self._spent_through.get(sender, 0))

    def forget(self, round: int) -> None:
        self._taken.pop(round, None)
        self._spent_through = {n: last for n, last in self._spent_through.items() if last > round}


def _client_key(state: State, event: Event[Any]) -> bytes | None:
    party = state.roster.parties.get(event.sender)
    return party.public_key if party and party.role is Role.CLIENT else None
