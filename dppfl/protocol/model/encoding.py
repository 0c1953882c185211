"""The fixed-point format in which updates become whole numbers."""

import math
from dataclasses import dataclass

from dppfl.protocol.secure_sum.field import COMPACT, STANDARD, Field
from dppfl.schemas.wire.rules import Rules

FRACTIONAL_BITS = 30
FEWEST_FRACTIONAL_BITS = 8


@dataclass(frozen=True)
class Encoding:
    """A round's fixed-point format."""

    field: Field
    fractional_bits: int
    largest_delta: float  # So that all enrolled clients together cannot wrap the sum.

    @property
    def scale(self) -> float:
        return math.ldexp(1.0, self.fractional_bits)


def encoding_for(rules: Rules, enrolled: int) -> Encoding:
    field = COMPACT if rules.field == "compact" else STANDARD
    bound = (field.prime - 1) // (2 * enrolled)
    # The bound may round up on its way to a float, so step back from it.
    room = math.nextafter(float(bound), 0) if bound > 2**53 else float(bound)
    if rules.range is None:
        return Encoding(field, FRACTIONAL_BITS, math.ldexp(room, -FRACTIONAL_BITS))
    bits = FRACTIONAL_BITS
    while math.ldexp(rules.range, bits) > room:
        bits -= 1
    return Encoding(field, bits, rules.range)
