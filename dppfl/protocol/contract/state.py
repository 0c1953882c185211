"""What the ledger stores: a few values under fixed keys, none of which grows with the rounds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, Literal

from msgspec import UNSET, UnsetType

from dppfl.protocol.cohorts import Partition
from dppfl.protocol.model import Layout
from dppfl.protocol.model.encoding import BUFFER_RANGE_RATIO, Encoding, encoding_for, fields_allowed
from dppfl.protocol.model.mean import MOMENT_ROWS
from dppfl.protocol.reputation import STARTING_REPUTATION
from dppfl.protocol.secure_sum.challenge import NonceScope
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.protocol.secure_sum.masks import Committee
from dppfl.protocol.secure_sum.proofs import ProofScope
from dppfl.protocol.secure_sum.shares import Wave
from dppfl.protocol.secure_sum.sketch import Sketch
from dppfl.protocol.secure_sum.sums import vector_bytes
from dppfl.schemas import formats
from dppfl.schemas.wire.decisions import NO_TERMS, Terms
from dppfl.schemas.wire.envelope import unpack
from dppfl.schemas.wire.events import Sizes
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Frozen, Role, TensorSpec, VectorRef
from dppfl.schemas.wire.reasons import DropReason, Ending, HaltReason, Refusal, SkipReason, require
from dppfl.schemas.wire.rules import Deadlines, Rules

UNPROTECTED = 0  # In place of an account's order: the client trains without differential privacy.
Names = tuple[str, ...]


class Charter(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """What the genesis fixes for good."""

    format: int
    federation: bytes
    authority: bytes
    rules: Rules
    members: Names
    tensors: tuple[TensorSpec, ...]
    frozen: bytes | None
    metadata: str
    terms: Terms = NO_TERMS


class Party(Frozen, frozen=True):
    role: Role
    public_key: bytes
    index: int  # Among the parties of its role, in order of enrolment.
    first_round: int
    revoked: bool = False


class Roster(Frozen, frozen=True):
    parties: dict[str, Party]
    cohorts: tuple[Names, ...]
    # These three are kept only with a `crowd` above 1.
    counts: dict[str, int] = {}  # Of each client's samples, as fixed at its first seal.
    capped: Names = ()  # Whose counts the cap had cut by then.
    exposed: Names = ()  # Those whom an order has singled out.


class Standing(Frozen, frozen=True, kw_only=True):
    """What carries over from round to round."""

    rounds: int
    deadlines: Deadlines
    model: VectorRef
    moments: VectorRef | None = None
    committed: int = 0
    orders: int = 0
    ending: Ending | None = None
    skips_in_a_row: int = 0
    failures_in_a_row: int = 0
    best_score: float | None = None
    rounds_since_best: int = 0
    reputations: dict[str, str] = {}
    strikes: dict[str, int] = {}
    benched_through: dict[str, int] = {}
    privacy_spent: dict[str, tuple[float, float]] = {}
    outlier_ratio: float | None = None
    proofs_on: bool = False
    blockers: dict[str, int] = {}  # The rounds that each has blocked since the last commit.
    # Unset, and so not stored, unless the genesis's terms call for them.
    best_model: VectorRef | UnsetType = UNSET
    privacy_orders: dict[str, int] | UnsetType = UNSET  # Of each account, or UNPROTECTED.

    @property
    def result(self) -> VectorRef:
        """The model that the run gives its users if it ends now."""
        return self.best_model or self.model

    @property
    def result_is_best(self) -> bool:
        """Until a round has a score, the last model stands in for the best."""
        return bool(self.best_model) and self.best_score is not None

    @property
    def carried(self) -> tuple[VectorRef, ...]:
        """The vectors of earlier rounds that the current one starts from."""
        return (self.model, self.moments) if self.moments else (self.model,)

    @property
    def kept(self) -> tuple[VectorRef, ...]:
        """The vectors of earlier rounds that must outlast them."""
        return (*self.carried, self.result)


class Entrant(Frozen, frozen=True):
    announcement: bytes
    commitment: bytes
    round_key: bytes
    accuracy: float | None
    willingness: dict[str, int]
    weight: float
    count: int = 0  # Of its samples, if a seal is to fix it.
    # For each part of the model, if lengths are announced.
    sizes: Sizes = ()
    shortening: tuple[float, ...] = ()
    bounds: tuple[int, ...] = ()


class Fit(Frozen, frozen=True):
    """What the announced sizes have made of a round."""

    field_bits: int
    scales: tuple[int, ...]
    long: dict[str, float]  # Lengths far over the median, in medians.
    shortened: Names


class Proving(Frozen, frozen=True):
    """The current wave's proofs."""

    fix: bytes
    groups: tuple[Names, ...]  # Those whose uploads are whole.
    uploads: dict[str, VectorRef]
    members: Names  # Those whose nonces are due.
    challenge: bytes = b""
    barred: tuple[Names, ...] = ()

    @property
    def barred_clients(self) -> Names:
        return tuple(name for group in self.barred for name in group)


class Wait(Frozen, frozen=True):
    """Clients of one cohort that sat out, and the others that they sat out for."""

    clients: Names
    awaited: Names


class Round(Frozen, frozen=True, kw_only=True):
    number: int
    stage: Stage = Stage.OPENING
    wave: int = 0
    enrolled: int = 0
    member_keys: dict[str, bytes] = {}
    members: Names = ()  # Those still in after escrow.
    entrants: dict[str, Entrant] = {}
    capped: Names = ()
    waves: tuple[tuple[Names, ...], ...] = ()  # Each wave's groups.
    complete: tuple[Names, ...] = ()
    uploads: dict[str, VectorRef] = {}
    dropped: dict[str, DropReason] = {}
    seal: bytes | None = None
    halt: HaltReason | None = None
    fit: Fit | None = None
    proves: bool = False
    nonce_hashes: dict[str, tuple[bytes, ...]] = {}
    proving: Proving | None = None


class RoundRecord(Frozen, frozen=True, kw_only=True):
    """A closed round, for people to read. The contract never reads one."""

    number: int
    outcome: Literal["committed", "skipped", "abandoned"]
    skip_reason: SkipReason | None = None
    counted: Names = ()
    dropped: dict[str, DropReason]
    waves: tuple[tuple[Names, ...], ...]
    capped: Names
    lost_members: Names = ()
    recovered_sums: int = 0  # Mask sums that a holder published in another's place.
    unconfirmed_sums: int = 0
    sums: tuple[bytes, ...] = ()
    model: bytes
    score: float | None = None
    test_score: float | None = None
    failure: HaltReason | None = None  # Of a seal that the ledger abandoned by itself.
    fit: Fit | None = None
    proved: bool = False
    waits: tuple[Wait, ...] = ()


Writes = dict[str, Any]
_SHAPES: dict[str, Any] = {
    "charter": Charter,
    "roster": Roster,
    "standing": Standing,
    "round": Round,
    "record": RoundRecord | None,
}
KEYS = tuple(_SHAPES)

_layout = lru_cache(maxsize=2)(Layout)
_committee = lru_cache(maxsize=2)(Committee)


@dataclass(frozen=True)
class State:
    charter: Charter
    roster: Roster
    standing: Standing
    round: Round
    record: RoundRecord | None  # Of the round that closed last.

    @classmethod
    def load(cls, stored: Callable[[str], bytes | None]) -> "State | None":
        """Read the values that `envelope.pack` made of earlier writes. None before the genesis."""
        if not (charter := stored("charter")):
            return None
        found = unpack(charter, dict[str, Any]).get("format")
        require(
            found == formats.LEDGER_STATE, Refusal.UNKNOWN_VERSION, f"ledger state format {found}"
        )
        return cls(**{key: unpack(stored(key) or b"", shape) for key, shape in _SHAPES.items()})

    @property
    def rules(self) -> Rules:
        return self.charter.rules

    @cached_property
    def layout(self) -> Layout:
        return _layout(self.charter.tensors)

    @cached_property
    def committee(self) -> Committee:
        return _committee(self.charter.members, self.rules.threshold)

    @cached_property
    def clients(self) -> Names:
        """Those who may take part in this round."""
        return tuple(
            name
            for name, party in self.roster.parties.items()
            if party.role is Role.CLIENT
            and party.first_round <= self.round.number
            and not party.revoked
        )

    @cached_property
    def client_places(self) -> int:
        """The revoked keep their places, so that no other client's index or shard moves."""
        return sum(
            party.role is Role.CLIENT and party.first_round <= self.round.number
            for party in self.roster.parties.values()
        )

    @cached_property
    def encoding(self) -> Encoding:
        """Until a `Group` fits it to the announced sizes, it has the narrowest field allowed."""
        rules, fit = self.rules, self.round.fit
        fixed = encoding_for(rules, max(1, self.round.enrolled or len(self.clients)))
        if not rules.announces_lengths:
            return fixed
        field = fields_allowed(rules, self.layout)[0]
        widest = rules.range or BUFFER_RANGE_RATIO * fixed.largest_delta
        free = replace(fixed, field=field, largest_buffer_delta=widest)
        if fit is None:
            return free
        field = COMPACT if fit.field_bits == COMPACT.bits else STANDARD
        return replace(free, field=field, scales=fit.scales)

    @cached_property
    def vector_sizes(self) -> list[int]:
        """The bytes that an upload or a mask sum of any round can have."""
        fields = fields_allowed(self.rules, self.layout)
        return [vector_bytes(field, self.layout.parameters) for field in fields]

    @cached_property
    def vector_bytes(self) -> int:
        return vector_bytes(self.encoding.field, self.layout.parameters)

    @property
    def moments_bytes(self) -> int:
        return 4 * MOMENT_ROWS[self.rules.server.optimizer] * self.layout.parameters

    @cached_property
    def model_digest(self) -> bytes:
        return self.standing.model.digest

    @property
    def quorum(self) -> int:
        return self.rules.quorum(self.round.enrolled or len(self.clients))

    @cached_property
    def group_of(self) -> dict[str, Names]:
        """Each client's group in the current wave."""
        groups = self.round.waves[-1] if self.round.waves else ()
        return {name: group for group in groups for name in group}

    @cached_property
    def pools(self) -> tuple[Names, ...]:
        """The sets of sealed clients whose sums are unmasked: one, or one for each cohort."""
        sealed = self.round.uploads
        if not self.rules.cohort_size:
            return (tuple(sorted(sealed)),)
        return tuple(cohort for cohort in self.roster.cohorts if cohort[0] in sealed)

    @cached_property
    def partition(self) -> Partition:
        parties = self.roster.parties.items()
        return Partition(
            self.roster.cohorts,
            self.rules.crowd or 1,
            may_split=not self.rules.cohort_size,
            exposed=frozenset(self.roster.exposed),
            not_started=frozenset(n for n, p in parties if p.first_round > self.round.number),
        )

    @property
    def wave(self) -> Wave:
        charter, round = self.charter, self.round
        one_stream = charter.terms.one_stream_a_pair
        return Wave(charter.federation, round.number, round.wave, self.model_digest, one_stream)

    @property
    def proving(self) -> Proving:
        assert self.round.proving is not None, "this wave's uploads are not fixed"
        return self.round.proving

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch(self.proving.challenge, self.encoding.field, self.layout.runs)

    def nonce_scope(self, wave: int) -> NonceScope:
        return NonceScope(self.charter.federation, self.round.number, wave)

    def proof_scope(self, client: str) -> ProofScope:
        round, federation = self.round, self.charter.federation
        return ProofScope(federation, round.number, round.wave, client, self.proving.challenge)

    def total_weight(self, clients: Names) -> float:
        return math.fsum(self.round.entrants[name].weight for name in clients)

    def privacy_order(self, client: str) -> int | None:
        return (self.standing.privacy_orders or {}).get(client)

    def reputation(self, client: str) -> Decimal:
        return Decimal(self.standing.reputations.get(client, STARTING_REPUTATION))


def written(state: State | None, writes: Mapping[str, Any]) -> State:
    return State(**writes) if state is None else replace(state, **writes)
