"""The settings that all parties must share, which is why they stand on the ledger."""

import math
from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from dppfl.schemas import limits
from dppfl.schemas.wire.primitives import Frozen

FEWEST_CLIENTS = 3
SMALLEST_COHORT = 4
HEARTBEATS_PER_SILENCE = 4
USUAL_CROWD = 3  # Below it, a liar could read its mate's update from a failed seal and the retry.
CLIENTS_FOR_THE_USUAL_CROWD = 9
# It catches accidents only: an honest site with 50 times the data can reach 23 medians.
USUAL_OUTLIER_RATIO = 1000.0

Aggregation = Literal["chain", "chain+store", "digests"]
Seconds = Annotated[float, Meta(gt=0, le=365 * 86400)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
OutlierRatio = Annotated[float, Meta(ge=2)]  # Infinity turns the rule off.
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
    """On the ledger, a rule that is None is off. In settings it is left to `as_founded`."""

    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    members: Annotated[int, Meta(ge=2, le=limits.MAX_MEMBERS)] = 3
    threshold: Annotated[int, Meta(ge=2, le=limits.MAX_MEMBERS)] = 2
    min_clients: Annotated[int, Meta(ge=FEWEST_CLIENTS)] | None = None  # See `quorum`.
    crowd: Annotated[int, Meta(ge=1, le=limits.MAX_CROWD)] | None = None
    outlier_ratio: OutlierRatio | None = None
    clip_ratio: Annotated[float, Meta(ge=1, le=1e12)] | None = None
    proofs: Literal["auto", "always", "never"] | None = None
    field: Literal["auto", "standard", "compact"] = "auto"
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

    def as_founded(self, clients: int) -> Self:
        """With the defaults of a new federation."""
        crowd = self.crowd or (USUAL_CROWD if clients >= CLIENTS_FOR_THE_USUAL_CROWD else 2)
        proofs = self.proofs or "auto"
        if proofs == "auto" and (self.clip_ratio or crowd < USUAL_CROWD):
            proofs = "always"
        ratio = self.outlier_ratio or USUAL_OUTLIER_RATIO
        return replace(self, crowd=crowd, proofs=proofs, outlier_ratio=ratio)

    @property
    def keeps_crowds(self) -> bool:
        return (self.crowd or 1) > 1

    @property
    def may_prove(self) -> bool:
        return self.proofs in ("auto", "always")

    @property
    def announces_lengths(self) -> bool:
        """Lengths are public, so they are announced only where a rule needs them."""
        limited = self.clip_ratio or math.isfinite(self.outlier_ratio or math.inf)
        return bool(self.field == "auto" or self.may_prove or limited)

    def quorum(self, enrolled: int) -> int:
        """The fewest clients that a seal may cover. Without crowds, only its size hides anyone."""
        usual = -(-enrolled // 10) if self.keeps_crowds else enrolled // 2 + 1
        return self.min_clients or max(FEWEST_CLIENTS, usual)
