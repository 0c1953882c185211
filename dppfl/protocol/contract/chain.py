"""The ledger as a reader knows it: a hash chain of decisions, replayed through the contract."""

from dataclasses import dataclass

from blake3 import blake3

from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract.state import State, written
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.wire.primitives import DIGEST_BYTES

NO_HEAD = bytes(DIGEST_BYTES)


def link(previous: bytes, height: int, decision: bytes) -> bytes:
    """The chain's head once `decision` is recorded at `height`."""
    return blake3(b"dppfl chain 1\0" + previous + height.to_bytes(8, "big") + decision).digest()


@dataclass(frozen=True)
class Chain:
    height: int  # How many decisions it holds.
    head: bytes
    state: State

    @classmethod
    def begin(cls, genesis: bytes) -> "Chain":
        state = written(None, contract.apply(None, genesis, Verifier()))
        return cls(1, link(NO_HEAD, 0, genesis), state)

    def extended(self, decision: bytes, verifier: Verifier) -> "Chain":
        head = link(self.head, self.height, decision)
        if (state := verifier.reached.get(head)) is None:
            state = written(self.state, contract.apply(self.state, decision, verifier))
        return Chain(self.height + 1, head, state)
