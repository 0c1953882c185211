"""The agents' clock, which stands still while this process could not have heard anyone."""

import time

from dppfl.agents.base import Now


def unix_ms() -> int:
    return time.time_ns() // 1_000_000


class PatientClock:
    """Between two ticks it moves by one step at most.

    So a stall of the event loop, a suspended machine or a lost broker is not taken for the
    silence of everyone else.
    """

    def __init__(self) -> None:
        self._ticked_at = time.monotonic()
        self._seconds_at_tick = 0.0
        self._step = 0.0

    def now(self) -> Now:
        elapsed = min(time.monotonic() - self._ticked_at, self._step)
        return Now(self._seconds_at_tick + elapsed, unix_ms())

    def tick(self, step: float) -> None:
        self._seconds_at_tick = self.now().seconds
        self._ticked_at, self._step = time.monotonic(), step
