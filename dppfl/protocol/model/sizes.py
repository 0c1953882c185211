"""Measures what a client announces of its update: each part's length, peak and step."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppfl.protocol.model.layout import Model, Part
from dppfl.protocol.model.update import difference
from dppfl.protocol.secure_sum.field import PASSING, scratch
from dppfl.schemas.wire.events import LEAST_EXPONENT, Size, Sizes

_SLICE = 2**16
_MARGIN = 1.001  # Over the rounding of sums in float32.
_STEPS_IN_A_CHANGE = 256  # The error of rounding is then about a thousandth of a typical change.
# One buffer can hold the variances of salaries and of fractions, so its typical change says
# little. This step is below the 1e-5 that BatchNorm adds to a variance.
_COARSEST_BUFFER_STEP = 2.0**-17
# A change this small beside its tensor is rounding noise, as in a bias that BatchNorm cancels.
_FAINT_CHANGE = 2.0**-20


class _Change(NamedTuple):
    length: float
    peak: float
    step: float


def sizes_of(local: Model, base: Model, *, may_be_blurred: bool = False) -> Sizes:
    """`check_update` must have accepted `local`."""
    layout = base.layout
    changes: dict[Part, list[_Change]] = {part: [] for part in layout.parts}
    for index, kind in enumerate(layout.kinds):
        if change := _change_of(local, base, index, may_be_blurred):
            changes[kind].append(change)
    return tuple(_rounded_outwards(of_part) if of_part else None for of_part in changes.values())


def _change_of(local: Model, base: Model, index: int, may_be_blurred: bool) -> _Change | None:
    new, kind = local.flat[index], base.layout.kinds[index]
    largest = max(map(abs, local.extremes[index] + base.extremes[index]))
    length, peak = _length_and_peak(new, base.flat[index], largest)
    if not peak:
        return None
    if kind is Part.INTEGERS:
        return _Change(length, peak, 1.0)
    with np.errstate(over="ignore"):
        spacing = min(largest, float(np.spacing(new.dtype.type(largest))))
    root = math.sqrt(len(new))
    # A typical value's spacing is a few times finer than the largest one's.
    step = max(length / root / _STEPS_IN_A_CHANGE, spacing / 16)
    if kind is Part.BUFFERS:
        step = min(step, _COARSEST_BUFFER_STEP)
    elif peak <= (faint := largest * _FAINT_CHANGE):
        step = max(step, faint)
    if may_be_blurred:
        length, peak = length + min(length, root * spacing / 2), peak + min(peak, spacing / 2)
    return _Change(length, peak, step)


def _length_and_peak(new: NDArray[Any], old: NDArray[Any], largest: float) -> tuple[float, float]:
    narrow = new.dtype == np.float32 and largest < 2.0**100  # Twice as fast, and cannot overflow.
    length = peak = 0.0
    for start in range(0, len(new), _SLICE):
        span = slice(start, start + _SLICE)
        delta = scratch(PASSING, np.float32 if narrow else np.float64, len(new[span]))
        if narrow:
            np.subtract(new[span], old[span], out=delta)
        else:
            difference(new[span], old[span], delta)
        most, unit = max(float(delta.max()), -float(delta.min())), 1.0
        if most and not 2.0**-40 < most < 2.0**40:  # Its squares would leave float32's range.
            delta /= (unit := most)
        # Not `dot`: BLAS would start threads of its own.
        length = math.hypot(length, unit * math.sqrt(np.einsum("i,i", delta, delta)))
        peak = max(peak, most)
    return length, peak


def _rounded_outwards(changes: list[_Change]) -> Size:
    lengths, peaks, steps = zip(*changes, strict=True)
    least = 2.0**LEAST_EXPONENT
    return Size(
        length=math.ceil(2 * math.log2(max(least, _MARGIN * math.hypot(*lengths)))),
        peak=math.ceil(math.log2(max(least, _MARGIN * max(peaks)))),
        step=math.floor(math.log2(max(least, min(steps)))),
    )
