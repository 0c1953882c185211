"""The work behind proofs of length: a client's, a holder's, and the judging."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dppfl.agents.base import Job, Workspace
from dppfl.protocol import judging
from dppfl.protocol.contract.entrants import update_of
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum import proofs
from dppfl.protocol.secure_sum.masks import MaskScope
from dppfl.protocol.secure_sum.sums import combined
from dppfl.schemas.wire.decisions import Findings
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Links, Proof, Vouchers
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import VectorRef


@dataclass(frozen=True, repr=False)
class Prove(Job):
    client: str
    local: Model
    seeds: tuple[bytes, ...]

    def run(self, workspace: Workspace) -> proofs.Proof | None:
        state, field = self.state, self.state.encoding.field
        values = update_of(state, self.client, self.local, workspace.model(state))
        sketched = state.sketch.of(
            combined(field, state.vector_bytes, values=values), workspace.each
        )
        bounds = state.round.entrants[self.client].bounds
        return state.proof_scope(self.client).prove(field, sketched, bounds, self.seeds)


@dataclass(frozen=True, repr=False)
class Vouch(Job):
    seeds_by_proof: tuple[tuple[Event[Proof], tuple[bytes, ...]], ...]

    def run(self, workspace: Workspace) -> Vouchers:
        given = []
        for proof, seeds in self.seeds_by_proof:
            scope, parts = self.state.proof_scope(proof.sender), proof.payload.parts
            given.append((proof.digest, tuple(scope.voucher(seed, parts) for seed in seeds)))
        return Vouchers(tuple(given))


@dataclass(frozen=True, repr=False)
class Link(Job):
    holder_set: int
    seeds: Mapping[str, bytes]  # By client.

    def run(self, workspace: Workspace) -> Links:
        state = self.state
        links = (self._link(clients, workspace) for clients in judging.linked_sets(state))
        return Links(self.holder_set, state.round.stage is Stage.TRACING, tuple(links))

    def _link(self, clients: tuple[str, ...], workspace: Workspace) -> bytes:
        state, field = self.state, self.state.encoding.field
        streams, pads = [], []
        for name in clients:
            scope = MaskScope(state.charter.federation, state.round.number, name)
            streams.append(scope.stream_seed(self.holder_set, self.seeds[name]))
            pads.append(state.proof_scope(name).pads(self.seeds[name], len(state.layout.parts)))
        masks = combined(field, state.vector_bytes, added=streams)
        return proofs.link(field, state.sketch.of(masks, workspace.each), pads)


@dataclass(frozen=True, repr=False)
class _Judging(Job):
    evidence: tuple[Event[Any], ...]

    def needs(self) -> tuple[VectorRef, ...]:
        return tuple(self.state.proving.uploads.values())


@dataclass(frozen=True, repr=False)
class FindFaults(_Judging):
    left: frozenset[str]

    def run(self, workspace: Workspace) -> Findings | None:
        """None if holders disagree."""
        try:
            return judging.findings_from(
                self.state, self.evidence, self.left, workspace.vectors, workspace.each
            )
        except judging.HoldersDisagreeError:
            return None


@dataclass(frozen=True, repr=False)
class CheckFindings(_Judging):
    findings: Event[Findings]

    def run(self, workspace: Workspace) -> bool:
        return judging.findings_hold(
            self.state, self.findings.payload, self.evidence, workspace.vectors, workspace.each
        )
