"""How vector work reads, writes and spreads its chunks, whatever holds them."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppfl.schemas.limits import CHUNK_BYTES
from dppfl.schemas.wire.primitives import VectorRef, chunk_count

Bytes = NDArray[np.uint8]
# Calls a function once for each index below a count, in any order and on any threads.
ForEach = Callable[[Callable[[int], None], int], None]


def in_order(work: Callable[[int], None], count: int) -> None:
    for index in range(count):
        work(index)


class VectorError(Exception):
    def __init__(self, ref: VectorRef, problem: str) -> None:
        super().__init__(f"the vector of {ref.owner} in round {ref.round} {problem}")
        self.ref = ref


class MissingVectorError(VectorError):
    def __init__(self, ref: VectorRef) -> None:
        super().__init__(ref, "is missing")


class CorruptVectorError(VectorError):
    def __init__(self, ref: VectorRef) -> None:
        super().__init__(ref, "does not match its signed digests")


class VectorSource(Protocol):
    def has(self, ref: VectorRef) -> bool: ...

    def read(self, ref: VectorRef, index: int) -> Bytes:
        """A chunk that matches its digest: read-only, and valid until this thread's next read."""


class VectorWriter:
    """Takes a vector's chunks in any order, from any thread. This base keeps only the digests."""

    def __init__(self, round: int, owner: str, size: int) -> None:
        self.round, self.owner, self.size = round, owner, size
        self.chunks = chunk_count(size)
        self._digests = [b""] * self.chunks

    def write(self, index: int, chunk: NDArray[Any], digest: bytes | None = None) -> None:
        data = chunk.view(np.uint8)
        self._digests[index] = digest or digest_of(data)
        self._keep(index, data)

    def finish(self) -> VectorRef:
        return VectorRef(self.round, self.owner, self.size, b"".join(self._digests))

    def discard(self) -> None:
        pass

    def _keep(self, index: int, data: Bytes) -> None:
        pass


class VectorStore(VectorSource, Protocol):
    def create(self, round: int, owner: str, size: int) -> VectorWriter: ...


def digest_of(data: Bytes) -> bytes:
    return blake3(data.data).digest()


def check_chunk(ref: VectorRef, index: int, data: Bytes) -> Bytes:
    if len(data) != ref.chunk_size(index) or digest_of(data) != ref.chunk_digest(index):
        raise CorruptVectorError(ref)
    return data


def write_whole(writer: VectorWriter, data: NDArray[Any], each: ForEach = in_order) -> VectorRef:
    flat = data.reshape(-1).view(np.uint8)
    each(lambda index: writer.write(index, flat[chunk_span(index)]), writer.chunks)
    return writer.finish()


def read_whole(source: VectorSource, ref: VectorRef, each: ForEach = in_order) -> Bytes:
    data = np.empty(ref.size, np.uint8)
    each(lambda index: np.copyto(data[chunk_span(index)], source.read(ref, index)), ref.chunks)
    return data


def chunk_span(index: int) -> slice:
    return slice(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES)


class MemoryVectors:
    """A store for small vectors."""

    def __init__(self) -> None:
        self.held: dict[VectorRef, Bytes] = {}

    def has(self, ref: VectorRef) -> bool:
        return ref in self.held

    def read(self, ref: VectorRef, index: int) -> Bytes:
        if ref not in self.held:
            raise MissingVectorError(ref)
        return check_chunk(ref, index, self.held[ref][chunk_span(index)])

    def create(self, round: int, owner: str, size: int) -> VectorWriter:
        return _MemoryWriter(self, round, owner, size)


class _MemoryWriter(VectorWriter):
    def __init__(self, store: MemoryVectors, round: int, owner: str, size: int) -> None:
        super().__init__(round, owner, size)
        self._store, self._data = store, np.empty(size, np.uint8)

    def _keep(self, index: int, data: Bytes) -> None:
        self._data[chunk_span(index)] = data

    def finish(self) -> VectorRef:
        ref = super().finish()
        self._store.held[ref] = self._data
        return ref
