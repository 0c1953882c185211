"""Virtual time, the run's one source of chance, and the timeline of what happened."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from typing import Any

TIMELINE_TAIL = 40
LONGEST_SPELL = 3  # Times the 99th percentile.
_P99_SIGMAS = 2.3263


class ViolationError(Exception):
    def __init__(self, invariant: str, detail: str) -> None:
        super().__init__(f"{invariant}: {detail}")
        self.invariant, self.detail = invariant, detail


def demand(holds: object, invariant: str, detail: str) -> None:
    if not holds:
        raise ViolationError(invariant, detail)


class Clock:
    def __init__(self, seed: int, show: Callable[[str], None] | None = None) -> None:
        self.now = 0.0
        self.dice = random.Random(f"schedule {seed}")
        self._due: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._show = show
        self._tail: deque[tuple[float, str, str]] = deque(maxlen=TIMELINE_TAIL)

    def after(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.dice.random() < probability

    def spell(self, median: float, p99: float) -> float:
        """A log-normal length of time, cut off so that a stall can be told from a long wait."""
        if not median:
            return 0.0
        drawn = median * math.exp(self.dice.gauss(0, math.log(p99 / median) / _P99_SIGMAS))
        return min(drawn, LONGEST_SPELL * p99)

    def tell(self, who: str, what: str) -> None:
        """`what` names no digest, since envelopes, and so some digests, differ from run to run."""
        self._tail.append((self.now, who, what))
        if self._show:
            self._show(_line(self.now, who, what))

    def last_lines(self) -> tuple[str, ...]:
        return tuple(itertools.starmap(_line, self._tail))


def _line(seconds: float, who: str, what: str) -> str:
    return f"{seconds:10.3f}  {who:<12} {what}"
