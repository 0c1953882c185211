"""The committer's wait for the mask sums of one seal, and its calls on stand-in holders."""

import math

from dppfl.agents.liveness import Pulse
from dppfl.protocol.contract.closing_rules import Piece, agree, pieces_of
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import MaskSum, SumRequest


class Recovery:
    def __init__(self, state: State, pulse: Pulse, now: float) -> None:
        self._pulse = pulse
        self._cap = now + state.standing.deadlines.recover
        self._turns = {
            piece: state.committee.turns(piece[1], state.round.members)
            for piece in pieces_of(state)
        }
        self._said: dict[Piece, dict[str, Event[MaskSum]]] = {piece: {} for piece in self._turns}
        self._published: dict[Piece, Event[MaskSum]] = {}
        self._spoilt: set[tuple[Piece, str]] = set()
        # The first two holders need no asking.
        self._asked = {
            (piece, name, name == turns[0])
            for piece, turns in self._turns.items()
            for name in turns[:2]
        }
        self._members = state.round.members
        self._outlook: tuple[bool, list[str]] | None = None
        self._changed: list[Piece] = []
        self._unsettled: set[Piece] = set()
        self.conflict: list[Event[MaskSum]] = []
        self.deadline = math.inf

    def hear(self, mask_sum: Event[MaskSum]) -> None:
        said = self._said[mask_sum.payload.piece]
        for earlier in said.values():
            if not agree([earlier, mask_sum]):
                self.conflict = [earlier, mask_sum]
        said.setdefault(mask_sum.sender, mask_sum)
        self._changed.append(mask_sum.payload.piece)

    def checked(self, mask_sum: Event[MaskSum], sound: bool) -> None:
        self._changed.append(mask_sum.payload.piece)
        if sound:
            self._published.setdefault(mask_sum.payload.piece, mask_sum)
        else:
            self._spoilt.add((mask_sum.payload.piece, mask_sum.sender))

    def review(self, now: float) -> tuple[list[SumRequest], bool]:
        """The requests to send, and whether every sum is as well attested as it will be."""
        overdue = now >= self._cap
        alive = [name for name in self._members if self._pulse.alive(name, now)]
        self.deadline = min([math.inf if overdue else self._cap, *map(self._pulse.expiry, alive)])
        # Not every piece on every call: that would be quadratic in cohorts.
        if self._outlook != (overdue, alive):
            self._outlook, self._changed = (overdue, alive), list(self._turns)
        requests = []
        for piece in self._changed:
            duties = self._duties(piece, overdue, alive)
            (self._unsettled.add if duties else self._unsettled.discard)(piece)
            for name, publish in duties:
                if (piece, name, publish) not in self._asked:
                    self._asked.add((piece, name, publish))
                    requests.append(SumRequest(name, *piece, publish))
        self._changed = []
        return requests, not self._unsettled

    def _duties(self, piece: Piece, overdue: bool, alive: list[str]) -> list[tuple[str, bool]]:
        """The holders that a sum still waits for, and whether each is to publish it."""
        turns, duties = self._turns[piece], []
        live = [name for name in turns if name in alive and (piece, name) not in self._spoilt]
        if piece in self._published:
            publishers = [self._published[piece].sender]
        else:
            # Past the cap, or with none alive, whoever can answer first should.
            publishers = live[:1] if live and not overdue else turns
            duties = [(name, True) for name in publishers]
        if not overdue and len(self._said[piece]) < 2:
            duties += [(name, False) for name in live if name not in publishers][:1]
        return duties

    def evidence(self) -> list[Event[MaskSum]]:
        """For each piece the statement whose vector arrived, then another holder's, if any."""
        statements = []
        for piece, said in self._said.items():
            published = self._published[piece]
            others = [event for name, event in said.items() if name != published.sender]
            statements += [published, *others[:1]]
        return statements
