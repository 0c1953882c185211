"""The settings that all parties must share, which is why they stand on the ledger."""

from typing import Annotated, Literal

from msgspec import Meta

from dppfl.schemas import limits
from dppfl.schemas.wire.primitives import Frozen

FEWEST_CLIENTS = 3
SMALLEST_COHORT = 4
HEARTBEATS_PER_SILENCE = 4

Aggregation = Literal["chain", "chain+store", "digests"]
Seconds = Annotated[float, Meta(gt=0, le=365 * 86400)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Rounds = Annotated[int, Meta(ge=1, le=limits.MAX_ROUNDS)]


class Deadlines(Frozen, frozen=True, kw_only=True):
    """In seconds. Silence marks a dropout; the caps catch a party that is alive but stuck."""

    silence: Seconds = 10.0
    join: Seconds = 120.0  # How long round 1 waits for the last clients to start.
    train: Seconds | None = None
    escrow: Seconds = 300.0
    upload: Seconds = 1800.0
    recover: Seconds = 1800.0

    @property
    def heartbeat(self) -> float:
        return self.silence / HEARTBEATS_PER_SILENCE


class ServerStep(Frozen, frozen=True, kw_only=True):
    """How the mean update moves the model."""

    optimizer: Literal["average", "momentum", "adam"] = "average"
    learning_rate: Positive | None = None  # 1, or 0.01 for Adam.
    momentum: Decay = 0.9
    second_momentum: Decay = 0.99
    epsilon: Positive = 1e-3


class Rules(Frozen, frozen=True, kw_only=True):
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    members: Annotated[int, Meta(ge=2, le=limits.MAX_MEMBERS)] = 3
    threshold: Annotated[int, Meta(ge=2, le=limits.MAX_MEMBERS)] = 2
    min_clients: Annotated[int, Meta(ge=FEWEST_CLIENTS)] | None = None  # A majority.
    field: Literal["standard", "compact"] = "standard"
    range: Positive | None = None  # The largest change to one weight in one round.
    weighting: Literal["equal", "samples"] = "equal"
    proximal_mu: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    server: ServerStep = ServerStep()
    third_member_score: Annotated[int, Meta(ge=1, le=9)] = 4
    sensitivity: Annotated[float, Meta(gt=0, le=100)] = 1.0
    max_skips: Rounds = 30
    patience: Rounds | None = None  # Stop after this many rounds without a better score.
    cohort_size: Annotated[int, Meta(ge=SMALLEST_COHORT)] | None = None
    cohort_tolerance: Annotated[float, Meta(ge=0, le=1e12)] = 0.005
    # How a Fabric ledger checks S = Z − R. The embedded ledger records digests alone.
    aggregation: Aggregation = "chain"

    def __post_init__(self) -> None:
        if self.threshold > self.members:
            raise ValueError(f"threshold ({self.threshold}) exceeds members ({self.members})")
        if self.field == "compact" and self.range is None:
            raise ValueError("the compact field needs a range: the largest change to one weight")

    def quorum(self, enrolled: int) -> int:
        """The fewest clients that a seal may cover."""
        return self.min_clients or max(FEWEST_CLIENTS, enrolled // 2 + 1)
