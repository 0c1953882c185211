"""The fixed-point format in which updates become whole numbers.

Where clients announce their sizes, each round takes the field and the scales that fit them.
Otherwise the rules alone fix both. All of this must give one result on every machine, so it uses
only the operations that IEEE 754 rounds exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dppfl.protocol.model.layout import Layout, Part
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD, Field
from dppfl.schemas.wire.events import Size, Sizes
from dppfl.schemas.wire.rules import Rules

FRACTIONAL_BITS = 30
FEWEST_FRACTIONAL_BITS = 8
FINEST_SCALE = 60
# Past this, even the wide field would round away the small values beside a buffer's huge ones.
BUFFER_RANGE_RATIO = 2**14
# Room beside the peaks: for a sketch not to wrap, and for an update somewhat over its bound.
_BOUNDS_TO_SPARE = 4


@dataclass(frozen=True)
class Encoding:
    field: Field
    scales: tuple[int, ...]  # Each part's fractional bits.
    largest_delta: float  # Of a parameter or an integer. It is what stops a run that diverges.
    largest_buffer_delta: float

    def range_of(self, part: Part) -> float:
        return self.largest_buffer_delta if part is Part.BUFFERS else self.largest_delta


def encoding_for(rules: Rules, enrolled: int) -> Encoding:
    """The format that follows from the rules alone, in which no clients can wrap the sum."""
    field = COMPACT if rules.field == "compact" else STANDARD
    bound = (field.prime - 1) // (2 * enrolled)
    # The bound may round up on its way to a float, so step back from it.
    room = math.nextafter(float(bound), 0) if bound > 2**53 else float(bound)
    bits, largest = FRACTIONAL_BITS, rules.range or math.ldexp(room, -FRACTIONAL_BITS)
    while math.ldexp(largest, bits) > room:
        bits -= 1
    return Encoding(field, (bits,) * len(Part), largest, largest)


def length_of(size: Size | None) -> float:
    if size is None:
        return 0.0
    return math.ldexp(math.sqrt(2) if size.length % 2 else 1.0, size.length // 2)


class Term(NamedTuple):
    """What one client adds to the sum."""

    sizes: Sizes
    factors: Sequence[float]  # For each part: the client's weight, times any shortening.


def fields_allowed(rules: Rules, layout: Layout) -> tuple[Field, ...]:
    """The narrowest first."""
    if rules.field != "auto":
        return (COMPACT if rules.field == "compact" else STANDARD,)
    has_doubles = any(tensor.dtype == "float64" for tensor in layout.tensors)
    return (STANDARD,) if has_doubles else (COMPACT, STANDARD)


def fitted(rules: Rules, layout: Layout, terms: Sequence[Term]) -> tuple[Field, tuple[int, ...]]:
    """The narrowest field that gives every client its step, or else the widest; and its scales."""
    needed = [_coarsest_scale(terms, index, part) for index, part in enumerate(layout.parts)]
    for field in fields_allowed(rules, layout):
        scales = tuple(
            _finest_scale(field, terms, index, values)
            for index, values in enumerate(layout.parts.values())
        )
        if all(scale >= least for scale, least in zip(scales, needed, strict=True)):
            break
    return field, scales


def bounds_of(layout: Layout, scales: Sequence[int], term: Term) -> tuple[int, ...]:
    """How long each part of the encoded update may be. Rounding adds up to a half to each value."""
    parts = zip(term.sizes, term.factors, scales, layout.parts.values(), strict=True)
    return tuple(
        math.ceil(math.ldexp(factor * length_of(size), scale) + math.sqrt(values) / 2)
        for size, factor, scale, values in parts
    )


def _changes(terms: Sequence[Term], part: int) -> list[tuple[Size, float]]:
    return [(size, term.factors[part]) for term in terms if (size := term.sizes[part])]


def _finest_scale(field: Field, terms: Sequence[Term], part: int, values: int) -> int:
    changes = _changes(terms, part)
    if not changes:
        return FINEST_SCALE
    peaks = math.fsum(by * min(math.ldexp(1, size.peak), length_of(size)) for size, by in changes)
    longest = max(by * length_of(size) for size, by in changes)
    rounding = len(terms) + _BOUNDS_TO_SPARE * (math.isqrt(values) + 2)
    room = (field.prime // 2 - rounding) * (1 - 2**-40)
    return min(FINEST_SCALE, _floor_log2(room / (peaks + _BOUNDS_TO_SPARE * longest)))


def _coarsest_scale(terms: Sequence[Term], index: int, part: Part) -> float:
    if part is Part.INTEGERS:  # They stay exact.
        needs = [by.as_integer_ratio()[1].bit_length() - 1 for _, by in _changes(terms, index)]
    else:
        needs = [-size.step - _floor_log2(by) for size, by in _changes(terms, index)]
    return min(FINEST_SCALE, max(needs, default=-math.inf))


def _floor_log2(value: float) -> int:
    return math.frexp(value)[1] - 1
