"""From proofs, vouchers and links to who is at fault. Coordinator, committer and audit run this.

A check needs an answer for every holder set. Holders that disagree spoil the round. A check on
one holder's word decides, but only two that agree for every set can name a cheat.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.proofs import is_linked, is_well_formed
from dppfl.protocol.secure_sum.shares import shared_secret
from dppfl.protocol.secure_sum.sums import combined
from dppfl.protocol.secure_sum.vectors import ForEach, VectorSource
from dppfl.schemas.wire.decisions import Dropped, Findings, Judge, Trace
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Links, Proof, RoundKey, Vouchers
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import DropReason

EVIDENCE = (Proof, Vouchers, Links, RoundKey)

_Subject = bytes | Names  # A proof's digest, or the clients of a link.


class HoldersDisagreeError(Exception):
    pass


class _Answers(NamedTuple):
    by_holder_set: list[bytes]
    confirmed: bool

    def blame(self, reason: DropReason) -> DropReason:
        return reason if self.confirmed else DropReason.UNCONFIRMED_FAILURE


def linked_sets(state: State) -> tuple[Names, ...]:
    """Those that the holders link at this stage: the groups, or each barred client alone."""
    if state.round.stage is Stage.TRACING:
        return tuple((name,) for name in state.proving.barred_clients)
    return state.proving.groups


def findings_from(
    state: State,
    evidence: Sequence[Event[Any]],
    left: Collection[str],
    vectors: VectorSource,
    each: ForEach,
) -> Judge | Trace:
    """`left` are the clients that have fallen silent, on the coordinator's word."""
    case = _Case(state, _Evidence(state, evidence), left, vectors, each)
    digests = tuple(event.digest for event in evidence)
    if state.round.stage is Stage.TRACING:
        traced = {name: case.trace(name) for name in state.proving.barred_clients}
        return Trace(evidence=digests, dropped=traced)
    dropped: Dropped = {}
    barred = []
    for group in state.proving.groups:
        if faults := {name: why for name in group if (why := case.fault_in_proof(name))}:
            dropped |= faults
        elif (links := case.evidence.answers(group)) is None:
            dropped |= dict.fromkeys(group, DropReason.UNCHECKED)
        elif not case.is_linked(group, links):
            barred.append(group)
    return Judge(evidence=digests, dropped=dropped, barred=tuple(barred))


def findings_hold(
    state: State,
    claimed: Findings,
    evidence: Sequence[Event[Any]],
    vectors: VectorSource,
    each: ForEach,
) -> bool:
    left = {name for name, why in claimed.dropped.items() if why is DropReason.LEFT_BEFORE_PROOF}
    try:
        return findings_from(state, evidence, left, vectors, each) == claimed
    except HoldersDisagreeError:
        return False


class _Evidence:
    """The first fitting word of each party on each matter. Anything else proves nothing."""

    def __init__(self, state: State, events: Iterable[Event[Any]]) -> None:
        self.proofs: dict[str, Event[Proof]] = {}
        self.keys: dict[str, X25519PrivateKey] = {}
        self._state = state
        self._said: defaultdict[tuple[_Subject, int], dict[str, bytes]] = defaultdict(dict)
        for event in events:
            if (event.round, event.wave) == (state.round.number, state.round.wave):
                self._take(event)

    def _take(self, event: Event[Any]) -> None:
        state, sender = self._state, event.sender
        match event.payload:
            case Proof():
                self.proofs.setdefault(sender, event)
            case RoundKey(secret) if sender in state.round.entrants:
                key = X25519PrivateKey.from_private_bytes(secret)
                if key.public_key().public_bytes_raw() == state.round.entrants[sender].round_key:
                    self.keys[sender] = key
            case Vouchers(given):
                held = state.committee.held_by(sender)
                for proof, vouchers in given:
                    for holder_set, voucher in zip(held, vouchers, strict=False):
                        self._said[proof, holder_set].setdefault(sender, voucher)
            case Links(holder_set, tracing, links):
                is_due = tracing == (state.round.stage is Stage.TRACING)
                if is_due and holder_set in state.committee.held_by(sender):
                    for clients, link in zip(linked_sets(state), links, strict=False):
                        self._said[clients, holder_set].setdefault(sender, link)

    def answers(self, subject: _Subject) -> _Answers | None:
        """None if a holder set has not answered."""
        holder_sets = range(len(self._state.committee.holder_sets))
        said = [list(self._said[subject, index].values()) for index in holder_sets]
        if any(len(set(of_set)) > 1 for of_set in said):
            raise HoldersDisagreeError
        signers = min(map(len, said))
        return _Answers([of_set[0] for of_set in said], signers > 1) if signers else None


@dataclass(frozen=True)
class _Case:
    state: State
    evidence: _Evidence
    left: Collection[str]
    vectors: VectorSource
    each: ForEach

    def fault_in_proof(self, client: str) -> DropReason | None:
        state = self.state
        if (proof := self.evidence.proofs.get(client)) is None:
            return self._lacking(client, DropReason.NO_PROOF)
        if not self._has_sound_form(client):
            return DropReason.BAD_PROOF
        if (vouchers := self.evidence.answers(proof.digest)) is None:
            return DropReason.UNCHECKED
        bounds = state.round.entrants[client].bounds
        if state.proof_scope(client).is_short(proof.payload.parts, vouchers.by_holder_set, bounds):
            return None
        return vouchers.blame(DropReason.BAD_PROOF)

    def is_linked(
        self,
        clients: Names,
        links: _Answers,
        received: Sequence[bytes] = (),
        given: Sequence[bytes] = (),
    ) -> bool:
        """Whether their proofs are of their uploads, less any shares that do not cancel."""
        state, field = self.state, self.state.encoding.field
        uploads = [functools.partial(self.vectors.read, state.proving.uploads[n]) for n in clients]
        total = combined(
            field, state.vector_bytes, stored=uploads, added=given, subtracted=received
        )
        proofs = [self.evidence.proofs[name].payload.parts for name in clients]
        return is_linked(field, state.sketch.of(total, self.each), proofs, links.by_holder_set)

    def trace(self, client: str) -> DropReason:
        """Either key of a pair opens their share, so a cheat cannot hide by withholding its own."""
        mates = [name for name in self.state.group_of[client] if name != client]
        secrets = {mate: secret for mate in mates if (secret := self._secret(client, mate))}
        links = self.evidence.answers((client,))
        if links and len(secrets) == len(mates) and self._has_sound_form(client):
            shares = self.state.wave.share_seeds(client, secrets)
            if not self.is_linked((client,), links, *shares):
                return links.blame(DropReason.WRONG_MASK)
        if client in self.evidence.keys:
            return DropReason.ORPHANED
        return self._lacking(client, DropReason.NO_ROUND_KEY)

    def _secret(self, client: str, mate: str) -> bytes | None:
        for own, other in ((client, mate), (mate, client)):
            if key := self.evidence.keys.get(own):
                return shared_secret(key, self.state.round.entrants[other].round_key)
        return None

    def _has_sound_form(self, client: str) -> bool:
        proof, parts = self.evidence.proofs.get(client), len(self.state.layout.parts)
        return proof is not None and is_well_formed(proof.payload.parts, parts)

    def _lacking(self, client: str, reason: DropReason) -> DropReason:
        return DropReason.LEFT_BEFORE_PROOF if client in self.left else reason
