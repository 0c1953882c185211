"""What a round's decisions claim of its vectors: each claim is worked out again, or told why not.

The contract knows vectors and evidence only by digest. So it takes a commit's model, a failed seal
and the findings from proofs on the committer's word, and the audit does not.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from dppfl.audit.audited_round import AuditedRound, ModelCheck
from dppfl.audit.replay.ledger_walk import Step
from dppfl.audit.replay.recompute import Recomputer, about_vector
from dppfl.audit.trust import Trust
from dppfl.audit.verdict import Finding
from dppfl.protocol.contract import closing_rules
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.sums import Pool
from dppfl.protocol.secure_sum.vectors import ForEach, VectorSource
from dppfl.schemas.wire.decisions import Commit, Findings, Halt
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import HaltReason


@dataclass(kw_only=True, eq=False)
class Rechecker:
    """Holds one round at a time, from `begin` to `close`, and notes each result in it."""

    vectors: VectorSource | None
    each: ForEach
    trust: Trust
    pruned_through: int
    verifier: Verifier
    lack: Callable[[int, Finding], None]  # With the height of the entry that needs the thing.

    def __post_init__(self) -> None:
        self._recomputer = Recomputer(self.vectors, self.each) if self.vectors else None

    def begin(self, audited: AuditedRound) -> None:
        self._audited = audited
        self._named: dict[VectorRef, int] = {}  # With the height that names each.
        self._read: set[VectorRef] = set()
        self._findings: list[Step] = []  # They wait for the round's events.
        self._doubted = False

    def take(self, step: Step) -> None:
        before, state, decision = step.before, step.chain.state, step.decision.payload
        if before is None:
            self._name(step, [state.standing.model])
            return
        fixed = state.round.proving.uploads if state.round.proving else {}
        self._name(step, [*state.round.uploads.values(), *fixed.values()])
        if isinstance(decision, Findings):
            self._findings.append(step)
        elif isinstance(decision, Commit):
            self._check_commit(step, before)
        elif isinstance(decision, Halt) and decision.reason is not HaltReason.HOLDERS_DISAGREE:
            self._check_failed_seal(step, before)

    def close(self, evidence: Mapping[bytes, Event[Any]]) -> None:
        for step in self._findings:
            check = self._check_findings(step, evidence)
            if self._audited.proof_check in (None, "recomputed"):
                self._audited.proof_check = check
        self._audited.vectors = list(self._named)
        if not (self.vectors and self._recomputer):
            return
        for ref, height in self._named.items():
            if ref in self._read:
                continue
            if self.vectors.has(ref):
                self._recomputer.read_through(ref)
            elif ref.round > self.pruned_through:
                self._lack_vector(ref, height)

    def check_spared(self, state: State, height: int) -> None:
        """Pruning keeps what the run goes on from, and its result."""
        for ref in dict.fromkeys(state.standing.kept):
            was_spared = ref.round <= self.pruned_through < state.round.number
            if was_spared and self.vectors and not self.vectors.has(ref):
                self._lack_vector(ref, height)

    def _check_commit(self, step: Step, state: State) -> None:
        commit, audited = step.decision.payload, self._audited
        audited.gate, audited.pools = commit.gate, state.pools
        mask_sums = closing_rules.mask_sums_in(state, self.verifier, commit.mask_sums)
        for (pool, holder_set), said in closing_rules.by_piece(mask_sums).items():
            if len({mask_sum.sender for mask_sum in said}) < 2:
                detail = f"no second holder confirmed holder set {holder_set} of pool {pool}"
                audited.unconfirmed_sums.append(
                    Finding("unconfirmed_sum", detail, audited.number, "MaskSum", said[0].sender)
                )
        pools = closing_rules.pools_of(state, mask_sums)
        audited.model_check = self._can_sum(step, state, pools)
        self._name(step, [ref for ref in (commit.model, commit.moments) if ref])
        if self._recomputer and audited.model_check == "recomputed":
            self._recomputer.check_commit(step, state, pools)
            self._read.update(ref for pool in pools for ref in pool.vectors)

    def _check_failed_seal(self, step: Step, state: State) -> None:
        halt = step.decision.payload
        mask_sums = closing_rules.mask_sums_in(state, self.verifier, halt.mask_sums)
        given = closing_rules.by_piece(mask_sums)
        # The contract asks for them only where it abandons the seal by itself.
        is_shown = given.keys() == set(closing_rules.pieces_of(state)) and all(
            said[0].payload.published for said in given.values()
        )
        if not is_shown:
            return
        pools = closing_rules.pools_of(state, mask_sums)
        self._audited.failure_check = self._can_sum(step, state, pools)
        if self._recomputer and self._audited.failure_check == "recomputed":
            self._recomputer.check_failure(step, state, pools)

    def _check_findings(self, step: Step, evidence: Mapping[bytes, Event[Any]]) -> ModelCheck:
        assert step.before is not None
        check = self._can_read(step, step.before.proving.uploads.values())
        if not (self._recomputer and check == "recomputed"):
            return check
        digests = step.decision.payload.evidence
        if not all(digest in evidence for digest in digests):  # Each is reported as a gap.
            return "missing"
        self._recomputer.check_findings(step, [evidence[digest] for digest in digests])
        return check

    def _can_sum(self, step: Step, state: State, pools: Collection[Pool]) -> ModelCheck:
        summed = [ref for pool in pools for ref in pool.vectors]
        self._name(step, summed)
        return self._can_read(step, [*summed, *state.standing.carried])

    def _can_read(self, step: Step, refs: Collection[VectorRef]) -> ModelCheck:
        """The check that these vectors allow. `close` reports the lost ones of this round."""
        if self.vectors is None:
            return "unread"
        lost = [ref for ref in refs if not self.vectors.has(ref)]
        if not lost:
            return "recomputed"
        number, height = self._audited.number, step.entry.payload.height
        if number > self.pruned_through:
            for ref in lost:
                if ref.round <= self.pruned_through:  # Pruning keeps what the next round needs.
                    self._lack_vector(ref, height)
            return "missing"
        if self.trust.doubts_pruning and not (self.trust.covers(height) or self._doubted):
            self._doubted = True
            detail = "its vectors were pruned, and no checkpoint of yours covers it"
            self.lack(height, Finding("pruned", detail, number))
        return "digests"

    def _name(self, step: Step, refs: Collection[VectorRef]) -> None:
        for ref in refs:
            self._named.setdefault(ref, step.entry.payload.height)

    def _lack_vector(self, ref: VectorRef, height: int) -> None:
        detail = f"ledger entry {height} rests on it, but it is missing or cut short"
        self.lack(height, about_vector(ref, "missing_vector", detail))
