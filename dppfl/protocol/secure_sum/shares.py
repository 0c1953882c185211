"""Additive shares within a group, expanded from seeds that two mates derive without talking."""

from collections.abc import Mapping
from dataclasses import dataclass

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dppfl.schemas.wire.envelope import pack

SEED_BYTES = 32

_CURVE_PRIME = 2**255 - 19
# The points of order 1, 2, 4 and 8. An exchange with one gives zero, whatever the secret.
_SMALL_ORDER = frozenset(
    {
        0,
        1,
        _CURVE_PRIME - 1,
        325606250916557431795983626356110631294008115727848805560023387167927233504,
        39382357235489614581723060781553021112529911719440698176882885853963445705823,
    }
)


def is_usable_round_key(key: bytes) -> bool:
    return int.from_bytes(key, "little") % 2**255 % _CURVE_PRIME not in _SMALL_ORDER


def derive(secret: bytes, *context: object) -> bytes:
    return HKDF(hashes.SHA256(), SEED_BYTES, salt=None, info=pack(context)).derive(secret)


@dataclass(frozen=True)
class Wave:
    """What every share of one wave is bound to."""

    federation: bytes
    round: int
    wave: int
    model: bytes
    # The difference of two streams is as uniform as one, so a pair needs only one.
    one_stream_a_pair: bool = False

    def share_seeds(
        self, client: str, secrets: Mapping[str, bytes]
    ) -> tuple[list[bytes], list[bytes]]:
        """The seeds of the shares that it receives and gives, from its secret with each mate."""
        received, given = [], []
        for mate, secret in secrets.items():
            if mate < client or not self.one_stream_a_pair:
                received.append(self.share_seed(secret, mate, client))
            if client < mate or not self.one_stream_a_pair:
                given.append(self.share_seed(secret, client, mate))
        return received, given

    def share_seed(self, secret: bytes, sender: str, recipient: str) -> bytes:
        # With one seed for both directions the two shares would cancel and hide nothing.
        binding = (self.federation, self.round, self.wave, self.model, sender, recipient)
        return derive(secret, "dppfl share 1", *binding)


def shared_secret(round_key: X25519PrivateKey, mate_key: bytes) -> bytes:
    return round_key.exchange(X25519PublicKey.from_public_bytes(mate_key))
