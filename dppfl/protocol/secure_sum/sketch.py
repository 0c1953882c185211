"""A random linear map over F_q, from each part of a vector to a few values of like length.

1. Each coordinate takes a random sign.
2. The vector is cut into rows, and each row is added into its part's *fold* at a random shift.
   That is the only pass over the whole vector, and it is sequential.
3. In each of four blocks, every place of the fold is added to or subtracted from one of 32 values.

So a sketch's squared length averages `BLOCKS` times the part's. The fold is two rows wide so that
no row wraps round. Multiples of (q+1)/2 cancel in pairs whatever their signs, so two full rows of
them would vanish from a circular fold at every shift. Here they vanish at one shift in `_ROW`.

Nothing is reduced until the end. Words are added as 32-bit limbs into 64-bit totals, and a total
takes each coordinate at most once, so all is exact for up to 2^32 values.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from dppfl.protocol.secure_sum.field import Field, Words
from dppfl.protocol.secure_sum.parts import Run, runs_within
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.protocol.secure_sum.vectors import Bytes, ForEach, in_order
from dppfl.schemas.wire.envelope import pack

BLOCKS = 4
_WIDTH = 32
SKETCH_VALUES = BLOCKS * _WIDTH

_ROW = 2**14  # It divides a chunk in both fields.
_SHIFT_BYTES = 2
_LIMB = np.dtype("<u4")
_LIMB_BITS = 32
_MAX_VALUES = 2**32
_ROW_STREAM, _BLOCK_STREAM = 0, 1

Totals = NDArray[np.uint64]


class Sketch:
    """The map that one challenge gives. The runs are in order, and cover every value once."""

    def __init__(self, challenge: bytes, field: Field, runs: Sequence[Run]) -> None:
        self._values = 0
        for first, end, part in runs:
            if first != self._values or not first <= end <= _MAX_VALUES or part < 0:
                raise ValueError("the runs do not tile a vector")
            self._values = end
        self._field, self._runs = field, runs
        self._parts = 1 + max((part for _, _, part in runs), default=-1)
        self._limbs = field.word.itemsize // _LIMB.itemsize
        # A lone row has nothing to collide with, so it stays put and a small vector stays cheap.
        self._shifts, self._places = (_ROW, 2 * _ROW) if self._values > _ROW else (1, self._values)
        self._cipher = AESGCM(blake3(pack(("dppfl sketch 1", challenge))).digest())

    def of(self, words_of: Callable[[int], Words], each: ForEach = in_order) -> list[int]:
        """Each part's `SKETCH_VALUES` elements, and then the zero coordinates as they were."""
        chunk_length = self._field.chunk_length
        folds: dict[int, Totals] = {}  # One for each thread, so that none waits for another.
        zero_coordinates: dict[int, int] = {}

        def fold_chunk(chunk: int) -> None:
            thread, start, words = threading.get_ident(), chunk * chunk_length, words_of(chunk)
            if len(words) != min(chunk_length, self._values + ZERO_COORDINATES - start):
                raise ValueError("the vector does not fit the runs")
            if thread not in folds:
                folds[thread] = np.zeros((self._parts, self._places, self._limbs), np.uint64)
            count = max(0, min(len(words), self._values - start))
            for at in range(0, count, _ROW):
                self._add_row(folds[thread], start + at, words[at : min(at + _ROW, count)])
            zero_coordinates.update(enumerate(words[count:].tolist(), start + count))

        each(fold_chunk, -(-(self._values + ZERO_COORDINATES) // chunk_length))
        fold, *others = folds.values()
        for other in others:
            fold += other
        return self._scatter(fold) + [word for _, word in sorted(zero_coordinates.items())]

    def _add_row(self, fold: Totals, start: int, words: Words) -> None:
        coins = self._coins(_ROW_STREAM, start // _ROW, _SHIFT_BYTES + -(-len(words) // 8))
        shift = int.from_bytes(coins[:_SHIFT_BYTES].data, "little") % self._shifts
        signed = _flips(self._field).take(coins[_SHIFT_BYTES:], axis=0).ravel()[: len(words)]
        signed ^= words
        limbs = signed.view(_LIMB).reshape(-1, self._limbs)
        for place, part in runs_within(self._runs, start, len(words)):
            fold[part, shift + place.start : shift + place.stop] += limbs[place]

    def _scatter(self, fold: Totals) -> list[int]:
        # The first half of a block's buckets is added, and the second half subtracted.
        totals = np.zeros((self._limbs, self._parts, BLOCKS, 2 * _WIDTH), np.uint64)
        for block in range(BLOCKS):
            coins = self._coins(_BLOCK_STREAM, block, self._places)
            buckets = (coins & (2 * _WIDTH - 1)).astype(np.intp)
            for limb in range(self._limbs):
                for part in range(self._parts):
                    np.add.at(totals[limb, part, block], buckets, fold[part, :, limb])
        q, bits = self._field.prime, self._field.bits
        totals %= q
        sums = totals[0]
        for high in totals[1:]:
            # Modulo a Mersenne prime, multiplying by a power of two rotates the bits.
            sums += (high << _LIMB_BITS) & q | high >> (bits - _LIMB_BITS)
        values: list[int] = ((sums[..., :_WIDTH] + 2 * q - sums[..., _WIDTH:]) % q).ravel().tolist()
        return values

    def _coins(self, stream: int, index: int, count: int) -> Bytes:
        nonce = stream.to_bytes(4, "big") + index.to_bytes(8, "big")
        return np.frombuffer(self._cipher.encrypt(nonce, bytes(count), None), np.uint8, count)


@cache
def _flips(field: Field) -> Words:
    """For each byte, eight words: q where its bit is set. As q is all ones, x ^ q is q − x."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    flips: Words = bits.astype(field.word) * field.q
    return flips
