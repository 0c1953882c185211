"""A client's update: checked, then encoded in fixed point."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppfl.protocol.model.encoding import Encoding
from dppfl.protocol.model.layout import Model, Part, is_whole
from dppfl.protocol.secure_sum.field import PASSING, scratch
from dppfl.protocol.secure_sum.parts import runs_within
from dppfl.protocol.secure_sum.sums import GiveValues
from dppfl.schemas.wire.reasons import DropReason


class BadUpdateError(Exception):
    """The message names the tensor and never a value, and stays in the client's own log."""

    def __init__(self, reason: DropReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def check_update(trained: object, base: Model, encoding: Encoding, room: Model) -> Model:
    """Copy what `train` returned into `room`, if it can be encoded without clipping or wrapping."""
    layout = base.layout
    if not isinstance(trained, Mapping):
        message = f"train() returned {type(trained).__name__}, not a dict of NumPy arrays"
        raise BadUpdateError(DropReason.WRONG_TENSORS, message)
    for name in sorted(trained.keys() ^ {tensor.name for tensor in layout.tensors}, key=str):
        problem = "is not in the model" if name in trained else "is missing"
        raise BadUpdateError(DropReason.WRONG_TENSORS, f"tensor {name!r} {problem}")
    for tensor in layout.tensors:
        if problem := _mismatch(trained[tensor.name], tensor.shape, tensor.dtype):
            raise BadUpdateError(DropReason.WRONG_TENSORS, f"tensor {tensor.name!r} {problem}")

    local = room.filled_with(trained)
    for index, tensor in enumerate(layout.tensors):
        (low, high), (base_low, base_high) = local.extremes[index], base.extremes[index]
        if not (math.isfinite(low) and math.isfinite(high)):
            message = f"tensor {tensor.name!r} holds NaN or infinity"
            raise BadUpdateError(DropReason.NOT_FINITE, message)
        # The extremes nearly always settle it, and spare a pass over the differences.
        # Whole numbers past 2^53 are only roughly known as floats.
        reach = max(high - base_low, base_high - low)
        largest = encoding.range_of(layout.kinds[index])
        if reach <= largest and max(-low, high) < 2**52:
            continue
        if _largest_change(local.flat[index], base.flat[index]) > largest:
            message = f"tensor {tensor.name!r} changed by more than {largest:g}"
            raise BadUpdateError(DropReason.OUT_OF_RANGE, message)
    return local


def _mismatch(value: object, shape: tuple[int, ...], dtype: str) -> str:
    if not isinstance(value, np.ndarray | np.generic):
        return f"is a {type(value).__name__}, not a NumPy array"
    if value.shape != shape:
        return f"has shape {value.shape}, not {shape}"
    if value.dtype.name != dtype:
        return f"has dtype {value.dtype.name}, not {dtype}"
    return ""


def _largest_change(local: NDArray[Any], base: NDArray[Any], step: int = 2**16) -> float:
    largest = 0.0
    for start in range(0, len(local), step):
        new, old = local[start : start + step], base[start : start + step]
        delta = scratch(PASSING, np.float64, len(new))
        with np.errstate(over="ignore"):
            np.subtract(new, old, out=delta, dtype=np.float64)
        # Floats come first, because an exact difference of far-apart integers would wrap.
        if is_whole(local.dtype) and np.abs(delta).max() < 2**62:
            difference(new, old, delta)
        largest = max(largest, float(delta.max()), -float(delta.min()))
    return largest


def difference(local: NDArray[Any], base: NDArray[Any], out: NDArray[np.float64]) -> None:
    if is_whole(local.dtype):
        out[:] = np.subtract(local, base, dtype=np.int64)
    else:
        np.subtract(local, base, out=out, dtype=np.float64)


def encoded_update(
    local: Model, base: Model, factors: Sequence[float], blurred: Collection[Part] = ()
) -> GiveValues:
    """round(delta · its part's factor), for any range of coordinates."""
    layout = base.layout
    # Drawn from the update itself, so that it is secret, and yet the same in every wave and run.
    noise = blake3(local.data.data, derive_key_context="dppfl blur 1") if blurred else None

    def encode(start: int, count: int) -> NDArray[np.float64]:
        delta = scratch(PASSING, np.float64, count)
        for tensor, span, place in layout.pieces(start, count):
            new = local.flat[tensor][span]
            difference(new, base.flat[tensor][span], delta[place])
            if noise and layout.kinds[tensor] in blurred:
                _blur(delta[place], new, noise.digest(2 * len(new), seek=2 * (start + place.start)))
        for place, part in runs_within(layout.runs, start, count):
            delta[place] *= factors[part]
        np.rint(delta, out=delta)
        return delta

    return encode


def _blur(delta: NDArray[np.float64], new: NDArray[Any], noise: bytes) -> None:
    """Spread each changed value evenly over the numbers that round to it.

    Changes are whole multiples of a float's spacing. Summed under unequal weights, and without
    this, their remainders would give away one client's changes exactly.
    """
    with np.errstate(over="ignore"):
        reach = np.minimum(np.abs(np.spacing(new), dtype=np.float64) / 2, np.abs(delta))
    delta += reach * ((np.frombuffer(noise, "<i2") + 0.5) / 2**15)
