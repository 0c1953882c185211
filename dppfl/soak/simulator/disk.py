"""A simulated process's disk. A crash may cost it whatever was not synced."""

from dppfl.protocol.secure_sum.vectors import Bytes, CorruptVectorError, MemoryVectors
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.soak.simulator.clock import Clock


class CachedVectors(MemoryVectors):
    def __init__(self) -> None:
        super().__init__()
        self.corrupt: set[VectorRef] = set()

    def has(self, ref: VectorRef) -> bool:
        return ref in self.corrupt or super().has(ref)

    def read(self, ref: VectorRef, index: int) -> Bytes:
        if ref in self.corrupt:
            raise CorruptVectorError(ref)
        return super().read(ref, index)

    def mark_verified(self, ref: VectorRef) -> None:
        return

    def mark_corrupt(self, ref: VectorRef) -> None:
        self.corrupt.add(ref)

    def delete_before(self, round: int, keep: tuple[VectorRef, ...]) -> None:
        self.held = {ref: v for ref, v in self.held.items() if ref.round >= round or ref in keep}
        self.corrupt = {ref for ref in self.corrupt if ref.round >= round}


class Disk:
    def __init__(self, clock: Clock) -> None:
        self.memory = b""  # Synced. Neither bookmarks nor vectors are.
        self.bookmark = self._older_bookmark = b""
        self.vectors = CachedVectors()
        self._clock = clock

    def save_bookmark(self, data: bytes) -> None:
        self._older_bookmark, self.bookmark = self.bookmark, data

    def crash(self) -> None:
        self.vectors.corrupt.clear()
        if self._clock.chance(0.5):
            self.vectors.held.clear()
        if self._clock.chance(0.2):
            torn = self.bookmark[: self._clock.dice.randint(0, len(self.bookmark))]
            self.bookmark = self._clock.dice.choice((torn, self._older_bookmark))
