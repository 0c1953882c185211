"""Carries vectors, and events too large for one record, over any bus in signed chunks.

A chunk's record is a marker byte, the length of a msgpack label, the label, and the bare bytes.
A vector's chunks follow the event that names their digests, on its topic and with its key. So a
reader keeps only chunks that it expects, and junk costs it one hash at most.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from blake3 import blake3

from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.vectors import (
    Bytes,
    VectorSource,
    VectorStore,
    VectorWriter,
    digest_of,
)
from dppfl.schemas import formats, limits
from dppfl.schemas.wire.envelope import Event, Signer, pack, signature_holds, unpack
from dppfl.schemas.wire.events import Payload, vector_sent_with
from dppfl.schemas.wire.primitives import Count, Digest, Frozen, Name, Role, VectorRef, chunk_count
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require
from dppfl.schemas.wire.topics import Partition, Record

_MARKER = b"\xc1"  # The one byte that msgpack never uses, so no event begins with it.
_LARGE_EVENTS_AT_ONCE = 4


class _Label(Frozen, frozen=True, array_like=True):
    format: int
    round: Count | None  # None for a piece of an event.
    sender: Name
    whole: Digest
    size: Count
    index: Count


def _signed_part(federation: bytes, label: _Label, digest: bytes) -> bytes:
    return b"dppfl chunk\0" + federation + pack(label) + digest


def chunk_record(
    signer: Signer, vector: VectorRef, index: int, data: Bytes, digest: bytes | None = None
) -> bytes:
    label = _Label(formats.CHUNK, vector.round, signer.name, vector.digest, vector.size, index)
    return _record(signer, label, data, digest or digest_of(data))


def _record(signer: Signer, label: _Label, data: Bytes, digest: bytes) -> bytes:
    head = pack((label, signer.key.sign(_signed_part(signer.federation, label, digest))))
    return b"".join((_MARKER, len(head).to_bytes(2), head, data.data))


def records_for(signer: Signer, event: Event[Payload], vectors: VectorSource) -> Iterator[bytes]:
    """The records that carry an event and its vector, made one at a time."""
    size = len(event.raw)
    if size <= limits.MAX_RECORD_BYTES:
        yield event.raw
    else:
        whole, data = blake3(event.raw).digest(), np.frombuffer(event.raw, np.uint8)
        for index in range(chunk_count(size)):
            piece = data[index * limits.CHUNK_BYTES : (index + 1) * limits.CHUNK_BYTES]
            label = _Label(formats.CHUNK, None, signer.name, whole, size, index)
            yield _record(signer, label, piece, digest_of(piece))
    if vector := vector_sent_with(event.payload):
        for index in range(vector.chunks):
            chunk = vectors.read(vector, index)
            yield chunk_record(signer, vector, index, chunk, vector.chunk_digest(index))


def is_chunk(record: bytes) -> bool:
    return record.startswith(_MARKER)


class ArrivingVectors(VectorStore, Protocol):
    def mark_verified(self, ref: VectorRef) -> None: ...

    def mark_corrupt(self, ref: VectorRef) -> None: ...


_Key = tuple[Partition, int | None, str, bytes, int]


@dataclass
class _Assembly:
    vector: VectorRef
    missing: set[int]
    judged: bool
    writer: VectorWriter | None = None


class Assembler:
    """The receiving side."""

    def __init__(self, vectors: ArrivingVectors, refused: Counter[Refusal]) -> None:
        self._vectors, self._refused = vectors, refused
        self._assemblies: dict[_Key, _Assembly] = {}
        self._pieces: dict[str, dict[bytes, dict[int, bytes]]] = {}

    def expect(self, vector: VectorRef, partition: Partition, *, judged: bool = False) -> None:
        """Only chunks in the header's partition count, so that all readers see them in one order.

        A bad chunk condemns a vector only where it is `judged`. Other readers wait for sound
        chunks, which exist if the judge let the vector through.
        """
        key = (partition, vector.round, vector.owner, vector.digest, vector.size)
        if key not in self._assemblies and not self._vectors.has(vector):
            self._assemblies[key] = _Assembly(vector, set(range(vector.chunks)), judged)

    def give_up(self, is_unwanted: Callable[[VectorRef], bool]) -> None:
        for key, assembly in list(self._assemblies.items()):
            if is_unwanted(assembly.vector):
                self._drop(key)

    def take(self, record: Record, state: State) -> VectorRef | bytes | None:
        """An event that the record is or completes, or a vector that it completes or condemns."""
        if not is_chunk(record.value):
            return record.value
        try:
            value = record.value
            start = 3 + int.from_bytes(value[1:3])
            label, signature = unpack(value[3:start], tuple[_Label, bytes])
            require(label.format == formats.CHUNK, Refusal.UNKNOWN_VERSION)
            require(label.index < chunk_count(label.size), Refusal.MALFORMED)
            data = np.frombuffer(value, np.uint8)[start:]
            if label.round is None:
                return self._take_piece(label, signature, data, state)
            return self._take_chunk(record.partition, label, signature, data, state)
        except RefusedError as refusal:
            self._refused[refusal.reason] += 1
            return None

    def _take_chunk(
        self, partition: Partition, label: _Label, signature: bytes, data: Bytes, state: State
    ) -> VectorRef | None:
        key = (partition, label.round, label.sender, label.whole, label.size)
        assembly = self._assemblies.get(key)
        if assembly is None or label.index not in assembly.missing:
            return None
        vector, digest = assembly.vector, digest_of(data)
        fits = len(data) == vector.chunk_size(label.index)
        if digest != vector.chunk_digest(label.index) or not fits:
            # A matching digest needs no signature. A wrong one counts only if its owner signed it.
            _authenticate(label, signature, digest, state)
            require(assembly.judged and not self._vectors.has(vector), Refusal.BAD_VECTOR)
            self._drop(key)
            self._vectors.mark_corrupt(vector)
            return vector
        if assembly.writer is None:
            assembly.writer = self._vectors.create(vector.round, vector.owner, vector.size)
        assembly.writer.write(label.index, data, digest)
        assembly.missing.remove(label.index)
        if assembly.missing:
            return None
        del self._assemblies[key]
        self._vectors.mark_verified(assembly.writer.finish())
        return vector

    def _drop(self, key: _Key) -> None:
        if writer := self._assemblies.pop(key).writer:
            writer.discard()

    def _take_piece(
        self, label: _Label, signature: bytes, data: Bytes, state: State
    ) -> bytes | None:
        require(label.size <= limits.MAX_EVENT_BYTES, Refusal.MALFORMED)
        role = _authenticate(label, signature, digest_of(data), state)
        require(role is not Role.CLIENT, Refusal.WRONG_ROLE)
        unfinished = self._pieces.setdefault(label.sender, {})
        pieces = unfinished[label.whole] = unfinished.pop(label.whole, {})
        if len(unfinished) > _LARGE_EVENTS_AT_ONCE:
            del unfinished[next(iter(unfinished))]
        pieces[label.index] = data.tobytes()
        if len(pieces) < chunk_count(label.size):
            return None
        return b"".join(piece for _, piece in sorted(unfinished.pop(label.whole).items()))


def _authenticate(label: _Label, signature: bytes, digest: bytes, state: State) -> Role:
    party = state.roster.parties.get(label.sender)
    if party is None:
        raise RefusedError(Refusal.UNKNOWN_SENDER)
    message = _signed_part(state.charter.federation, label, digest)
    require(signature_holds(party.public_key, signature, message), Refusal.FORGED)
    return party.role
