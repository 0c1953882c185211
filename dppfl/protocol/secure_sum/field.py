"""Arithmetic in F_q for a Mersenne prime q, one cache-sized chunk at a time.

Words are added without reduction for as long as they cannot overflow: eight elements fit the
standard field's word and two fit the compact one's. Working space belongs to the thread, so a
result is valid only until that thread next uses the same slot.
"""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import DTypeLike, NDArray

from dppfl.schemas.limits import CHUNK_BYTES

Words = NDArray[Any]

# The slot for anything that is used up at once. Sharing it keeps the work within the L2 cache.
PASSING = "passing"
_TAG_BYTES = 16
_PAGE_BYTES = 4096
_ZEROS = memoryview(bytes(CHUNK_BYTES))


class _Slots(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[str, NDArray[np.uint8]] = {}


_slots = _Slots()


def scratch(slot: str, dtype: DTypeLike, length: int) -> NDArray[Any]:
    """This thread's working array of the given name, with whatever it held last."""
    buffer = _slots.buffers.get(slot)
    if buffer is None:
        room = np.empty(2 * CHUNK_BYTES + 2 * _PAGE_BYTES, np.uint8)
        buffer = _slots.buffers[slot] = room[-room.ctypes.data % _PAGE_BYTES :]
    return np.frombuffer(buffer, dtype, length)


@dataclass(frozen=True)
class Field:
    bits: int
    word: np.dtype[Any]
    signed_word: np.dtype[Any]

    @cached_property
    def prime(self) -> int:
        return int(2**self.bits - 1)

    @cached_property
    def capacity(self) -> int:
        """How many elements one word can add up."""
        return int(np.iinfo(self.word).max) // self.prime

    @cached_property
    def chunk_length(self) -> int:
        return CHUNK_BYTES // self.word.itemsize

    @cached_property
    def q(self) -> Words:
        """The prime in the form that NumPy takes fastest."""
        return np.array(self.prime, self.word)

    def holds(self, words: Words) -> bool:
        return bool(np.maximum.reduce(words) < self.prime)

    def draw(
        self, streams: Iterable[AESGCM], chunk: int, length: int, attempt: int = 0
    ) -> Iterator[Words]:
        """One chunk of each stream, as uniform field elements. Each overwrites the one before."""
        size = length * self.word.itemsize
        output = scratch(f"redraw {attempt}" if attempt else PASSING, np.uint8, size + _TAG_BYTES)
        zeros, room, words = _ZEROS[:size], output.data, output[:size].view(self.word)
        nonce = attempt.to_bytes(4, "big") + chunk.to_bytes(8, "big")
        for stream in streams:
            # GCM's keystream is AES-CTR from counter 2, and OpenSSL's GCM code is over twice as
            # fast as its CTR code. The tag is thrown away.
            stream.encrypt_into(nonce, zeros, None, room)
            words &= self.q
            # The value q would make 0 twice as likely. At 2^-61 nobody can ever observe that.
            if self.bits < 61 and not self.holds(words):
                [again] = self.draw([stream], chunk, length, attempt + 1)
                np.copyto(words, again, where=words == self.q)
            yield words

    def centred(self, words: Words) -> NDArray[Any]:
        """Elements as signed integers, between −q/2 and q/2. Overwrites `words`."""
        half = self.prime // 2
        words += half
        _reduce_once(self, words, scratch(PASSING, self.word, len(words)))
        words -= half
        return words.view(self.signed_word)


STANDARD = Field(61, np.dtype("<u8"), np.dtype("<i8"))
COMPACT = Field(31, np.dtype("<u4"), np.dtype("<i4"))


def _reduce_once(field: Field, words: Words, spare: Words) -> None:
    # Subtracting q from a smaller word wraps round to a larger one, which the minimum discards.
    np.minimum(words, np.subtract(words, field.q, out=spare), out=words)


class FieldSum:
    """A running sum of one chunk's elements. Each step may overwrite the `PASSING` slot."""

    def __init__(self, field: Field, length: int) -> None:
        self._field = field
        self._total = scratch("sum", field.word, length)
        self._spare = scratch(PASSING, field.word, length)
        self._load = 0  # The total is at most this many times q.
        self._borrowed = 0  # This many times q is still to be added, to undo wrapping below 0.

    def start_from(self, whole_numbers: NDArray[Any]) -> None:
        """Begin with signed values below q/2 in size, followed by zeros."""
        signed, count = self._total.view(self._field.signed_word), len(whole_numbers)
        np.copyto(signed[:count], whole_numbers, casting="unsafe")
        signed[count:] = 0
        self._load, self._borrowed = 1, 1
        self._count_in()  # With q added they may pass q, so they count as two.

    def add(self, words: Words) -> None:
        if self._load:
            self._total += words
        else:
            self._total[:] = words
        self._count_in()

    def subtract(self, words: Words) -> None:
        if self._load:
            self._total -= words
        else:
            np.negative(words, out=self._total)
        self._borrowed += 1
        self._count_in()

    def result(self) -> Words:
        if not self._load:
            self._total.fill(0)
        if self._load > 1 or self._borrowed:
            self._fold()
        _reduce_once(self._field, self._total, self._spare)
        return self._total

    def _count_in(self) -> None:
        self._load += 1
        if self._load == self._field.capacity:
            self._fold()

    def _fold(self) -> None:
        field, total = self._field, self._total
        if (self._load, self._borrowed) == (2, 1):
            # Between −q and q. Adding q makes the word smaller just if it has wrapped below 0.
            np.minimum(total, np.add(total, field.q, out=self._spare), out=total)
            self._load, self._borrowed = 1, 0
            return
        if self._borrowed:
            total += self._borrowed * field.prime
        if self._load > 2:
            # 2^bits is 1 modulo q, so the bits above fold on to the bottom.
            high = np.right_shift(total, field.bits, out=self._spare)
            total &= field.q
            total += high
        else:
            _reduce_once(field, total, self._spare)
        self._load, self._borrowed = 1, 0
