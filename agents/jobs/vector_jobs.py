"""The agents' vector work, which a driver runs off the event loop."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppfl.agents.base import Job, Workspace
from dppfl.protocol.aggregation import aggregate
from dppfl.protocol.contract.entrants import update_of
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.sums import FailedSumError, Pool, combined, write_masked
from dppfl.protocol.secure_sum.vectors import (
    Bytes,
    CorruptVectorError,
    VectorError,
    VectorWriter,
    chunk_span,
    write_whole,
)
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import MaskSum, Upload
from dppfl.schemas.wire.primitives import VectorRef, chunk_count
from dppfl.schemas.wire.reasons import HaltReason


@dataclass(frozen=True, repr=False)
class MaskUpdate(Job):
    client: str
    local: Model
    added: tuple[bytes, ...]
    subtracted: tuple[bytes, ...]

    def run(self, workspace: Workspace) -> VectorRef:
        state = self.state
        return write_masked(
            workspace.vectors.create(state.round.number, self.client, state.vector_bytes),
            state.encoding.field,
            update_of(state, self.client, self.local, workspace.model(state)),
            added=self.added,
            subtracted=self.subtracted,
            each=workspace.each,
        )


@dataclass(frozen=True, repr=False)
class CheckVector(Job):
    """Whether the vector that an event brings matches its digests and lies in the field."""

    event: Event[Upload] | Event[MaskSum]

    def needs(self) -> tuple[VectorRef, ...]:
        return (self.event.payload.vector,)

    def run(self, workspace: Workspace) -> bool:
        vector, field = self.event.payload.vector, self.state.encoding.field

        def check_chunk(index: int) -> None:
            if not field.holds(workspace.vectors.read(vector, index).view(field.word)):
                raise CorruptVectorError(vector)

        try:
            workspace.each(check_chunk, vector.chunks)
        except VectorError:
            return False
        return True


@dataclass(frozen=True, repr=False)
class AwaitVector(Job):
    """Ends as soon as an upload has arrived: from then on, its sender's silence does not matter."""

    instant = True

    event: Event[Upload]

    def needs(self) -> tuple[VectorRef, ...]:
        return (self.event.payload.vector,)

    def run(self, workspace: Workspace) -> None:
        return


@dataclass(frozen=True, repr=False)
class SumEarly(Job):
    holder_set: int
    seeds: tuple[bytes, ...]

    def run(self, workspace: Workspace) -> Bytes:
        size = self.state.vector_bytes
        words_of = combined(self.state.encoding.field, size, added=self.seeds)
        total = np.empty(size, np.uint8)
        workspace.each(
            lambda chunk: np.copyto(total[chunk_span(chunk)], words_of(chunk).view(np.uint8)),
            chunk_count(size),
        )
        return total


@dataclass(frozen=True, repr=False)
class SumMasks(Job):
    member: str
    pool: int
    holder_set: int
    publish: bool
    seeds: tuple[bytes, ...]
    early: Bytes | None = None  # The sum of `seeds` and `surplus`, if it is worth starting from.
    surplus: tuple[bytes, ...] = ()

    def run(self, workspace: Workspace) -> VectorRef:
        state, early, each = self.state, self.early, workspace.each
        create = workspace.vectors.create if self.publish else VectorWriter
        writer = create(state.round.number, self.member, state.vector_bytes)
        field = state.encoding.field
        if early is None:
            return write_masked(writer, field, values=None, added=self.seeds, each=each)
        if not self.surplus:
            return write_whole(writer, early, each)
        stored = [lambda chunk: early[chunk_span(chunk)]]
        return write_masked(writer, field, None, stored=stored, subtracted=self.surplus, each=each)


@dataclass(frozen=True, repr=False)
class Unmasked:
    sums: tuple[VectorRef, ...]
    model: Model
    model_ref: VectorRef
    moments_ref: VectorRef | None


def vectors_for(state: State, pools: tuple[Pool, ...]) -> tuple[VectorRef, ...]:
    return (*state.standing.carried, *(ref for pool in pools for ref in pool.vectors))


@dataclass(frozen=True, repr=False)
class Unmask(Job):
    committer: str
    pools: tuple[Pool, ...]
    accepted: tuple[bool, ...]

    def needs(self) -> tuple[VectorRef, ...]:
        return vectors_for(self.state, self.pools)

    def run(self, workspace: Workspace) -> Unmasked | HaltReason:
        state, store, each = self.state, workspace.vectors, workspace.each
        base = workspace.model(state)
        try:
            result = aggregate(
                state, self.pools, self.accepted, base, store, owner=self.committer, each=each
            )
        except FailedSumError as failure:
            return failure.reason

        def stored(data: NDArray[Any]) -> VectorRef:
            writer = store.create(state.round.number, self.committer, data.nbytes)
            return write_whole(writer, data, each)

        model_ref = stored(result.model.data)
        moments_ref = None if result.moments is None else stored(result.moments)
        return Unmasked(result.sums, result.model, model_ref, moments_ref)
