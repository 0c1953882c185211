"""The small types that events, decisions and the ledger's state are made of."""

import math
from enum import StrEnum
from typing import Annotated, Literal

from blake3 import blake3
from msgspec import Meta, Struct

from dppfl.schemas import limits

DIGEST_BYTES = 32
OPERATOR = "operator"  # The name under which the federation's CA key signs decisions.

Name = Annotated[str, Meta(pattern=limits.NAME_PATTERN)]
Digest = Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
PublicKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
Count = Annotated[int, Meta(ge=0, lt=2**53)]
Score = Annotated[float, Meta(ge=-1e300, le=1e300)]
Signed = bytes  # A whole event, as its author signed it.
Names = tuple[str, ...]
Groups = tuple[tuple[Name, ...], ...]

Dtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
    "float16", "bfloat16", "float32", "float64",
]  # fmt: skip


class Frozen(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every stored or transmitted structure."""


class Role(StrEnum):
    OPERATOR = "operator"
    COORDINATOR = "coordinator"
    COMMITTER = "committer"
    MEMBER = "member"
    CLIENT = "client"


def chunk_count(size: int) -> int:
    return -(-size // limits.CHUNK_BYTES)


class VectorRef(Frozen, frozen=True):
    """Names a vector by the digest of each of its chunks, so that any one can be checked alone."""

    round: Count
    owner: Name
    size: Annotated[int, Meta(ge=1, le=16 * limits.MAX_PARAMETERS)]
    chunk_digests: bytes

    def __post_init__(self) -> None:
        if len(self.chunk_digests) != DIGEST_BYTES * self.chunks:
            raise ValueError("a vector needs one digest for each chunk")

    @property
    def chunks(self) -> int:
        return chunk_count(self.size)

    @property
    def digest(self) -> bytes:
        """A digest of the content alone."""
        return blake3(self.chunk_digests).digest()

    def chunk_digest(self, index: int) -> bytes:
        return self.chunk_digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]

    def chunk_size(self, index: int) -> int:
        return min(limits.CHUNK_BYTES, self.size - index * limits.CHUNK_BYTES)


class TensorSpec(Frozen, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=1024)]
    dtype: Dtype
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    buffer: bool = False  # Plainly averaged, whatever the server optimiser.

    @property
    def length(self) -> int:
        return math.prod(self.shape)
