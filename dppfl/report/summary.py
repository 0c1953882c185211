"""A closed round and a run's result, as every view of a run tells them."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import RoundRecord, Wait
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.report.words import Measure, some_names
from dppfl.schemas.scores import score_words
from dppfl.schemas.wire.primitives import Names, Role
from dppfl.schemas.wire.reasons import (
    BLAMELESS,
    CHEATED,
    DropReason,
    Ending,
    HaltReason,
    SkipReason,
)


def all_clients(state: State) -> list[str]:
    """Everyone who was ever enrolled as a client, the revoked too."""
    return [name for name, party in state.roster.parties.items() if party.role is Role.CLIENT]


def _field_bits(record: RoundRecord, state: State) -> int | None:
    if record.fit:
        return record.fit.field_bits
    fixed = COMPACT if state.rules.field == "compact" else STANDARD
    return fixed.bits if record.waves else None


class RoundSummary(Struct, frozen=True, kw_only=True):
    """What the ledger alone says of a round. Each field is also a key of the report's JSON."""

    round: int
    outcome: str
    skip_reason: SkipReason | None
    failure: HaltReason | None  # Of a seal that the ledger abandoned. None if the operator did.
    validation_score: float | None
    test_score: float | None
    enrolled: Names
    counted: Names
    dropped: dict[str, DropReason]
    groups: tuple[tuple[Names, ...], ...]  # Each wave's.
    waits: tuple[Wait, ...]
    capped: Names
    long: dict[str, float]  # Announced lengths far over the median, in medians.
    shortened: Names
    field_bits: int | None  # None if nobody was grouped.
    proved: bool
    lost_members: Names
    recovered_sums: int
    unconfirmed_sums: int

    @staticmethod
    def of(record: RoundRecord, state: State) -> "RoundSummary":
        # The state is a later round's: it has gained the newly enrolled, and lost the revoked.
        parties = state.roster.parties
        remaining = (name for name in state.clients if parties[name].first_round <= record.number)
        return RoundSummary(
            round=record.number,
            outcome=record.outcome,
            skip_reason=record.skip_reason,
            failure=record.failure,
            validation_score=record.score,
            test_score=record.test_score,
            enrolled=tuple(dict.fromkeys((*remaining, *record.counted, *record.dropped))),
            counted=record.counted,
            dropped=record.dropped,
            groups=record.waves,
            waits=record.waits,
            capped=record.capped,
            long=record.fit.long if record.fit else {},
            shortened=record.fit.shortened if record.fit else (),
            field_bits=_field_bits(record, state),
            proved=record.proved,
            lost_members=record.lost_members,
            recovered_sums=record.recovered_sums,
            unconfirmed_sums=record.unconfirmed_sums,
        )

    @property
    def committed(self) -> bool:
        return self.outcome == "committed"

    @property
    def regrouped(self) -> set[str]:
        return {name for wave in self.groups[1:] for group in wave for name in group}

    @property
    def cause(self) -> str | None:
        """Why it did not commit."""
        if self.failure:
            return "its seal failed"
        if self.skip_reason is SkipReason.FOR_NEWCOMERS:
            return "to let newcomers in"
        if self.skip_reason:
            return self.skip_reason.words
        return None if self.committed else "by the operator"

    @property
    def cheats(self) -> dict[str, DropReason]:
        return {name: why for name, why in self.dropped.items() if why in CHEATED}

    @property
    def bytes_a_parameter(self) -> int | None:
        return self.field_bits and -(-self.field_bits // 8)

    @property
    def counted_groups(self) -> set[Names]:
        last_group = self._last_groups()
        return {last_group[name] for name in self.counted}

    def _last_groups(self) -> dict[str, Names]:
        return {name: group for wave in self.groups for group in wave for name in group}

    @property
    def orphans(self) -> dict[str, Names]:
        """Each client whose last group broke, with the mates that broke it."""
        last_group = self._last_groups()
        at_fault = {name for name, why in self.dropped.items() if why not in BLAMELESS}
        return {
            name: tuple(mate for mate in last_group.get(name, ()) if mate in at_fault)
            for name, why in self.dropped.items()
            if why is DropReason.ORPHANED
        }

    @property
    def sat_out(self) -> list[str]:
        """Those that did nothing wrong, and were not sealed."""
        sealed = DropReason.COHORT_REJECTED
        return [name for name, why in self.dropped.items() if why in BLAMELESS - {sealed}]

    @property
    def sat_out_for(self) -> dict[str, Names]:
        """Each client that sat out through no fault of its own, with those whom it lacked."""
        return {name: wait.awaited for wait in self.waits for name in wait.clients} | self.orphans

    @property
    def headline_score(self) -> float | None:
        return self.validation_score if self.test_score is None else self.test_score

    @property
    def turnout(self) -> str:
        return f"{len(self.counted)} of {len(self.enrolled)}"

    def scores(self, measure: Measure) -> list[str]:
        return score_words(measure.name, self.validation_score, self.test_score)

    def log_fields(self, measure: Measure, agent: str) -> dict[str, str]:
        facts = {
            "counted": len(self.counted),
            "score": ", ".join(self.scores(measure)) or None,
            "why": self.skip_reason or self.failure,
            "left_out": self.dropped.get(agent),
            "for_want_of": some_names(self.sat_out_for.get(agent, ())) or None,
            "medians": f"{self.long[agent]:.3g}" if agent in self.long else None,
            "cheats": some_names(self.cheats) or None,
        }
        return {key: str(fact) for key, fact in facts.items() if fact is not None}


@dataclass(frozen=True)
class RunSummary:
    """What the run gives its users if it ends now."""

    federation: str
    ending: Ending | None
    rounds_committed: int
    measure: Measure
    model_round: int  # The last committed round or, with `patience`, the best. 0 before any.
    result: RoundSummary | None  # That round.

    @classmethod
    def of(cls, state: State, rounds: Iterable[RoundSummary]) -> "RunSummary":
        standing = state.standing
        return cls(
            federation=state.charter.federation.hex(),
            ending=standing.ending,
            rounds_committed=standing.committed,
            measure=Measure.of(state.charter),
            model_round=standing.result.round,
            result=next((each for each in rounds if each.round == standing.result.round), None),
        )
