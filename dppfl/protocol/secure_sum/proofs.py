"""A client's proof that its sketch is short, checked with the help of those who hold its seeds.

For each part, p is the centred sketch followed by slack values that bring p·p up to exactly the
limit. Each holder set's seed gives pads m, blinds a and two more blinds n0 and n1. With those
summed over the sets, and the coin e hashed from the first three, the client publishes

    P = p + m over the integers,   t0 = a·a + n0,   t1 = 2 a·p + n1,   u = a + e p   modulo Q.

Weights w are hashed from all four. A set's *voucher* is its share of w·(a − e m) and of n0 + e n1.
The first shows that u was made from P − m. Then the second shows that u·u, a quadratic in e, has
the limit as its leading coefficient p·p. Any P that can be encoded keeps each |p| below 2^113 and
so p·p below 2^234: nothing wraps modulo Q. A false proof passes about 3 tries in 2^128.

*Links* tie P to the uploads: modulo q, the pads in the P's cancel those in the links, and what
remains is the sketch of the updates plus the masks.

One seed that a reader lacks hides all of p, slack included: each value is below 2^61 in size, under
a pad of 104 bits. Pads serve once, so a client must never prove two things in one scope.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import mul

import numpy as np
from blake3 import blake3

from dppfl.protocol.secure_sum.field import Field
from dppfl.protocol.secure_sum.sketch import BLOCKS, SKETCH_VALUES
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.schemas.wire.envelope import pack

Proof = tuple[bytes, ...]  # For each part: P, t0, t1 and u, as big-endian numbers of fixed size.

MAX_BOUND = 2**59
MAX_HOLDER_SETS = 126

_Q = 2**255 - 19
_ELEMENT_BYTES = 32  # 2^256 is 2Q + 38, so this many random bytes are also a uniform element.
_COIN_BYTES = 16
_PAD_BYTES = 13
_PADDED_BYTES = 14
_OFFSET = 2**104  # P may be negative, so it is written with this added.
# Taking the largest square each time, the first number to need eleven is above 2^174.
_SLACK_VALUES = 12
_VALUES = SKETCH_VALUES + _SLACK_VALUES
_T_START = _VALUES * _PADDED_BYTES
_U_START = _T_START + 2 * _ELEMENT_BYTES
_VOUCHER_BYTES = 2 * _ELEMENT_BYTES

PART_BYTES = _U_START + _VALUES * _ELEMENT_BYTES


def limit_for(bound: int) -> int:
    """The most that a sketch's squares may add up to: 7/4 of their mean at the bound."""
    return 7 * BLOCKS * bound**2 // 4


@dataclass(frozen=True)
class ProofScope:
    """What one client's pads, blinds and coins are bound to."""

    federation: bytes
    round: int
    wave: int
    client: str
    challenge: bytes

    def prove(
        self, field: Field, sketched: Sequence[int], bounds: Sequence[int], seeds: Sequence[bytes]
    ) -> Proof | None:
        """The proof for an update's sketch, or `None` if some part is over its limit."""
        if len(sketched) != len(bounds) * SKETCH_VALUES + ZERO_COORDINATES:
            raise ValueError("a proof needs one bound for each part of the sketch")
        if not _is_in_range(bounds, len(seeds)):
            raise ValueError("a bound, or the number of holder sets, is out of range")
        q, proof = field.prime, []
        for part, bound in enumerate(bounds):
            own = sketched[part * SKETCH_VALUES : (part + 1) * SKETCH_VALUES]
            p = [value - q if 2 * value > q else value for value in own]
            room = limit_for(bound) - _dot(p, p)
            if room < 0:
                return None
            proof.append(self._prove_part(part, p + _slack(room), seeds))
        return tuple(proof)

    def voucher(self, seed: bytes, proof: Proof) -> bytes:
        """One holder set's two numbers for each part of a well-formed proof."""
        numbers = []
        for part, data in enumerate(proof):
            e, w = self._coin(part, data), self._weights(part, data)
            n0, n1, *a = self._blinds(seed, part)
            numbers += [_dot(w, a) - e * _dot(w, self._pads(seed, part)), n0 + e * n1]
        return _write_elements(numbers)

    def pads(self, seed: bytes, parts: int) -> list[int]:
        """A seed's pads for a link, which leaves out those of the slack values."""
        return [pad for part in range(parts) for pad in self._pads(seed, part)[:SKETCH_VALUES]]

    def is_short(self, proof: Proof, vouchers: Sequence[bytes], bounds: Sequence[int]) -> bool:
        """Whether the proof holds, given one voucher from every holder set."""
        if not (
            _is_in_range(bounds, len(vouchers))
            and is_well_formed(proof, len(bounds))
            and all(_are_elements(voucher, 2 * len(bounds)) for voucher in vouchers)
        ):
            return False
        vouched = _add(_read(voucher, _ELEMENT_BYTES) for voucher in vouchers)
        for part, (data, bound) in enumerate(zip(proof, bounds, strict=True)):
            e, w = self._coin(part, data), self._weights(part, data)
            t0, t1, *u = _read(data[_T_START:], _ELEMENT_BYTES)
            linear, blind = vouched[2 * part : 2 * part + 2]
            if (_dot(w, u) - e * _dot(w, _padded(data)) - linear) % _Q:
                return False
            if (_dot(u, u) + blind - t0 - e * t1 - e * e * limit_for(bound)) % _Q:
                return False
        return True

    def _prove_part(self, part: int, p: list[int], seeds: Sequence[bytes]) -> bytes:
        padded = _add([p, *(self._pads(seed, part) for seed in seeds)])
        n0, n1, *a = _add(self._blinds(seed, part) for seed in seeds)
        opening = b"".join([(value + _OFFSET).to_bytes(_PADDED_BYTES) for value in padded])
        opening += _write_elements([_dot(a, a) + n0, 2 * _dot(a, p) + n1])
        e = self._coin(part, opening)
        return opening + _write_elements([x + e * y for x, y in zip(a, p, strict=True)])

    def _pads(self, seed: bytes, part: int) -> list[int]:
        return _draw(blake3(self._bound("dppfl pads 1", part), key=seed), _VALUES, _PAD_BYTES)

    def _blinds(self, seed: bytes, part: int) -> list[int]:
        """n0, n1 and a."""
        source = blake3(self._bound("dppfl blinds 1", part), key=seed)
        return _draw(source, 2 + _VALUES, _ELEMENT_BYTES)

    def _coin(self, part: int, data: bytes) -> int:
        [e] = _draw(blake3(self._bound("dppfl coin 1", part, data[:_U_START])), 1, _COIN_BYTES)
        return e

    def _weights(self, part: int, data: bytes) -> list[int]:
        return _draw(blake3(self._bound("dppfl weights 1", part, data)), _VALUES, _COIN_BYTES)

    def _bound(self, purpose: str, *rest: object) -> bytes:
        scope = (self.federation, self.round, self.wave, self.client, self.challenge)
        return pack((purpose, *scope, *rest))


def is_well_formed(proof: Proof, parts: int) -> bool:
    """Whether it has the right size, and no number in it could be written another way."""
    return len(proof) == parts and all(
        _are_elements(data[_T_START:], 2 + _VALUES) for data in proof
    )


def link(field: Field, mask_sketch: Sequence[int], pads: Iterable[Sequence[int]]) -> bytes:
    """The sketch of some clients' masks under one holder set, minus those clients' pads."""
    masks, zero_coordinates = mask_sketch[:-ZERO_COORDINATES], mask_sketch[-ZERO_COORDINATES:]
    values = [(mask - sum(own)) % field.prime for mask, *own in zip(masks, *pads, strict=True)]
    return np.array([*values, *zero_coordinates], field.word).tobytes()


def is_linked(
    field: Field, upload_sketch: Sequence[int], proofs: Sequence[Proof], links: Sequence[bytes]
) -> bool:
    """Whether some clients' P's and every set's link add up to the sketch of their uploads."""
    terms = []
    for proof in proofs:
        if not is_well_formed(proof, len(upload_sketch) // SKETCH_VALUES):
            return False
        padded = [value for data in proof for value in _padded(data)[:SKETCH_VALUES]]
        terms.append(padded + [0] * ZERO_COORDINATES)
    for data in links:
        if len(data) != len(upload_sketch) * field.word.itemsize:
            return False
        words = np.frombuffer(data, field.word)
        if not field.holds(words):
            return False
        terms.append(words.tolist())
    return [total % field.prime for total in _add(terms)] == list(upload_sketch)


def _is_in_range(bounds: Sequence[int], holder_sets: int) -> bool:
    return 1 <= holder_sets <= MAX_HOLDER_SETS and all(0 <= bound <= MAX_BOUND for bound in bounds)


def _slack(room: int) -> list[int]:
    """Values whose squares add up to exactly `room`."""
    values = []
    for _ in range(_SLACK_VALUES):
        values.append(math.isqrt(room))
        room -= values[-1] ** 2
    return values


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    total: int = sum(map(mul, left, right))
    return total


def _add(vectors: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*vectors, strict=True)))


def _padded(data: bytes) -> list[int]:
    return [value - _OFFSET for value in _read(data[:_T_START], _PADDED_BYTES)]


def _draw(source: blake3, count: int, size: int) -> list[int]:
    return _read(source.digest(count * size), size)


def _read(data: bytes, size: int) -> list[int]:
    return list(map(int.from_bytes, _cutter(len(data) // size, size).unpack(data)))


def _write_elements(numbers: Iterable[int]) -> bytes:
    return b"".join([(number % _Q).to_bytes(_ELEMENT_BYTES) for number in numbers])


def _are_elements(data: bytes, count: int) -> bool:
    if len(data) != count * _ELEMENT_BYTES:
        return False
    # Big-endian numbers of one size sort as their bytes do.
    return int.from_bytes(max(_cutter(count, _ELEMENT_BYTES).unpack(data), default=b"")) < _Q


@cache
def _cutter(count: int, size: int) -> struct.Struct:
    return struct.Struct(f"{size}s" * count)
