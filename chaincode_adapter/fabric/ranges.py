"""How much of a round's aggregation goes on the chain, and in how many transactions.

The chaincode works this out from the sealed sizes, so a committer cannot choose to do less.
"""

from collections.abc import Sequence

from dppfl.schemas.wire.primitives import Frozen, VectorRef
from dppfl.schemas.wire.rules import Aggregation

MIB = 2**20
RANGE_BYTES = 32 * MIB
STORED_RANGE_BYTES = 8 * MIB  # These enter a block, and many networks cap a block at 10 MB.
MAX_RANGE_BYTES = 80 * MIB  # Fabric's messages end at 100 MiB.
MAX_CHECKED_BYTES = 2048 * MIB
MAX_STORED_BYTES = 64 * MIB

Range = tuple[int, int]  # The first chunk, and the one after the last.


class Plan(Frozen, frozen=True, tag="Plan"):
    asked: Aggregation
    aggregation: Aggregation  # Less than was asked, if the round is too large.
    vectors: tuple[VectorRef, ...] = ()
    last: Range = (0, 0)  # It travels with the commit itself.
    earlier: tuple[Range, ...] = ()  # Each needs a transaction of its own before the commit.


def plan_for(asked: Aggregation, vectors: Sequence[VectorRef]) -> Plan:
    """The plan for a round's uploads and mask sums, which all have the same size."""
    total = len(vectors) * vectors[0].size
    narrowest = len(vectors) * vectors[0].chunk_size(0)
    if asked == "digests" or total > MAX_CHECKED_BYTES or narrowest > MAX_RANGE_BYTES:
        return Plan(asked, "digests")
    stored = asked == "chain+store" and total <= MAX_STORED_BYTES
    budget, chunks = STORED_RANGE_BYTES if stored else RANGE_BYTES, vectors[0].chunks
    width = chunks if total <= budget else max(1, budget // narrowest)
    *earlier, last = ((first, min(first + width, chunks)) for first in range(0, chunks, width))
    return Plan(asked, "chain+store" if stored else "chain", tuple(vectors), last, tuple(earlier))
