"""A wave's challenge, from nonces that the members commit to before any upload exists."""

from collections.abc import Mapping
from dataclasses import dataclass

from blake3 import blake3

from dppfl.protocol.secure_sum.shares import derive
from dppfl.schemas.wire.envelope import pack


@dataclass(frozen=True)
class NonceScope:
    federation: bytes
    round: int
    wave: int

    def nonce(self, round_key: bytes) -> bytes:
        """From the private key, so that a restart gives the same one."""
        return derive(round_key, "dppfl nonce 1", self.federation, self.round, self.wave)

    def nonce_hash(self, member: str, nonce: bytes) -> bytes:
        return self._hash("dppfl nonce hash 1", member, nonce)

    def challenge(self, fix: bytes, nonces: Mapping[str, bytes]) -> bytes:
        return self._hash("dppfl challenge 1", fix, sorted(nonces.items()))

    def _hash(self, purpose: str, *rest: object) -> bytes:
        return blake3(pack((purpose, self.federation, self.round, self.wave, *rest))).digest()
