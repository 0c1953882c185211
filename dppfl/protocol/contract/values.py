"""What the ledger stores: a few values, none of which grows with the rounds."""

from typing import Literal

from msgspec import UNSET, UnsetType

from dppfl.schemas.wire.decisions import NO_TERMS, Terms
from dppfl.schemas.wire.events import Sizes
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Frozen, Names, Role, TensorSpec, VectorRef
from dppfl.schemas.wire.reasons import DropReason, Ending, HaltReason, SkipReason
from dppfl.schemas.wire.rules import Deadlines, Rules

UNPROTECTED = 0  # In place of an account's order: the client trains without differential privacy.


class Charter(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """What the genesis fixes for good."""

    format: int
    federation: bytes
    authority: bytes
    rules: Rules
    members: Names
    tensors: tuple[TensorSpec, ...]
    frozen: bytes | None
    metadata: str
    terms: Terms = NO_TERMS


class Party(Frozen, frozen=True):
    role: Role
    public_key: bytes
    index: int  # Among the parties of its role, in order of enrolment.
    first_round: int
    revoked: bool = False


class Roster(Frozen, frozen=True):
    parties: dict[str, Party]
    cohorts: tuple[Names, ...]
    # These three are kept only with a `crowd` above 1.
    counts: dict[str, int] = {}  # Of each client's samples, as fixed at its first seal.
    capped: Names = ()  # Whose counts the cap had cut by then.
    exposed: Names = ()  # Those whom an order has singled out.

    @property
    def unrevoked_clients(self) -> Names:
        """With those that start in the next round."""
        parties = self.parties.items()
        return tuple(name for name, p in parties if p.role is Role.CLIENT and not p.revoked)


class Standing(Frozen, frozen=True, kw_only=True):
    """What carries over from round to round."""

    rounds: int
    deadlines: Deadlines
    model: VectorRef
    moments: VectorRef | None = None
    committed: int = 0
    orders: int = 0
    ending: Ending | None = None
    skips_in_a_row: int = 0
    failures_in_a_row: int = 0
    best_score: float | None = None
    rounds_since_best: int = 0
    reputations: dict[str, str] = {}
    strikes: dict[str, int] = {}
    benched_through: dict[str, int] = {}
    privacy_spent: dict[str, tuple[float, float]] = {}
    outlier_ratio: float | None = None
    proofs_on: bool = False
    blockers: dict[str, int] = {}  # The rounds that each has blocked since the last commit.
    # Unset, and so not stored, unless the genesis's terms call for them.
    best_model: VectorRef | UnsetType = UNSET
    privacy_orders: dict[str, int] | UnsetType = UNSET  # Of each account, or UNPROTECTED.

    @property
    def result(self) -> VectorRef:
        """The model that the run gives its users if it ends now."""
        return self.best_model or self.model

    @property
    def result_is_best(self) -> bool:
        """Until a round has a score, the last model stands in for the best."""
        return bool(self.best_model) and self.best_score is not None

    @property
    def carried(self) -> tuple[VectorRef, ...]:
        """The vectors of earlier rounds that the current one starts from."""
        return (self.model, self.moments) if self.moments else (self.model,)

    @property
    def kept(self) -> tuple[VectorRef, ...]:
        """The vectors of earlier rounds that must outlast them."""
        return (*self.carried, self.result)


class Entrant(Frozen, frozen=True):
    announcement: bytes
    commitment: bytes
    round_key: bytes
    accuracy: float | None
    willingness: dict[str, int]
    weight: float
    count: int = 0  # Of its samples, if a seal is to fix it.
    # For each part of the model, if lengths are announced.
    sizes: Sizes = ()
    shortening: tuple[float, ...] = ()
    bounds: tuple[int, ...] = ()


class Fit(Frozen, frozen=True):
    """What the announced sizes have made of a round."""

    field_bits: int
    scales: tuple[int, ...]
    long: dict[str, float]  # Lengths far over the median, in medians.
    shortened: Names


class Proving(Frozen, frozen=True):
    """The current wave's proofs."""

    fix: bytes
    groups: tuple[Names, ...]  # Those whose uploads are whole.
    uploads: dict[str, VectorRef]
    members: Names  # Those whose nonces are due.
    challenge: bytes = b""
    barred: tuple[Names, ...] = ()

    @property
    def barred_clients(self) -> Names:
        return tuple(name for group in self.barred for name in group)


class Wait(Frozen, frozen=True):
    """Clients of one cohort that sat out, and the others that they sat out for."""

    clients: Names
    awaited: Names


class Round(Frozen, frozen=True, kw_only=True):
    number: int
    stage: Stage = Stage.OPENING
    wave: int = 0
    enrolled: int = 0
    member_keys: dict[str, bytes] = {}
    members: Names = ()  # Those still in after escrow.
    entrants: dict[str, Entrant] = {}
    capped: Names = ()
    waves: tuple[tuple[Names, ...], ...] = ()  # Each wave's groups.
    complete: tuple[Names, ...] = ()
    uploads: dict[str, VectorRef] = {}
    dropped: dict[str, DropReason] = {}
    seal: bytes | None = None
    halt: HaltReason | None = None
    fit: Fit | None = None
    proves: bool = False
    nonce_hashes: dict[str, tuple[bytes, ...]] = {}
    proving: Proving | None = None


class RoundRecord(Frozen, frozen=True, kw_only=True):
    """A closed round, for people to read. The contract never reads one."""

    number: int
    outcome: Literal["committed", "skipped", "abandoned"]
    skip_reason: SkipReason | None = None
    counted: Names = ()
    dropped: dict[str, DropReason]
    waves: tuple[tuple[Names, ...], ...]
    capped: Names
    lost_members: Names = ()
    recovered_sums: int = 0  # Mask sums that a holder published in another's place.
    unconfirmed_sums: int = 0
    sums: tuple[bytes, ...] = ()
    model: bytes
    score: float | None = None
    test_score: float | None = None
    failure: HaltReason | None = None  # Of a seal that the ledger abandoned by itself.
    fit: Fit | None = None
    proved: bool = False
    waits: tuple[Wait, ...] = ()
