"""A vector's parts, which may lie interleaved, and the test of each part's length."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppfl.protocol.secure_sum.field import PASSING, scratch

Run = tuple[int, int, int]  # A first coordinate, the one after the last, and their part.

_LIMIT_BITS = 21  # With values cut off at twice that, a chunk's squares add up within 63 bits.


def runs_within(runs: Sequence[Run], start: int, count: int) -> Iterator[tuple[slice, int]]:
    """For each run in a range of coordinates: where it lies in the range, and its part."""
    stop = start + count
    for index in range(bisect.bisect_right(runs, start, key=lambda run: run[1]), len(runs)):
        first, last, part = runs[index]
        if first >= stop:
            return
        yield slice(max(first, start) - start, min(last, stop) - start), part


class LengthTest:
    """Whether each part of a vector is within its limit. It takes chunks from any thread.

    It works in integers, so that every machine agrees. The low bits that it drops only ever make
    a part seem shorter, by 4% of the limit at the very most.
    """

    def __init__(self, runs: Sequence[Run], limits: Sequence[int]) -> None:
        self._runs, self._limits = runs, limits
        self._shifts = [max(0, limit.bit_length() - _LIMIT_BITS) for limit in limits]
        self._squares: list[list[int]] = [[] for _ in limits]

    def add(self, start: int, values: NDArray[Any]) -> None:
        sizes = np.abs(values, out=scratch(PASSING, np.int64, len(values)))
        for place, part in runs_within(self._runs, start, len(values)):
            run = sizes[place]
            run >>= self._shifts[part]
            np.minimum(run, 2 << _LIMIT_BITS, out=run)
            self._squares[part].append(int(np.einsum("i,i", run, run)))

    @property
    def holds(self) -> bool:
        parts = zip(self._squares, self._shifts, self._limits, strict=True)
        return all(sum(squares) << 2 * shift <= limit**2 for squares, shift, limit in parts)
