"""The payloads that become ledger transactions. Agents act on one only once it is recorded."""

from typing import Annotated

from msgspec import Meta

from dppfl.schemas import limits
from dppfl.schemas.scores import UNNAMED
from dppfl.schemas.wire.events import Payload
from dppfl.schemas.wire.primitives import (
    Count,
    Digest,
    Frozen,
    Groups,
    Name,
    Role,
    Score,
    Signed,
    TensorSpec,
    VectorRef,
)
from dppfl.schemas.wire.reasons import DropReason, HaltReason, SkipReason
from dppfl.schemas.wire.rules import Deadlines, OutlierRatio, Rounds, Rules
from dppfl.schemas.wire.topics import Topic

Dropped = dict[Name, DropReason]


class Decision(Payload, frozen=True):
    pass


class Terms(Frozen, frozen=True, kw_only=True, omit_defaults=True):
    """What the founding settles beside the users' rules. A genesis that lacks one has it off."""

    score_name: Annotated[
        str, Meta(pattern=limits.PRINTABLE_PATTERN, max_length=limits.MAX_SCORE_NAME_CHARACTERS)
    ] = UNNAMED
    task_seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # For a task without its own.
    keeps_best: bool = False  # The result is the model with the best score, not the last.
    records_accounts: bool = False  # Private clients announce their accounts' Rényi orders.
    one_stream_a_pair: bool = False  # Two mates share one stream, and not one each way.


NO_TERMS = Terms()


class Genesis(Decision, tag="Genesis", frozen=True, kw_only=True, omit_defaults=True):
    topic, roles = Topic.OPERATOR, (Role.OPERATOR,)

    authority: bytes  # The CA's certificate. All certificates are in DER.
    certificates: tuple[bytes, ...]
    cohorts: Groups
    rules: Rules
    rounds: Rounds
    deadlines: Deadlines
    tensors: Annotated[tuple[TensorSpec, ...], Meta(min_length=1, max_length=limits.MAX_TENSORS)]
    model: VectorRef
    frozen: Digest | None  # Of the tensors that never train.
    metadata: Annotated[str, Meta(max_length=limits.MAX_METADATA_CHARACTERS)]
    terms: Terms = NO_TERMS


class Open(Decision, tag="Open", frozen=True):
    topic, roles = Topic.OPEN, (Role.COORDINATOR,)

    model: Digest
    member_keys: tuple[Signed, ...]


class Group(Decision, tag="Group", frozen=True, kw_only=True, omit_defaults=True):
    """Wave 0: it fixes the round's members, commitments and weights."""

    topic, roles = Topic.GROUP, (Role.COORDINATOR,)

    members: tuple[Name, ...]
    announcements: tuple[Signed, ...]
    receipts: tuple[Signed, ...]
    groups: Groups
    dropped: Dropped
    bystanders: tuple[Signed, ...] = ()  # With lengths: the announcements that are not grouped.


class Fix(Decision, tag="Fix", frozen=True, kw_only=True):
    """In a round with proofs: fixes the wave's uploads, before any nonce is known."""

    topic, roles = Topic.SEAL, (Role.COORDINATOR,)

    uploads: tuple[Signed, ...]  # Of the complete groups. No later decision repeats them.
    dropped: Dropped
    members: tuple[Name, ...]  # Those that are to reveal their nonces.


class Challenge(Decision, tag="Challenge", frozen=True):
    """Strikes the listed members whose nonces it lacks."""

    topic, roles = Topic.SEAL, (Role.COORDINATOR,)

    nonces: tuple[Signed, ...]


class Findings(Decision, frozen=True, kw_only=True):
    """What follows from the evidence. Committer and audit work it out again; clients need not."""

    topic, roles = Topic.SEAL, (Role.COORDINATOR,)

    evidence: tuple[Digest, ...]  # Of events on the proof topic.
    dropped: Dropped


class Judge(Findings, tag="Judge", frozen=True, kw_only=True):
    barred: Groups  # Their proofs hold, but do not fit their uploads.


class Trace(Findings, tag="Trace", frozen=True, kw_only=True):
    """Says of each barred client whether it was at fault."""


class Regroup(Decision, tag="Regroup", frozen=True, kw_only=True):
    """Keeps the last wave's complete groups, and regroups the live members of the others."""

    topic, roles = Topic.GROUP, (Role.COORDINATOR,)

    uploads: tuple[Signed, ...]
    dropped: Dropped
    groups: Groups


class Seal(Decision, tag="Seal", frozen=True, kw_only=True):
    topic, roles = Topic.SEAL, (Role.COORDINATOR,)

    uploads: tuple[Signed, ...]  # Of the last wave. Earlier waves' are on the ledger already.
    dropped: Dropped
    groups: Groups  # The complete groups of all waves.


class Skip(Decision, tag="Skip", frozen=True, omit_defaults=True):
    topic, roles = Topic.SEAL, (Role.COORDINATOR,)

    reason: SkipReason
    dropped: Dropped
    bystanders: tuple[Signed, ...] = ()  # The same, if the round has no `Group`.


class Gate(Frozen, frozen=True):
    """The hold-out scores from which the cohorts' verdicts follow. None: it could not be scored."""

    baseline: Score  # Of the old model.
    alone: tuple[Score | None, ...]  # For each pool, of the model that its sum alone gives.
    joined: tuple[Score | None, ...]  # And of its mean with the pools admitted before it.
    sizes: tuple[Annotated[float, Meta(ge=0, le=1e300)], ...]  # Its mean update's length.


class Commit(Decision, tag="Commit", frozen=True, kw_only=True):
    topic, roles = Topic.COMMIT, (Role.COMMITTER,)

    seal: Digest
    mask_sums: tuple[Signed, ...]
    sums: tuple[VectorRef, ...]  # S = Z − R for each pool. Named, but never sent.
    gate: Gate | None
    model: VectorRef
    moments: VectorRef | None
    reputations: dict[Name, str]
    score: Score | None
    test_score: Score | None


class Halt(Decision, tag="Halt", frozen=True):
    topic, roles = Topic.COMMIT, (Role.COMMITTER,)

    reason: HaltReason
    mask_sums: tuple[Signed, ...]


class Order(Decision, frozen=True):
    """An operator's decision. Orders belong to no round, so a number keeps them from replay."""

    topic, roles = Topic.OPERATOR, (Role.OPERATOR,)

    sequence: Count


class Abandon(Order, tag="Abandon", frozen=True):
    seal: Digest


class Amend(Order, tag="Amend", frozen=True):
    """Sets the rounds and deadlines anew, lifts any ending, and restarts the count of patience."""

    rounds: Rounds
    deadlines: Deadlines


class Retime(Order, tag="Retime", frozen=True):
    """Sets the deadlines, and nothing else."""

    deadlines: Deadlines


class Stop(Order, tag="Stop", frozen=True):
    """Ends the run with the round under way. A run that has ended stays as it is."""


class Safeguard(Order, tag="Safeguard", frozen=True):
    """Sets the outlier ratio, if it gives one, and may turn proofs on for the rest of the run."""

    outlier_ratio: OutlierRatio | None
    proofs: bool


class Enrol(Order, tag="Enrol", frozen=True, omit_defaults=True):
    """Adds clients from the next round on, as a new cohort."""

    certificates: Annotated[tuple[bytes, ...], Meta(min_length=1)]
    alone: bool = False  # Even if they are too few to hide among each other.


class Revoke(Order, tag="Revoke", frozen=True, omit_defaults=True):
    client: Name
    others: tuple[Name, ...] = ()
    alone: bool = False  # Even if that exposes the leavers, or those whom they leave behind.

    @property
    def clients(self) -> tuple[str, ...]:
        return (self.client, *self.others)
