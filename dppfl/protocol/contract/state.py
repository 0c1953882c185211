"""The ledger's stored values under their keys, and all that follows from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from dppfl.protocol.cohorts import Partition
from dppfl.protocol.contract.values import Charter, Proving, Roster, Round, RoundRecord, Standing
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
from dppfl.schemas.wire.envelope import unpack
from dppfl.schemas.wire.primitives import Names, Role
from dppfl.schemas.wire.reasons import Refusal, require
from dppfl.schemas.wire.rules import Rules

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
