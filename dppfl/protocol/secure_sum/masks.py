"""Masks under replicated threshold sharing: one seed for each holder set.

A holder set is any h − τ + 1 of the h members. So any τ members meet every set, and any τ − 1
miss one. A client's mask is the sum of all its seeds' streams.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from dppfl.protocol.secure_sum.shares import SEED_BYTES, derive
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.reasons import DropReason

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@dataclass(frozen=True)
class Committee:
    members: tuple[str, ...]
    threshold: int

    @cached_property
    def holder_sets(self) -> list[tuple[str, ...]]:
        """Each set in the order of its holders' turns, which is chosen to spread the work."""
        size = len(self.members) - self.threshold + 1
        published, worked = dict.fromkeys(self.members, 0), dict.fromkeys(self.members, 0)
        ordered = []
        for holders in itertools.combinations(self.members, size):
            first = min(reversed(holders), key=lambda name: (published[name], -worked[name]))
            turns = (first, *sorted(set(holders) - {first}, key=lambda name: (worked[name], name)))
            published[first] += 1
            for name in turns[:2]:
                worked[name] += 1
            ordered.append(turns)
        return ordered

    def held_by(self, member: str) -> list[int]:
        return [index for index, holders in enumerate(self.holder_sets) if member in holders]

    def turns(self, holder_set: int, present: Collection[str]) -> list[str]:
        """The first publishes the set's sum, the second vouches for it, the rest stand by."""
        return [name for name in self.holder_sets[holder_set] if name in present]


class BadEscrowError(Exception):
    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class MaskScope:
    """What one client's seeds are bound to in one round."""

    federation: bytes
    round: int
    client: str

    def seed_hash(self, holder_set: int, seed: bytes) -> bytes:
        return blake3(pack(self._bound("dppfl seed 1", holder_set, seed))).digest()

    def commitment(self, seed_hashes: Sequence[bytes]) -> bytes:
        return blake3(pack(self._bound("dppfl commitment 1", *seed_hashes))).digest()

    def stream_seed(self, holder_set: int, seed: bytes) -> bytes:
        return derive(seed, *self._bound("dppfl mask 1", holder_set))

    def envelopes(
        self, committee: Committee, seeds: Sequence[bytes], member_keys: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        return {
            member: _SUITE.encrypt(
                b"".join(seeds[index] for index in committee.held_by(member)),
                X25519PublicKey.from_public_bytes(key),
                info=self._envelope_info(member),
            )
            for member, key in member_keys.items()
        }

    def open_envelope(
        self,
        committee: Committee,
        member: str,
        round_key: X25519PrivateKey,
        envelope: bytes,
        seed_hashes: Sequence[bytes],
    ) -> dict[int, bytes]:
        """A member's seeds by holder set, each checked against its announced hash."""
        held = committee.held_by(member)
        try:
            plain = _SUITE.decrypt(envelope, round_key, info=self._envelope_info(member))
        except (InvalidTag, ValueError):
            raise BadEscrowError(DropReason.BAD_ENVELOPE) from None
        if len(plain) != SEED_BYTES * len(held):
            raise BadEscrowError(DropReason.BAD_ENVELOPE)
        seeds = {
            index: plain[k * SEED_BYTES : (k + 1) * SEED_BYTES] for k, index in enumerate(held)
        }
        if len(seed_hashes) != len(committee.holder_sets) or any(
            self.seed_hash(index, seed) != seed_hashes[index] for index, seed in seeds.items()
        ):
            raise BadEscrowError(DropReason.BAD_COMMITMENT)
        return seeds

    def _envelope_info(self, member: str) -> bytes:
        return pack(self._bound("dppfl envelope 1", member))

    def _bound(self, purpose: str, *rest: object) -> tuple[object, ...]:
        return (purpose, self.federation, self.round, self.client, *rest)
