"""The payloads that agents exchange, other than decisions."""

from typing import Annotated, ClassVar

from msgspec import UNSET, Meta, UnsetType

from dppfl.schemas import limits
from dppfl.schemas.wire.primitives import (
    Count,
    Digest,
    Frozen,
    Name,
    PublicKey,
    Role,
    Signed,
    VectorRef,
)
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.topics import Topic

Willingness = Annotated[
    dict[Name, Annotated[int, Meta(ge=0, le=2)]], Meta(max_length=limits.MAX_WILLINGNESS_ENTRIES)
]
Epsilon = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PrivacySpent = tuple[Epsilon, Fraction]
RenyiOrder = Annotated[int, Meta(ge=2, le=2**20)]
Secret = Annotated[bytes, Meta(min_length=32, max_length=32)]

LEAST_EXPONENT, GREATEST_EXPONENT = -200, 520
Exponent = Annotated[int, Meta(ge=LEAST_EXPONENT, le=GREATEST_EXPONENT)]


class Size(Frozen, frozen=True, array_like=True):
    """How far a client has moved one part of the model, in exponents."""

    length: Annotated[int, Meta(ge=2 * LEAST_EXPONENT, le=2 * GREATEST_EXPONENT)]  # Of √2.
    peak: Exponent  # Of 2: the largest change to one value.
    step: Exponent  # Of 2: the coarsest rounding that the change can bear.


Sizes = tuple[Size | None, ...]  # For each part of the model. None: it has not changed.


class Payload(Frozen, frozen=True):
    """Each kind writes out its `tag`, which is on the wire and must outlast any renaming."""

    topic: ClassVar[Topic]
    roles: ClassVar[tuple[Role, ...]]  # Who may sign it.


class Heartbeat(Payload, tag="Heartbeat", frozen=True):
    topic, roles = Topic.HEARTBEAT, (Role.CLIENT, Role.MEMBER)


class MemberKey(Payload, tag="MemberKey", frozen=True, omit_defaults=True):
    topic, roles = Topic.OPEN, (Role.MEMBER,)

    round_key: PublicKey
    nonce_hashes: tuple[Digest, ...] = ()  # One for each wave, if the rules allow proofs.


class Announcement(Payload, tag="Announcement", frozen=True, omit_defaults=True):
    """The part of `Ready` that the group decision carries. Its digest names the attempt."""

    topic, roles = Topic.READY, (Role.CLIENT,)

    model: Digest
    commitment: Digest
    round_key: PublicKey
    accuracy: Fraction | None
    willingness: Willingness
    samples: Annotated[int, Meta(ge=1, le=limits.MAX_SAMPLES)]
    privacy_spent: PrivacySpent | None = None
    privacy_order: RenyiOrder | UnsetType = UNSET
    sizes: Sizes = ()


class Ready(Payload, tag="Ready", frozen=True):
    topic, roles = Topic.READY, (Role.CLIENT,)

    announcement: Signed
    seed_hashes: tuple[Digest, ...]  # One for each holder set.
    envelopes: dict[Name, bytes]  # Each member's seeds, encrypted to its round key.


class Decline(Payload, tag="Decline", frozen=True):
    topic, roles = Topic.READY, (Role.CLIENT,)

    reason: DropReason


class Receipts(Payload, tag="Receipts", frozen=True):
    topic, roles = Topic.ESCROW, (Role.MEMBER,)

    acknowledged: tuple[Digest, ...]  # Announcements whose seeds the member holds.
    complaints: dict[Name, DropReason]


class Upload(Payload, tag="Upload", frozen=True):
    topic, roles = Topic.UPLOAD, (Role.CLIENT,)

    announcement: Digest
    vector: VectorRef


class Nonce(Payload, tag="Nonce", frozen=True):
    topic, roles = Topic.PROOF, (Role.MEMBER,)

    value: Secret


class Proof(Payload, tag="Proof", frozen=True):
    """That each part of a client's update is no longer than its bound."""

    topic, roles = Topic.PROOF, (Role.CLIENT,)

    parts: tuple[bytes, ...]


class Vouchers(Payload, tag="Vouchers", frozen=True):
    topic, roles = Topic.PROOF, (Role.MEMBER,)

    # A proof's digest, with a voucher for each holder set that the member is in.
    given: tuple[tuple[Digest, tuple[bytes, ...]], ...]


class Links(Payload, tag="Links", frozen=True):
    """What ties the proofs to the uploads, under one holder set."""

    topic, roles = Topic.PROOF, (Role.MEMBER,)

    holder_set: Count
    tracing: bool  # One link for each barred client, and not for each group.
    links: tuple[bytes, ...]


class RoundKey(Payload, tag="RoundKey", frozen=True):
    """A barred client's private round key. It opens its shares, and never its mask."""

    topic, roles = Topic.PROOF, (Role.CLIENT,)

    key: Secret


class SumRequest(Payload, tag="SumRequest", frozen=True):
    """Asks a holder to stand in for one that timed out."""

    topic, roles = Topic.SEAL, (Role.COMMITTER,)

    member: Name
    pool: Count
    holder_set: Count
    publish: bool


class MaskSum(Payload, tag="MaskSum", frozen=True):
    """One holder set's streams, summed over one pool of sealed clients."""

    topic, roles = Topic.RECOVER, (Role.MEMBER,)

    seal: Digest
    pool: Count
    holder_set: Count
    vector: VectorRef
    published: bool  # False when the holder only vouches for the digests.

    @property
    def piece(self) -> tuple[int, int]:
        return self.pool, self.holder_set


class NewModel(Payload, tag="NewModel", frozen=True):
    topic, roles = Topic.COMMIT, (Role.COMMITTER,)

    vector: VectorRef


class NewMoments(Payload, tag="NewMoments", frozen=True):
    """The server optimiser's state. It stays off the topic that clients read."""

    topic, roles = Topic.RECOVER, (Role.COMMITTER,)

    vector: VectorRef


class Entry(Payload, tag="Entry", frozen=True):
    """A link of the ledger's chain. Each one is also a signed checkpoint."""

    topic, roles = Topic.LEDGER, (Role.COMMITTER,)

    height: Count
    previous: Digest
    decision: Signed


def vector_sent_with(payload: Payload) -> VectorRef | None:
    """The vector whose chunks follow this payload on its topic."""
    match payload:
        case Upload() | NewModel() | NewMoments() | MaskSum(published=True):
            return payload.vector
    return None
