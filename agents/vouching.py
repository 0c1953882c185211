"""A member's part in proofs of length: vouchers for each proof, and links for each group."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping

from dppfl.agents.base import Agent
from dppfl.agents.jobs.proof_jobs import Link, Vouch
from dppfl.protocol.secure_sum.proofs import is_well_formed
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Proof
from dppfl.schemas.wire.phases import Stage

_PROOFS_AN_EVENT = 500  # With 70 holder sets, their vouchers take 7 MB.


class Vouching:
    def __init__(self, member: Agent, seeds: Mapping[bytes, Mapping[int, bytes]]) -> None:
        """`seeds` are the member's, by announcement and holder set. They come in as it reads."""
        self._member, self._seeds = member, seeds
        self._unvouched: defaultdict[int, list[Event[Proof]]] = defaultdict(list)  # By wave.
        self._provers: defaultdict[int, set[str]] = defaultdict(set)
        self._linked: set[tuple[Stage, int]] = set()
        self._lacking: dict[int, list[bytes]] = {}
        self._due = math.inf

    def take(self, proof: Event[Proof]) -> None:
        # Every signed proof, and not the first alone: the coordinator may have seen another first.
        self._provers[proof.wave].add(proof.sender)
        if is_well_formed(proof.payload.parts, len(self._member.state.layout.parts)):
            self._unvouched[proof.wave].append(proof)

    def advance(self) -> None:
        if self._has_all_seeds():
            self._link()
            if self._member.state.round.stage is Stage.PROVING:
                self._vouch()

    def _has_all_seeds(self) -> bool:
        """After a restart they are read again."""
        state = self._member.state
        if (lacking := self._lacking.get(state.round.wave)) is None:
            due = [state.round.entrants[name].announcement for name in state.proving.uploads]
            lacking = self._lacking[state.round.wave] = due
        while lacking and lacking[-1] in self._seeds:
            lacking.pop()
        return not lacking

    def _seeds_of(self, client: str) -> Mapping[int, bytes]:
        return self._seeds[self._member.state.round.entrants[client].announcement]

    def _link(self) -> None:
        state = self._member.state
        if (step := (state.round.stage, state.round.wave)) in self._linked:
            return
        self._linked.add(step)
        for holder_set in state.committee.held_by(self._member.name):
            seeds = {name: self._seeds_of(name)[holder_set] for name in state.proving.uploads}
            self._member.start(Link(state, holder_set, seeds))

    def _vouch(self) -> None:
        """In batches, as with receipts: once all have proved, or a heartbeat after the first."""
        state, now = self._member.state, self._member.now.seconds
        wave, fixed = state.round.wave, state.proving.uploads
        if not self._unvouched[wave]:
            return
        self._due = min(self._due, now + state.standing.deadlines.heartbeat)
        if len(self._provers[wave]) < len(fixed) and now < self._due:
            self._member.wake_at(self._due)
            return
        self._due = math.inf
        with_seeds = (
            (proof, tuple(self._seeds_of(proof.sender).values()))
            for proof in self._unvouched.pop(wave)
            if proof.sender in fixed
        )
        while batch := tuple(itertools.islice(with_seeds, _PROOFS_AN_EVENT)):
            self._member.start(Vouch(state, batch))
