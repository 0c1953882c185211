"""Recomputes a round's sums and model from its vectors, with the committer's own arithmetic."""

from collections.abc import Collection, Sequence
from typing import Any

from dppfl.audit.replay.ledger_walk import Step
from dppfl.audit.verdict import FailedAuditError, Finding
from dppfl.protocol.aggregation import Aggregate, aggregate
from dppfl.protocol.contract.closing_rules import verdicts
from dppfl.protocol.contract.state import State
from dppfl.protocol.judging import findings_hold
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.field import Field
from dppfl.protocol.secure_sum.sums import FailedSumError, Pool
from dppfl.protocol.secure_sum.vectors import (
    Bytes,
    ForEach,
    VectorError,
    VectorSource,
    VectorWriter,
    read_whole,
    write_whole,
)
from dppfl.schemas.wire.decisions import Commit, Halt
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import HaltReason, Refusal

_FAILURES = {
    HaltReason.NONZERO_CHECK: "the zero coordinates of Z − R are not zero",
    HaltReason.SUM_TOO_LONG: "Z − R is longer than the clients' bounds allow",
}


def about_vector(ref: VectorRef, reason: str, detail: str) -> Finding:
    return Finding(
        reason, detail, ref.round, "vector", ref.owner, f"digest {ref.digest.hex()[:32]}"
    )


class _FieldVectors:
    """Sums of words outside the field overflow, and are no longer Z − R."""

    def __init__(self, source: VectorSource, field: Field, refs: Collection[VectorRef]) -> None:
        self._source, self._field, self._refs = source, field, refs

    def has(self, ref: VectorRef) -> bool:
        return self._source.has(ref)

    def read(self, ref: VectorRef, index: int) -> Bytes:
        data = self._source.read(ref, index)
        if ref in self._refs and not self._field.holds(data.view(self._field.word)):
            raise VectorError(ref, "holds a value outside the field")
        return data


class Recomputer:
    """Its methods raise `VectorError` for a vector that is not what its owner signed."""

    def __init__(self, vectors: VectorSource, each: ForEach) -> None:
        self._vectors, self._each = vectors, each
        self._last: tuple[VectorRef, Model] | None = None

    def read_through(self, ref: VectorRef) -> None:
        def read(index: int) -> None:
            self._vectors.read(ref, index)

        self._each(read, ref.chunks)

    def check_commit(self, step: Step, state: State, pools: Sequence[Pool]) -> None:
        commit: Commit = step.decision.payload
        try:
            result = self._aggregate(step, state, pools, verdicts(state, commit.gate))
        except FailedSumError as failure:
            detail = f"{_FAILURES[failure.reason]}, so the seal had to fail"
            raise FailedAuditError(step.finding(Refusal.WRONG_SUM, detail)) from None
        if result.sums != commit.sums:
            detail = "its sum is not Z − R of the sealed uploads and the mask sums"
            raise FailedAuditError(step.finding(Refusal.WRONG_SUM, detail))
        for what, claimed, data in (
            ("model", commit.model, result.model.data),
            ("optimiser state", commit.moments, result.moments),
        ):
            if claimed is None or data is None:
                continue
            digests = VectorWriter(claimed.round, claimed.owner, claimed.size)
            if (found := write_whole(digests, data, self._each)) != claimed:
                detail = (
                    f"it names the {what} {claimed.digest.hex()[:16]},"
                    f" but the sealed uploads give {found.digest.hex()[:16]}"
                )
                raise FailedAuditError(step.finding(Refusal.WRONG_MODEL, detail))
        self._last = commit.model, result.model

    def check_failure(self, step: Step, state: State, pools: Sequence[Pool]) -> None:
        """A committer that gave up sound seals could have the same model trained twice."""
        halt: Halt = step.decision.payload
        try:
            self._aggregate(step, state, pools, [True] * len(pools))
        except FailedSumError as failure:
            if failure.reason is halt.reason:
                return
            truth = f"the seal fails because {_FAILURES[failure.reason]}"
        else:
            truth = "the seal is sound"
        detail = f"it says that {_FAILURES[halt.reason]}, but {truth}"
        raise FailedAuditError(step.finding(Refusal.WRONG_SUM, detail))

    def check_findings(self, step: Step, evidence: Sequence[Event[Any]]) -> None:
        state = step.before
        assert state is not None
        fixed = set(state.proving.uploads.values())
        uploads = _FieldVectors(self._vectors, state.encoding.field, fixed)
        if not findings_hold(state, step.decision.payload, evidence, uploads, self._each):
            detail = "its findings do not follow from the proofs and links that it names"
            raise FailedAuditError(step.finding(Refusal.WRONG_FINDING, detail))

    def _aggregate(
        self, step: Step, state: State, pools: Sequence[Pool], accepted: Sequence[bool]
    ) -> Aggregate:
        summed = {ref for pool in pools for ref in pool.vectors}
        vectors = _FieldVectors(self._vectors, state.encoding.field, summed)
        base, owner = self._base(state), step.decision.sender
        return aggregate(state, pools, accepted, base, vectors, owner=owner, each=self._each)

    def _base(self, state: State) -> Model:
        ref, last, self._last = state.standing.model, self._last, None
        if last and last[0] == ref:
            return last[1]
        return Model(state.layout, read_whole(self._vectors, ref, self._each))
