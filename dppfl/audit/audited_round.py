"""One round as the log tells it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dppfl.protocol.contract.state import Names, Round, RoundRecord, State
from dppfl.schemas.wire.decisions import Gate
from dppfl.schemas.wire.phases import PHASES, PROOF_STAGES, phases_of
from dppfl.schemas.wire.primitives import VectorRef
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


@dataclass
class AuditedRound:
    number: int  # 0 is the genesis.
    began_ms: int
    state: State  # Once the round closed: reputations, privacy spent and model are in `standing`.
    round: Round  # Just before it closed: stage, members, entrants with accuracy and weight.
    head: bytes = b""  # Of the chain, with the round's last decision.
    record: RoundRecord | None = None  # None for the genesis, and for a round still open.
    model_check: ModelCheck | None = None  # None unless the round committed.
    missing_events: int = 0  # Named by its decisions. The bytes and the timeline lack them.
    gate: Gate | None = None  # With cohorts: the hold-out scores, one for each of `pools`.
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
        if Topic.UPLOAD in seconds and (proving := self._proving_seconds()):
            seconds[Topic.PROOF.value] = min(proving, seconds[Topic.UPLOAD])
            seconds[Topic.UPLOAD.value] -= seconds[Topic.PROOF]
        return seconds

    def _proving_seconds(self) -> float:
        """From each wave's `Fix` to the decision that ends the wave."""
        total_ms, fixed_ms = 0, None
        for timed in self.timeline:
            if timed.standing == "recorded" and timed.kind == "Fix":
                fixed_ms = timed.sent_ms
            elif (
                timed.standing == "recorded"
                and timed.kind in ("Regroup", "Seal", "Skip")
                and fixed_ms
            ):
                total_ms, fixed_ms = total_ms + timed.sent_ms - fixed_ms, None
        return total_ms / 1e3
