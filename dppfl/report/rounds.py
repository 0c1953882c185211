"""What the report keeps of each round as the audit replays it."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct, structs

from dppfl.audit.audited_round import AuditedRound, ModelCheck, Split
from dppfl.audit.verdict import RoundSet
from dppfl.protocol.contract.values import RoundRecord, Wait
from dppfl.report.summary import RoundSummary
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.topics import LOGGED_TOPICS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_MS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // timedelta(milliseconds=1)


class Spread(Struct, frozen=True):
    lowest: float
    median: float
    highest: float

    @classmethod
    def of(cls, values: Collection[float]) -> "Spread | None":
        return cls(min(values), statistics.median(values), max(values)) if values else None


class CohortVerdict(Struct, frozen=True):
    cohort: int  # From 1, in the ledger's order.
    verdict: Literal["accepted", "rejected"]
    score_alone: float | None
    score_joined: float | None  # With the cohorts that were accepted before it.


class RoundRow(RoundSummary, frozen=True, kw_only=True):
    """With what only the audit knows. These fields are the JSON format."""

    began: datetime
    holdout_score: float | None
    cohorts: list[CohortVerdict]  # With the hold-out gate.
    splits: list[Split]
    reputation: Spread | None
    epsilon: Spread | None
    seconds: dict[str, float]
    bytes: dict[str, int]
    model: str
    model_check: ModelCheck | None
    proof_check: ModelCheck | None
    missing_events: int

    @property
    def total_seconds(self) -> float:
        return round(sum(self.seconds.values()), 3)

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes.values())


@dataclass
class ClientTotals:
    rounds: int = 0
    counted: int = 0
    dropped: defaultdict[DropReason, RoundSet] = field(
        default_factory=lambda: defaultdict(RoundSet)
    )
    long: RoundSet = field(default_factory=RoundSet)
    longest: float = 0.0  # In medians.
    shortened: RoundSet = field(default_factory=RoundSet)
    reported_score: float | None = None  # The latest.


class RunHistory:
    """Give `add` to the audit as its `on_round`."""

    def __init__(self) -> None:
        self.rows: list[RoundRow] = []
        self.clients: defaultdict[str, ClientTotals] = defaultdict(ClientTotals)
        self.last_decision: datetime | None = None
        self.initial_model: bytes | None = None

    def add(self, audited: AuditedRound) -> None:
        if decided := [each.sent_ms for each in audited.timeline if each.standing == "recorded"]:
            self.last_decision = _time(max(decided))
        if audited.number == 0:
            self.initial_model = audited.state.model_digest
        if (record := audited.record) is None:
            return
        self.rows.append(row := _row(audited, record))
        for name in row.enrolled:
            self.clients[name].rounds += 1
        for name in record.counted:
            self.clients[name].counted += 1
        for name, reason in record.dropped.items():
            self.clients[name].dropped[reason].add(record.number)
        for name, ratio in row.long.items():
            self.clients[name].long.add(record.number)
            self.clients[name].longest = max(self.clients[name].longest, ratio)
        for name in row.shortened:
            self.clients[name].shortened.add(record.number)
        for name, entrant in audited.round.entrants.items():
            self.clients[name].reported_score = entrant.accuracy


def _row(audited: AuditedRound, record: RoundRecord) -> RoundRow:
    state = audited.state
    parties = state.roster.parties

    def in_order(names: Iterable[str]) -> Names:
        return _shared(sorted(names, key=lambda name: parties[name].index))

    summary = RoundSummary.of(record, state)
    # A round that did not commit has no record of an entrant who was revoked during it.
    enrolled = {*summary.enrolled, *audited.round.entrants}
    summary = structs.replace(
        summary,
        enrolled=in_order(enrolled),
        counted=in_order(summary.counted),
        dropped={name: summary.dropped[name] for name in in_order(summary.dropped)},
        groups=tuple(tuple(map(_shared, wave)) for wave in summary.groups),
        waits=tuple(Wait(in_order(w.clients), in_order(w.awaited)) for w in summary.waits),
    )
    return RoundRow(
        **structs.asdict(summary),
        began=_time(audited.began_ms),
        holdout_score=audited.gate.baseline if audited.gate else None,
        cohorts=_cohort_verdicts(audited, record),
        splits=[Split(_shared(each.sealed), _shared(each.rest)) for each in audited.splits],
        reputation=Spread.of([float(state.reputation(name)) for name in enrolled]),
        epsilon=Spread.of([epsilon for epsilon, _ in state.standing.privacy_spent.values()]),
        seconds=audited.phase_seconds,
        bytes={str(topic): audited.bytes_sent[topic] for topic in LOGGED_TOPICS},
        model=record.model.hex(),
        model_check=audited.model_check,
        proof_check=audited.proof_check,
        missing_events=audited.missing_events,
    )


def _time(unix_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=min(unix_ms, _LAST_MS))


def _shared(names: Iterable[str]) -> Names:
    """Every round decodes its own copy of each name, and a long run has millions."""
    return tuple(map(sys.intern, names))


def _cohort_verdicts(audited: AuditedRound, record: RoundRecord) -> list[CohortVerdict]:
    if (gate := audited.gate) is None:
        return []
    numbers = {cohort: number for number, cohort in enumerate(audited.state.roster.cohorts, 1)}
    counted = set(record.counted)
    return [
        CohortVerdict(numbers[pool], "accepted" if pool[0] in counted else "rejected", *scores)
        for pool, *scores in zip(audited.pools, gate.alone, gate.joined, strict=True)
    ]
