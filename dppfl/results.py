"""What `dppfl.run` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from dppfl.protocol.contract.state import State
from dppfl.report.summary import RoundSummary
from dppfl.schemas.task import Weights


@dataclass(frozen=True)
class RoundResult:
    """Clients are given by index, from 0."""

    number: int
    committed: bool
    clients: list[int]  # Those counted. Empty unless the round committed.
    dropped: dict[int, str]
    sat_out_for: dict[int, list[int]]  # Those dropped for want of others, and who those were.
    long: dict[int, float]  # Updates of over 16 median lengths, in medians.
    shortened: list[int]  # By `clip_ratio`.
    bytes_a_parameter: int | None  # Of each upload: 4 or 8. None if nobody was grouped.
    proved: bool  # Whether clients had to prove their updates' lengths.
    failure: str | None  # Why the seal failed, if it did.
    groups: list[list[list[int]]]  # Each wave's. Waves after the first are regroupings.
    recovered_sums: int  # Mask sums that a holder published in place of one that timed out.
    accuracy: float | None  # On test data if the task has any, else on the validation set.
    validation_accuracy: float | None
    test_accuracy: float | None
    seconds: float

    @classmethod
    def of(cls, summary: RoundSummary, state: State, seconds: float) -> "RoundResult":
        parties = state.roster.parties
        return cls(
            number=summary.round,
            committed=summary.committed,
            clients=sorted(parties[name].index for name in summary.counted),
            dropped={parties[name].index: str(why) for name, why in summary.dropped.items()},
            sat_out_for={
                parties[name].index: sorted(parties[other].index for other in others)
                for name, others in summary.sat_out_for.items()
            },
            long={parties[name].index: ratio for name, ratio in summary.long.items()},
            shortened=sorted(parties[name].index for name in summary.shortened),
            bytes_a_parameter=summary.bytes_a_parameter,
            proved=summary.proved,
            failure=str(summary.failure) if summary.failure else None,
            groups=[[[parties[name].index for name in g] for g in wave] for wave in summary.groups],
            recovered_sums=summary.recovered_sums,
            accuracy=summary.headline_score,
            validation_accuracy=summary.validation_score,
            test_accuracy=summary.test_score,
            seconds=seconds,
        )


@dataclass(frozen=True)
class Result:
    weights: Weights = field(repr=False)  # The model's trained tensors.
    rounds: list[RoundResult] = field(repr=False)
    rounds_committed: int
    model_round: int  # The last committed round or, with `patience`, the best.
    score_name: str  # What the next three measure. They are that round's.
    accuracy: float | None
    validation_accuracy: float | None
    test_accuracy: float | None
    ending: str
    model: Path
    out: Path
    federation: str  # The fingerprint that an auditor needs.
