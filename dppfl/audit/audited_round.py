"""One round as the log tells it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Struct

from dppfl.audit.verdict import Finding
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Round, RoundRecord
from dppfl.schemas.wire.decisions import Gate
from dppfl.schemas.wire.phases import PHASES, PROOF_STAGES, PROVE, UPLOAD, phases_of
from dppfl.schemas.wire.primitives import Names, VectorRef
from dppfl.schemas.wire.topics import Topic

ModelCheck = Literal["recomputed", "digests", "missing", "unread"]
MODEL_CHECKS: dict[ModelCheck, str] = {
    "recomputed": "recomputed",
    "digests": "not recomputed: pruned",
    "missing": "not recomputed: a vector is missing",
    "unread": "not recomputed: no vector was read",
}


class TimedEvent(NamedTuple):
    """An authentic event. A decision has the time at which the committer relayed its entry."""

    sent_ms: int
    sender: str
    kind: str
    wave: int
    standing: Literal["recorded", "named", "unnamed"]
    detail: str


class Split(Struct, frozen=True):
    """A cohort that a seal has parted for good."""

    sealed: Names
    rest: Names


@dataclass
class AuditedRound:
    number: int  # 0 is the genesis.
    began_ms: int
    state: State  # Once the round closed: reputations, privacy spent and model are in `standing`.
    round: Round  # Just before it closed: stage, members, entrants with accuracy and weight.
    head: bytes = b""  # Of the chain, with the round's last decision.
    record: RoundRecord | None = None  # None for the genesis, and for a round still open.
    model_check: ModelCheck | None = None  # None unless the round committed.
    proof_check: ModelCheck | None = None  # Of its findings from proofs, if it has any.
    failure_check: ModelCheck | None = None  # Of a seal that failed, if its mask sums are given.
    unconfirmed_sums: list[Finding] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    missing_events: int = 0  # Named by its decisions. The bytes and the timeline lack them.
    gate: Gate | None = None  # With the gate: the hold-out scores, one for each of `pools`.
    pools: tuple[Names, ...] = ()
    timeline: list[TimedEvent] = field(default_factory=list)  # In order of time.
    bytes_sent: Counter[Topic] = field(default_factory=Counter)  # Authentic events, with vectors.
    vectors: list[VectorRef] = field(default_factory=list)  # Those that its decisions name.

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The phases that the round has finished, by the committer's clock.

        No decision ends `ready` or `recover`, so the last announcement and the last mask sum do,
        by their senders' clocks and kept between the decisions on either side.
        """
        at = {m.kind: m.sent_ms for m in self.timeline if m.standing != "unnamed"}
        closed = at.get("Commit") or at.get("Skip") or at.get("Abandon")
        if self.record and self.record.failure:
            closed = at["Halt"]
        seconds, start = {}, self.began_ms
        for stage in dict.fromkeys(p.stage for p in PHASES if p.stage not in PROOF_STAGES):
            *earlier, last = phases = phases_of(stage)
            assert last.decision is not None
            if (end := at.get(decision := last.decision.__name__, closed)) is None:
                break
            ends = [at.get(phase.answer.__name__) for phase in earlier if decision in at]
            for phase, ended in zip(phases, [*filter(None, ends), end], strict=False):
                ended = max(start, min(ended, end))
                seconds[phase.name], start = (ended - start) / 1e3, ended
            if decision not in at:
                break
        if UPLOAD.name in seconds and "Fix" in at:  # Waves take turns at the two.
            seconds[PROVE.name] = min(self._proving_seconds(), seconds[UPLOAD.name])
            seconds[UPLOAD.name] = round(seconds[UPLOAD.name] - seconds[PROVE.name], 3)
        return {phase.name: seconds[phase.name] for phase in PHASES if phase.name in seconds}

    def _proving_seconds(self) -> float:
        """From each wave's `Fix` to the decision that ends the wave."""
        total_ms, fixed_ms = 0, None
        for timed in (each for each in self.timeline if each.standing == "recorded"):
            if timed.kind == "Fix":
                fixed_ms = timed.sent_ms
            elif timed.kind in ("Regroup", "Seal", "Skip") and fixed_ms is not None:
                total_ms, fixed_ms = total_ms + timed.sent_ms - fixed_ms, None
        return total_ms / 1e3
