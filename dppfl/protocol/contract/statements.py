"""Checking signed events against the ledger's roster. Agents and contract use the same checks."""

from collections.abc import Sequence
from typing import Any, TypeVar

from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.masks import MaskScope
from dppfl.protocol.secure_sum.shares import is_usable_round_key
from dppfl.schemas.wire.envelope import LAST_WAVE, Event, parse
from dppfl.schemas.wire.events import (
    Announcement,
    MaskSum,
    MemberKey,
    Nonce,
    Payload,
    Ready,
    Upload,
)
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require

P = TypeVar("P", bound=Payload)


class Verifier:
    """Remembers the events that it has checked, so that a process checks each signature once."""

    def __init__(self) -> None:
        self._checked: dict[bytes, Event[Any]] = {}
        # The state that this process's own ledger reached last, by the chain's head there.
        self.reached: dict[bytes, State] = {}

    def forget_before(self, round: int) -> None:
        self._checked = {raw: e for raw, e in self._checked.items() if e.round >= round}

    def parse(self, raw: bytes) -> Event[Any]:
        return self._checked.get(raw) or parse(raw)

    def authenticate(self, state: State, event: Event[Any], *, remember: bool = True) -> None:
        """Require that the event is of this federation, and signed by one whose role allows it."""
        sender = event.sender
        require(event.federation == state.charter.federation, Refusal.FOREIGN, sender)
        party = state.roster.parties.get(sender)
        if party is None or party.first_round > event.round:
            raise RefusedError(Refusal.UNKNOWN_SENDER, sender)
        is_signed = event.raw in self._checked or event.is_signed_by(party.public_key)
        require(is_signed, Refusal.FORGED, sender)
        require(party.role in event.payload.roles, Refusal.WRONG_ROLE, sender)
        # A revocation takes nothing from a complete group, whose seeds and vectors are needed.
        now = state.round
        is_named = sender in now.uploads or (now.proving and sender in now.proving.uploads)
        is_counted = event.round == now.number and is_named
        require(not party.revoked or is_counted, Refusal.REVOKED, sender)
        if remember:
            self._checked[event.raw] = event

    def statement(self, state: State, raw: bytes, kind: type[P]) -> Event[P]:
        """An authentic event of the current round, as another event carries it."""
        event = self.parse(raw)
        fits = type(event.payload) is kind and event.round == state.round.number
        require(fits, Refusal.BAD_STATEMENT, f"{event.sender}: no {kind.__name__} of this round")
        self.authenticate(state, event)
        return event

    def one_each(self, state: State, signed: Sequence[bytes], kind: type[P]) -> dict[str, Event[P]]:
        by_sender = {e.sender: e for e in (self.statement(state, raw, kind) for raw in signed)}
        problem = f"two {kind.__name__}s from one"
        require(len(by_sender) == len(signed), Refusal.BAD_STATEMENT, problem)
        return by_sender

    def announcement_in(self, state: State, ready: Event[Ready]) -> Event[Announcement]:
        announcement = self.statement(state, ready.payload.announcement, Announcement)
        require(announcement.sender == ready.sender, Refusal.BAD_STATEMENT, ready.sender)
        return announcement


def check_member_key(state: State, key: Event[MemberKey]) -> None:
    usable = is_usable_round_key(key.payload.round_key)
    require(usable, Refusal.BAD_STATEMENT, f"{key.sender}: an unusable round key")
    committed = len(key.payload.nonce_hashes) == (LAST_WAVE + 1) * state.rules.may_prove
    require(committed, Refusal.BAD_STATEMENT, f"{key.sender}: not one nonce for each wave")


def check_nonce(state: State, nonce: Event[Nonce]) -> None:
    member, wave = nonce.sender, state.round.wave
    shown = state.nonce_scope(wave).nonce_hash(member, nonce.payload.value)
    due = member in state.proving.members and shown == state.round.nonce_hashes[member][wave]
    require(due, Refusal.BAD_STATEMENT, f"{member}: not the nonce that it committed to")


def check_announcement(state: State, announcement: Event[Announcement]) -> None:
    said, client = announcement.payload, announcement.sender
    require(said.model == state.model_digest, Refusal.WRONG_MODEL, client)
    usable = is_usable_round_key(said.round_key)
    require(usable, Refusal.BAD_STATEMENT, f"{client}: an unusable round key")
    sized = len(said.sizes) == len(state.layout.parts) * state.rules.announces_lengths
    require(sized, Refusal.BAD_STATEMENT, f"{client}: not one size for each part of the model")


def commitment_holds(ready: Event[Ready], announcement: Announcement) -> bool:
    scope = MaskScope(ready.federation, ready.round, ready.sender)
    return scope.commitment(ready.payload.seed_hashes) == announcement.commitment


def check_vector(event: Event[Any], vector: VectorRef, *sizes: int) -> None:
    is_own = (vector.round, vector.owner) == (event.round, event.sender)
    require(is_own and vector.size in sizes, Refusal.BAD_VECTOR, event.sender)


def check_upload(state: State, upload: Event[Upload]) -> None:
    client = upload.sender
    expected = (
        upload.wave == state.round.wave
        and client in state.group_of
        and upload.payload.announcement == state.round.entrants[client].announcement
    )
    require(expected, Refusal.BAD_STATEMENT, f"{client}: an upload for no group of this wave")
    check_vector(upload, upload.payload.vector, state.vector_bytes)


def check_mask_sum(state: State, mask_sum: Event[MaskSum]) -> None:
    said, member = mask_sum.payload, mask_sum.sender
    expected = (
        said.seal == state.round.seal
        and said.pool < len(state.pools)
        and said.holder_set < len(state.committee.holder_sets)
        and member in state.committee.turns(said.holder_set, state.round.members)
    )
    require(expected, Refusal.BAD_STATEMENT, f"{member}: a mask sum that is not its to give")
    check_vector(mask_sum, said.vector, state.vector_bytes)
