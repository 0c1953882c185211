"""The wire format: a versioned msgpack envelope around a body and its Ed25519 signature."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

import msgpack
import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dppfl.schemas import formats, limits
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.events import Payload
from dppfl.schemas.wire.primitives import Count, Digest, Frozen, Name
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require

LAST_WAVE = 2
_SIGNING_DOMAIN = b"dppfl event 1\0"

T = TypeVar("T")
P_co = TypeVar("P_co", bound=Payload, covariant=True)


class Body(Frozen, frozen=True):
    federation: Digest
    round: Count
    wave: Annotated[int, msgspec.Meta(ge=0, le=LAST_WAVE)]
    sender: Name
    sent_ms: Count  # The sender's own clock: for timelines, never for a ruling.
    payload: (
        events.Heartbeat | events.MemberKey | events.Announcement | events.Ready | events.Decline
        | events.Receipts | events.Upload | events.SumRequest | events.MaskSum | events.NewModel
        | events.NewMoments | events.Entry
        | events.Nonce | events.Proof | events.Vouchers | events.Links | events.RoundKey
        | decisions.Genesis | decisions.Open | decisions.Group | decisions.Regroup | decisions.Seal
        | decisions.Skip | decisions.Commit | decisions.Halt | decisions.Abandon | decisions.Amend
        | decisions.Retime | decisions.Stop | decisions.Enrol | decisions.Revoke
        | decisions.Fix | decisions.Challenge | decisions.Judge | decisions.Trace
        | decisions.Safeguard
    )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Event(Generic[P_co]):
    federation: bytes
    round: int
    wave: int
    sender: str
    sent_ms: int
    payload: P_co
    digest: bytes = field(repr=False)  # Of the body as received: the event's identity.
    signature: bytes = field(repr=False)
    raw: bytes = field(repr=False)

    def is_signed_by(self, public_key: bytes) -> bool:
        return signature_holds(public_key, self.signature, _SIGNING_DOMAIN + self.digest)


def signature_holds(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))
    return packed


def unpack(data: bytes, shape: type[T]) -> T:
    try:
        plain = msgpack.unpackb(
            data,
            max_array_len=limits.MAX_TENSORS,
            max_map_len=limits.MAX_TENSORS,
            max_str_len=4 * limits.MAX_METADATA_CHARACTERS,
            max_bin_len=limits.MAX_EVENT_BYTES,
            max_ext_len=0,
        )
        return msgspec.convert(plain, shape, builtin_types=(bytes,))
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise RefusedError(Refusal.MALFORMED, str(error)[:200]) from None


def parse(raw: bytes) -> Event[Any]:
    """Decode an event. Its signature is still unchecked."""
    require(len(raw) <= limits.MAX_EVENT_BYTES, Refusal.MALFORMED, "too large")
    version, body, signature = unpack(raw, tuple[int, bytes, bytes])
    require(version == formats.EVENT, Refusal.UNKNOWN_VERSION, f"event format {version}")
    # The signature covers the body alone, so the wrapping gets no freedom.
    require(_wrap(body, signature) == raw, Refusal.MALFORMED, "the envelope is not canonical")
    return _event(unpack(body, Body), blake3(body).digest(), signature, raw)


@dataclass(frozen=True)
class Signer:
    """One party's voice in one federation."""

    federation: bytes
    name: str
    key: Ed25519PrivateKey = field(repr=False)

    def sign(self, payload: Any, *, round: int, sent_ms: int, wave: int = 0) -> Event[Any]:
        body = Body(self.federation, round, wave, self.name, sent_ms, payload)
        packed = pack(body)
        unpack(packed, Body)  # Readers would drop what does not fit, and the round would wait.
        digest = blake3(packed).digest()
        signature = self.key.sign(_SIGNING_DOMAIN + digest)
        return _event(body, digest, signature, _wrap(packed, signature))


def _wrap(body: bytes, signature: bytes) -> bytes:
    wrapped: bytes = msgpack.packb((formats.EVENT, body, signature))
    return wrapped


def _event(body: Body, digest: bytes, signature: bytes, raw: bytes) -> Event[Any]:
    heading = (body.federation, body.round, body.wave, body.sender, body.sent_ms)
    return Event(*heading, body.payload, digest, signature, raw)
