"""A closed round and a run's result, as every view of a run tells them."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from dppfl.protocol.contract.state import Names, RoundRecord, State
from dppfl.report.words import Measure
from dppfl.schemas.scores import score_words
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import DropReason, Ending, SkipReason


def all_clients(state: State) -> list[str]:
    """Everyone who was ever enrolled as a client, the revoked too."""
    return [name for name, party in state.roster.parties.items() if party.role is Role.CLIENT]


class RoundSummary(Struct, frozen=True, kw_only=True):
    """What the ledger alone says of a round. Each field is also a key of the report's JSON."""

    round: int
    outcome: str
    skip_reason: SkipReason | None
    validation_score: float | None
    test_score: float | None
    enrolled: Names
    counted: Names
    dropped: dict[str, DropReason]
    groups: tuple[tuple[Names, ...], ...]  # Each wave's.
    capped: Names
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
            validation_score=record.score,
            test_score=record.test_score,
            enrolled=tuple(dict.fromkeys((*remaining, *record.counted, *record.dropped))),
            counted=record.counted,
            dropped=record.dropped,
            groups=record.waves,
            capped=record.capped,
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
            "why": self.skip_reason,
            "left_out": self.dropped.get(agent),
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
